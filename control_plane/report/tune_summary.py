"""A tuning result for the terminal, as a web page, and as JSON."""

import io
from dataclasses import asdict
from pathlib import Path

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from control_plane.files import write_atomically
from control_plane.load.statistics import CONFIDENCE
from control_plane.spec.units import format_duration
from control_plane.tuning.result import TuneResult
from control_plane.tuning.trial import Trial
from control_plane.tuning.verification import MOST_REQUESTS


def infeasible_message(result: TuneResult) -> str:
    nearest = ", ".join(
        f"{name} {format_duration(limit_s)}" for name, limit_s in result.nearest_targets_s.items()
    )
    nearest += "" if result.nearest_is_live else " (simulated only)"
    return (
        f"'{result.model}' cannot meet {result.targets}, even under a light load, so no config was written; "
        f"the nearest target that can be met is {nearest}"
    )


def warnings(result: TuneResult) -> list[str]:
    notes = []
    if result.proof and result.small_sample:
        needed = result.targets.full_sample
        time = format_duration(needed / result.proof.rate_rps)
        fix = (
            "raise --budget" if needed <= MOST_REQUESTS else f"a trial is at most {MOST_REQUESTS:,} requests"
        )
        notes.append(
            f"small sample: only {result.proof.requests} requests passed, and a full proof takes {needed} "
            f"({time} at this rate); {fix}"
        )
    if trouble := next((trial.driver_trouble for _, trial in result.trials if trial.driver_trouble), None):
        notes.append(f"in a trial {trouble}, so the model may carry more")
    return notes


def summary(result: TuneResult) -> Group:
    proof = result.proof
    if proof is None:
        return Group(Text(f"{result.model}: the SLA '{result.sla}' cannot be met", "bold red"))
    low, high = proof.attainment_interval
    rows = {
        "targets": str(result.targets),
        "settings": _settings(result.settings),
        "goodput": f"{_rate(proof.rate_rps)}, passed live",
        "predicted": f"{_rate(result.predicted_rps)}, the best of {result.simulations:,} simulations",
        "attainment": f"{proof.attainment:.1%} of {proof.requests:,} requests "
        f"({CONFIDENCE:.0%} confidence interval {low:.1%} to {high:.1%})",
        "latency": ", ".join(
            f"{name.replace('_', ' ')} {format_duration(ms / 1e3)}" for name, ms in proof.latencies_ms.items()
        ),
        "without batching": (
            _rate(result.unbatched_rps) if result.unbatched_rps else "misses even under a very light load"
        )
        + " (simulated only)",
        "config": str(result.config),
        "took": format_duration(result.seconds),
    }
    headline = f"{result.model}: {_rate(proof.rate_rps)} within the SLA '{result.sla}'"
    return Group(
        Text(headline, "bold green"),
        *(Text.assemble((f"  {label:<18}", "dim"), value) for label, value in rows.items()),
        *(Text(f"  {note}", "yellow") for note in warnings(result)),
    )


def write_report(result: TuneResult, path: Path) -> None:
    trials = Table("Requests/s", "Met", "Verdict", "Settings", title="Live trials", title_justify="left")
    for settings, trial in result.trials:
        cells = (
            f"{trial.rate_rps:.4g}",
            f"{trial.met} of {trial.requests}",
            trial.verdict,
            _settings(settings),
        )
        trials.add_row(*map(Text, cells))
    page = Console(file=io.StringIO(), record=True, width=140)
    page.print(summary(result), "" if result.feasible else Text(infeasible_message(result)), trials, sep="\n")
    write_atomically(path, page.export_html(inline_styles=True))


def as_json(result: TuneResult, report: Path) -> dict[str, object]:
    proof = result.proof
    return {
        "model": result.model,
        "feasible": result.feasible,
        "config": result.config and str(result.config),
        "report": str(report),
        "settings": result.settings,
        "goodput_rps": proof.rate_rps if proof else 0.0,
        "predicted_rps": result.predicted_rps,
        "attainment": proof and proof.attainment,
        "attainment_interval": proof and proof.attainment_interval,
        "requests": proof.requests if proof else 0,
        "small_sample": result.small_sample,
        "latencies_ms": proof.latencies_ms if proof else {},
        "unbatched": {"goodput_rps": result.unbatched_rps, "simulated": True},
        "nearest_targets_ms": {name: round(s * 1e3, 6) for name, s in result.nearest_targets_s.items()},
        "simulations": result.simulations,
        "trials": [_trial_json(settings, trial) for settings, trial in result.trials],
        "warnings": warnings(result),
        "seconds": round(result.seconds, 1),
    }


def _trial_json(settings: dict[str, object], trial: Trial) -> dict[str, object]:
    return {"settings": settings, **asdict(trial)}


def _settings(settings: dict[str, object]) -> str:
    return ", ".join(f"{key} {value}" for key, value in settings.items())


def _rate(rate_rps: float) -> str:
    return f"{rate_rps:,.0f} requests/s" if rate_rps >= 100 else f"{rate_rps:.3g} requests/s"
