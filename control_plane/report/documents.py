"""Results as JSON and CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from control_plane.report import findings
from control_plane.report.formats import keys_of, printable
from control_plane.report.stored import SCHEMA
from control_plane.spec.prices import Pricing
from control_plane.tuning.commands.compare_policies import PolicyComparison, PolicyResult
from control_plane.tuning.result import (
    ClassResult,
    LiveTrial,
    Setup,
    SweepPoint,
    SweepResult,
    Trial,
    TuneResult,
    VerifyResult,
)
from control_plane.tuning.storage.profiles import NamedProfile

_POINT_COLUMNS = ("rate_rps", "concurrency", "throughput_rps", "requests", "met", "attainment", "passed")
# Some spreadsheets split a line at semicolons or tabs, whatever its quotes, and so start a cell there.
_FORMULA_START = re.compile(r"(^|[;\t\n])(?=[\s\"]*[=+\-@])")


def result_path(setup: Setup, suffix: str) -> Path:
    return setup.report_stem.with_name(setup.report_stem.name + suffix)


def tune_document(result: TuneResult, pricing: Pricing) -> dict[str, object]:
    proof, goodputs = result.proof, findings.goodputs_rps(result)
    cost = findings.tune_cost(result, pricing)
    return _document(
        result,
        feasible=result.feasible,
        config=result.config,
        **(
            {"server": vars(result.server) | {"gateway_file": str(result.server.gateway_file)}}
            if result.server
            else {}
        ),
        report=result_path(result.setup, ".html"),
        json=result_path(result.setup, ".json"),
        settings=result.settings,
        goodput_rps=proof.rate_rps if proof else 0.0,
        **certainty(result),
        previous_rps=goodputs.get(findings.PREVIOUS, result.previous_rps),
        previous_is_live=result.previous_is_live,
        last_tuned_rps=result.last_tuned_rps,
        together_with=result.together_with,
        predicted_rps=result.predicted_rps,
        **_sample_json(proof),
        small_sample=result.small_sample,
        unbatched={"goodput_rps": goodputs.get(findings.NO_BATCHING, 0.0), "simulated": True},
        comparisons={
            name: {"settings": comparison.settings, "goodput_rps": goodputs[name], "simulated": True}
            for name, comparison in result.comparisons.items()
        },
        nearest_targets_ms={name: round(s * 1e3, 6) for name, s in result.nearest_targets_s.items()},
        simulations=result.simulations,
        trials=list(map(_live_trial_json, result.trials)),
        warnings=findings.tune_warnings(result),
        cost=cost and asdict(cost),
    )


def verify_document(result: VerifyResult) -> dict[str, object]:
    return _document(
        result,
        holds=result.holds,
        rate_rps=result.rate_rps,
        **certainty(result),
        **_sample_json(result.sample),
        config=result.config,
        settings=result.settings,
        trials=list(map(_live_trial_json, result.trials)),
    )


def sweep_document(result: SweepResult, pricing: Pricing, csv_path: Path) -> dict[str, object]:
    cost = findings.sweep_cost(result, pricing)
    return _document(
        result,
        report=result_path(result.setup, ".html"),
        csv=csv_path,
        json=result_path(result.setup, ".json"),
        points=[_point_json(point) for point in result.points],
        best=result.best and _point_json(result.best),
        existing=result.existing,
        warnings=findings.sweep_warnings(result),
        cost=cost and asdict(cost),
    )


def policies_document(
    results: list[PolicyResult], profile: NamedProfile, comparison: PolicyComparison, notes: Sequence[str]
) -> dict[str, Any]:
    return {
        "profile": profile.name,
        "estimate": profile.is_estimate,
        "requests": len(comparison.schedule),
        "bound_rps": max(result.bound_rps for result in results),
        "notes": list(notes),
        "policies": list(map(_policy_fields, results)),
    }


def _policy_fields(result: PolicyResult) -> dict[str, Any]:
    fields = asdict(result)
    fields |= fields.pop("point") | {"attainment": result.point.attainment}
    latencies = {f"{name}_ms": ms for name, ms in fields.pop("latencies_ms").items()}
    return fields | latencies


def sweep_csv(result: SweepResult) -> str:
    """One row for each point."""
    setup, trials = result.setup, [point.trial for point in result.points]
    setting_keys = keys_of([point.settings for point in result.points])
    latency_keys = keys_of([trial.latencies_ms for trial in trials]) or findings.latency_keys(setup)
    classes = [sla_class.name for sla_class in setup.mix.classes] if len(setup.mix.classes) > 1 else []
    measures = [
        *_POINT_COLUMNS,
        *(f"{key}_ms" for key in latency_keys),
        *(f"attainment_{name}" for name in classes),
        "verdict",
        "driver_trouble",
    ]
    taken = {"schema", "model", "sla", *measures}
    text = io.StringIO()
    writer = csv.writer(text)
    setting_names = [f"setting_{key}" if key in taken else key for key in setting_keys]
    writer.writerow(map(_cell, ["schema", "model", "sla", *setting_names, *measures]))
    for point in result.points:
        flat, trial = _point_json(point), point.trial
        attainments = {by_class.name: by_class.attainment for by_class in trial.classes if by_class.requests}
        row = [
            *(SCHEMA, setup.model, setup.sla),
            *map(point.settings.get, setting_keys),
            *(flat[key] for key in _POINT_COLUMNS),
            *map(trial.latencies_ms.get, latency_keys),
            *map(attainments.get, classes),
            *(trial.verdict, trial.driver_trouble),
        ]
        writer.writerow(map(_cell, row))
    return text.getvalue()


def _cell(value: object) -> str:
    value = _plain(value)
    if isinstance(value, int | float):
        return json.dumps(value)
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _FORMULA_START.sub(r"\1'", printable(text))


def certainty(result: TuneResult | VerifyResult) -> dict[str, object]:
    return {
        "evidence": result.evidence,
        "goodput_interval_rps": result.goodput_interval_rps,
        "proof_budget_s": result.proof_budget_s,
        "limited_by": result.limited_by,
        "verified_through": result.route and result.route.way,
        "gateway_workers": result.workers and asdict(result.workers),
    }


def _sample_json(sample: Trial | None) -> dict[str, object]:
    return {
        "attainment": sample and sample.attainment,
        "attainment_interval": sample and sample.attainment_interval,
        "requests": sample.requests if sample else 0,
        "latencies_ms": sample.latencies_ms if sample else {},
        "classes": [_class_json(by_class) for by_class in sample.classes] if sample else [],
        "gpu": sample and sample.gpu and asdict(sample.gpu),
    }


def _live_trial_json(live: LiveTrial) -> dict[str, object]:
    return {"settings": live.settings, **_trial_json(live.trial), "predicted_ms": live.predicted_ms}


def _document(result: TuneResult | VerifyResult | SweepResult, **own: object) -> dict[str, object]:
    fields = {
        "model": result.setup.model,
        "sla": result.setup.sla,
        **own,
        "notes": result.notes,
        "error": str(result.error) if result.error else None,
        "targets": str(result.setup.mix),
        "workload": result.setup.traffic.description,
        "hardware": result.setup.hardware,
        "triton_version": result.setup.triton_version,
        "seconds": round(result.seconds, 1),
    }
    return _plain_mapping(fields)


def _class_json(result: ClassResult) -> dict[str, object]:
    return {**asdict(result), "attainment": result.attainment}


def _trial_json(trial: Trial) -> dict[str, object]:
    return {**asdict(trial), "attainment": trial.attainment, "classes": list(map(_class_json, trial.classes))}


def _point_json(point: SweepPoint) -> dict[str, object]:
    flat = {"settings": point.settings, "rate_rps": None, "concurrency": point.concurrency}
    # A closed loop offers no rate, and its throughput says what it reached.
    return {**flat, **_trial_json(point.trial), "rate_rps": point.rate_rps}


def _plain_mapping(mapping: dict[str, object]) -> dict[str, object]:
    return {str(key): _plain(value) for key, value in mapping.items()}


def _plain(value: object) -> object:
    """Only what strict JSON holds: a number that is not finite becomes null."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return _plain_mapping(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
