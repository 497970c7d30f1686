"""Results as the fields of their messages in the .proto file."""

import json
from typing import Any

from control_plane.report.documents import certainty
from control_plane.tuning.result import (
    ClassResult,
    Described,
    Simulation,
    SweepPoint,
    SweepResult,
    Trial,
    TuneResult,
    VerifyResult,
)

Fields = dict[str, Any]


def tune_fields(result: TuneResult, document: dict[str, Any]) -> Fields:
    own = result.config
    # As written, with their format and what they were measured on. Each model's folder is beside the others.
    paths = (
        {model: own.parents[2] / model / "configs" / own.name for model in result.config_texts} if own else {}
    )
    return _shared(result, document) | {
        "configs": {model: path.read_text() for model, path in paths.items()},
        "feasible": result.feasible,
        "goodput_rps": result.proof and result.proof.rate_rps,
        "predicted_rps": result.predicted_rps,
        "settings": _settings(result.settings),
        "proof": result.proof and _trial(result.proof),
        "nearest_targets_s": result.nearest_targets_s,
        **certainty(result),
        "previous_rps": document["previous_rps"],
        "previous_is_live": bool(result.previous_is_live),
        "last_tuned_rps": result.last_tuned_rps,
        "together_with": result.together_with,
    }


def verify_fields(result: VerifyResult, document: dict[str, Any]) -> Fields:
    return _shared(result, document) | {
        "holds": bool(result.holds),
        "rate_rps": result.rate_rps,
        **certainty(result),
        "settings": _settings(result.settings),
        "sample": result.sample and _trial(result.sample),
    }


def sweep_fields(result: SweepResult, document: dict[str, Any]) -> Fields:
    return _shared(result, document) | {
        "configs": {model: after for model, (_, after) in result.config_texts.items()},
        "points": [_point(each) for each in result.points],
        "best": result.best and _point(result.best),
    }


def simulation_fields(simulation: Simulation) -> Fields:
    point = simulation.point
    return {
        "model": simulation.model,
        "settings": _settings(simulation.settings),
        "goodput_rps": simulation.goodput_rps,
        "rate_rps": point.rate_rps,
        "attainment": point.attainment,
        "passed": bool(point.passed),
        "latencies_ms": point.latencies_ms,
        "classes": _classes(point.classes),
    }


def _shared(result: TuneResult | VerifyResult | SweepResult, document: dict[str, Any]) -> Fields:
    return {
        "model": result.setup.model,
        "notes": result.notes,
        "seconds": result.seconds,
        "error": str(result.error or ""),
        "json": json.dumps(document, allow_nan=False),
    }


def _point(point: SweepPoint) -> Fields:
    return {
        "settings": _settings(point.settings),
        "rate_rps": point.rate_rps,
        "concurrency": point.concurrency,
        "trial": _trial(point.trial),
    }


def _trial(trial: Trial) -> Fields:
    return {
        "rate_rps": trial.rate_rps,
        "throughput_rps": trial.throughput_rps,
        "requests": trial.requests,
        "attainment": trial.attainment,
        "passed": bool(trial.passed),
        "verdict": trial.verdict,
        "latencies_ms": trial.latencies_ms,
        "classes": _classes(trial.classes),
    }


def _classes(classes: list[ClassResult]) -> list[Fields]:
    return [
        {
            "name": each.name,
            "requests": each.requests,
            "attainment": each.attainment,
            "latencies_ms": each.latencies_ms,
        }
        for each in classes
    ]


def _settings(settings: Described) -> dict[str, str]:
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
