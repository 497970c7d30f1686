"""What a result comes to, in the terms that the report, the terminal and the JSON share."""

from dataclasses import dataclass

from control_plane.report.answer import NO_BATCHING, goodputs_rps
from control_plane.report.cost import Basis, Estimate, estimate_cost
from control_plane.report.formats import duration, known
from control_plane.spec.prices import Pricing
from control_plane.spec.sla import Targets
from control_plane.tuning.gpu_watch import HEADROOM
from control_plane.tuning.result import Described, Setup, SweepPoint, SweepResult, Trial, TuneResult

_PERCENTILES = (50, 95, 99)


@dataclass(frozen=True)
class SweptConfig:
    settings: Described
    points: list[SweepPoint]
    is_existing: bool

    @property
    def passed_rps(self) -> float:
        """The highest open-loop rate that passed."""
        return max((each.rate_rps or 0 for each in self.points if each.trial.passed), default=0.0)


def swept_configs(result: SweepResult) -> list[SweptConfig]:
    """The points by their settings, in the order in which they were swept."""
    groups: dict[str, list[SweepPoint]] = {}
    for point in result.points:
        groups.setdefault(repr(sorted(point.settings.items())), []).append(point)
    return [
        SweptConfig(points[0].settings, points, result.existing | points[0].settings == result.existing)
        for points in groups.values()
    ]


def latency_keys(setup: Setup) -> list[str]:
    """The few latencies that a table has room for."""
    if setup.traffic.generates:
        return ["ttft_p50", "ttft_p99", "tpot_p99"]
    return ["latency_p50", "latency_p99"]


def judged_percentile(targets: Targets) -> int:
    """Of the percentiles that are kept, the one that says most about the SLA's share."""
    share = targets.attainment or 0.5
    return next((each for each in _PERCENTILES if each / 100 >= share), _PERCENTILES[-1])


def wanted_share(targets: Targets) -> str:
    return "best effort" if targets.attainment is None else f"{targets.attainment * 100:g}%"


def nearest_targets(result: TuneResult) -> str:
    nearest = ", ".join(f"{name} {duration(s * 1e3)}" for name, s in result.nearest_targets_s.items())
    return nearest + (" (simulated only)" if nearest and not result.nearest_is_live else "")


def infeasible_message(result: TuneResult) -> str:
    message = (
        f"'{result.setup.model}' cannot meet {result.setup.mix}, even under a light load, "
        "so no config was written"
    )
    nearest = nearest_targets(result)
    return f"{message}; the nearest target that can be met is {nearest}" if nearest else message


def tune_warnings(result: TuneResult) -> list[str]:
    notes = []
    if result.proof and (gpu := result.proof.gpu) and gpu.lacks_headroom:
        notes.append(
            f"the GPU's memory was {gpu.memory_share:.0%} full, leaving under {HEADROOM:.0%} free: "
            "lower max_batch_size, or move other work off it"
        )
    return notes + _driver_warnings([each.trial for each in result.trials])


def sweep_warnings(result: SweepResult) -> list[str]:
    notes = []
    if best := result.best:
        if best.trial.requests < (needed := result.setup.mix.full_sample):
            notes.append(
                f"small sample: the best point had only {best.trial.requests} requests, and a full proof "
                f"takes {needed}; raise --duration"
            )
        if best.rate_rps == max(each.rate_rps or 0 for each in result.points):
            notes.append(
                "the highest rate that was tried passed, so the model may carry more; add a higher --rate"
            )
    return notes + _driver_warnings([each.trial for each in result.points])


def tune_cost(result: TuneResult, pricing: Pricing) -> Estimate | None:
    goodput_rps = result.proof.rate_rps if result.proof else None
    return _cost(result.setup, goodput_rps, goodputs_rps(result).get(NO_BATCHING), pricing)


def sweep_cost(result: SweepResult, pricing: Pricing) -> Estimate | None:
    return _cost(result.setup, result.best.rate_rps if result.best else None, None, pricing)


def _cost(
    setup: Setup, goodput_rps: float | None, unbatched_rps: float | None, pricing: Pricing
) -> Estimate | None:
    if not known(goodput_rps) or goodput_rps <= 0:
        return None
    traffic = setup.traffic
    numbers = (traffic.prompt_tokens, traffic.output_tokens, traffic.rate_rps, traffic.peak_factor)
    basis = Basis(goodput_rps, _finite(unbatched_rps), setup.cores, *map(_finite, numbers))
    return estimate_cost(basis, pricing)


def _finite(number: float | None) -> float | None:
    return float(number) if known(number) else None


def _driver_warnings(trials: list[Trial]) -> list[str]:
    trouble = next((each.driver_trouble for each in trials if each.driver_trouble), None)
    return [f"in a trial {trouble}, so the model may carry more"] if trouble else []
