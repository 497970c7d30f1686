"""What a result comes to, in the terms that the report, the terminal and the JSON share."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from control_plane.errors import HeadwayError, Infeasible
from control_plane.load.statistics import CONFIDENCE
from control_plane.report.cost import Basis, Estimate, estimate_cost
from control_plane.report.formats import (
    CANNOT_MEET,
    amount,
    counted,
    duration,
    keys_of,
    known,
    percent,
    rate,
    ratio,
)
from control_plane.spec.prices import Pricing
from control_plane.spec.sla import Targets
from control_plane.triton.repository import Repository
from control_plane.tuning.gpu_watch import HEADROOM
from control_plane.tuning.result import (
    Bottleneck,
    Described,
    Setup,
    SweepPoint,
    SweepResult,
    Trial,
    TuneResult,
    VerifyResult,
)

_PERCENTILES = (50, 95, 99)
CHOSEN, PREVIOUS, NO_BATCHING = "chosen", "previous", "no batching"
LIMITS: dict[Bottleneck, str] = {
    "model": "",  # as it should be, so nothing is said
    "gateway": "the gateway, not the model, which may carry more with more workers on more cores",
    "driver": "the load driver, not the model, which may carry more",
}


@dataclass(frozen=True)
class SweptConfig:
    settings: Described
    points: list[SweepPoint]
    is_existing: bool

    @property
    def passed_rps(self) -> float:
        """The highest open-loop rate that passed."""
        return max((point.rate_rps or 0 for point in self.points if point.trial.passed), default=0.0)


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
    return next((kept for kept in _PERCENTILES if kept / 100 >= share), _PERCENTILES[-1])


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
    return notes + _driver_warnings([live.trial for live in result.trials])


def sweep_warnings(result: SweepResult) -> list[str]:
    notes = []
    if best := result.best:
        if best.trial.requests < (needed := result.setup.mix.full_sample):
            notes.append(
                f"small sample: the best point had only {best.trial.requests} requests, and a full proof "
                f"takes {needed}; raise --duration"
            )
        if best.rate_rps == max(point.rate_rps or 0 for point in result.points):
            notes.append(
                "the highest rate that was tried passed, so the model may carry more; add a higher --rate"
            )
    return notes + _driver_warnings([point.trial for point in result.points])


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
    trouble = next((trial.driver_trouble for trial in trials if trial.driver_trouble), None)
    return [f"in a trial {trouble}, so the model may carry more"] if trouble else []


def interval(bounds_rps: tuple[float, float]) -> str:
    low, high = bounds_rps
    span = f"{amount(low)} to {amount(high)}" if known(high) else f"{amount(low)} or more"
    return f"90% interval {span}"


def attainment_interval(trial: Trial) -> str:
    low, high = trial.attainment_interval
    return f"{CONFIDENCE:.0%} confidence interval {low:.1%} to {high:.1%}"


def budget_option(seconds: float) -> str:
    """Rounded up, and in a form that the option takes."""
    if seconds <= 90:
        return f"--budget {math.ceil(seconds / 10) * 10}s"
    minutes = math.ceil(seconds / 60)
    return f"--budget {minutes}m" if minutes <= 180 else f"--budget {math.ceil(minutes / 60)}h"


def kept_previous(result: TuneResult) -> bool:
    previous = result.comparisons.get(PREVIOUS)
    return previous is not None and previous.settings == result.settings


def goodputs_rps(result: TuneResult) -> dict[str, float]:
    """Of the compared configs. Equal settings have one figure, wherever they are shown."""
    return {
        name: goodput_rps_of(result, comparison.settings, comparison.goodput_rps)
        for name, comparison in result.comparisons.items()
    }


def goodput_rps_of(result: TuneResult, settings: Described, simulated_rps: float) -> float:
    if not result.proof:
        return simulated_rps
    if settings == result.settings:
        return result.proof.rate_rps
    previous = result.comparisons.get(PREVIOUS)
    return result.previous_rps if previous and settings == previous.settings else simulated_rps


def carried(goodput_rps: float) -> str:
    return rate(goodput_rps) if goodput_rps else CANNOT_MEET


def facts(result: TuneResult) -> list[tuple[str, str]]:
    """What qualifies the goodput, each with its label."""
    if not (proof := result.proof):
        is_lost = result.last_tuned_rps and not result.error
        return [("Last tune", f"{rate(result.last_tuned_rps)}, which no longer holds")] if is_lost else []
    every = [
        ("Evidence", _evidence(result, proof.requests)),
        ("Changed", _changes(result)),
        ("Previous config", _previous(result)),
        ("Last tune", _last_tune(result, proof.rate_rps)),
        ("Verified", verified(result)),
        ("Gateway workers", workers(result)),
        ("Limited by", LIMITS[result.limited_by]),
        ("Machine", _company(result)),
    ]
    return [(label, text) for label, text in every if text]


def verified(result: TuneResult | VerifyResult) -> str:
    if not (route := result.route):
        return ""
    return str(route) + ", since this machine could not drive it as fast through the gateway" * (
        route.way == "triton"
    )


def workers(result: TuneResult | VerifyResult) -> str:
    """A count that was not run says so."""
    if not (result.route and (needed := result.workers)):
        return ""
    if result.route.way == "gateway_grpc":
        return f"{needed.grpc} for this rate over gRPC, and {needed.http} over HTTP"
    if result.route.way == "gateway_http":
        return f"{needed.http} for this rate over HTTP, and about {needed.grpc} over gRPC, with a core each"
    return f"about {needed.http} for this rate over HTTP, and {needed.grpc} over gRPC, with a core each"


def _evidence(result: TuneResult, requests: int) -> str:
    if result.evidence == "proven":
        return "proven: fresh arrivals at this rate showed the SLA's attainment at 95% confidence"
    live = f"was run live on {counted(requests, 'request')}"
    proof = (
        f"a proof would take about {budget_option(result.proof_budget_s)}"
        if known(result.proof_budget_s)
        else "no budget would prove it"
    )
    return f"estimated: it comes from the calibrated simulator, and {live}; {proof}"


def _changes(result: TuneResult) -> str:
    if not (previous := result.comparisons.get(PREVIOUS)):
        return ""
    if kept_previous(result):
        return "nothing: the config in force was kept, since nothing beat it"
    before, after = previous.settings, result.settings
    return ", ".join(
        f"{key} {before.get(key, 'unset')} → {after.get(key, 'unset')}"
        for key in keys_of([after, before])
        if before.get(key) != after.get(key)
    )


def _previous(result: TuneResult) -> str:
    if PREVIOUS not in result.comparisons or kept_previous(result):
        return ""
    settings = result.comparisons[PREVIOUS].settings
    trials = [live.trial for live in result.trials if live.settings == settings]
    if not (result.previous_is_live and trials):
        return f"{carried(result.previous_rps)} (simulated only)"
    # It usually ran far above its goodput, which is then a rough figure, so what was seen stands beside it.
    lightest = min(trials, key=lambda trial: trial.rate_rps)
    seen = f"{percent(lightest.attainment)} of {counted(lightest.requests, 'request')} met the targets"
    return f"{carried(result.previous_rps)} (estimated; live at {rate(lightest.rate_rps)}, {seen})"


def _last_tune(result: TuneResult, goodput_rps: float) -> str:
    last_rps = result.last_tuned_rps
    if not known(last_rps) or last_rps <= 0:
        return ""
    # A config records its goodput rounded, which must not put an equal one below the interval.
    low, high = result.goodput_interval_rps
    where = "inside" if low <= last_rps <= high or amount(last_rps) == amount(low) else "outside"
    return f"{rate(last_rps)}, {where} this interval; the goodput is now {ratio(goodput_rps, last_rps)} that"


def _company(result: TuneResult) -> str:
    if result.together_with:
        return f"shared with {', '.join(result.together_with)}, and measured under their joint load"
    return "the goodput assumes that the model has a machine to itself"


def deploy_commands(result: TuneResult, sla_options: Sequence[str]) -> list[tuple[str, str]]:
    """Each with its label. `sla_options` are the tune's own `--sla`; a tune over gRPC has none."""
    if not result.config:
        return []
    if server := result.server:
        serve = ["headway", "serve", "--url", server.url, *_repeated("--sla", sla_options)]
        deploy = ("Deploy", shlex.join([*serve, "--config", str(server.gateway_file)]))
        return [("Start", server.command), deploy] if server.command else [deploy]
    model, root = result.setup.model, result.config.parents[2]
    where = ["--repository", str(root), "--config-name", result.config.stem]
    apply = shlex.join(["headway", "apply", "--model", model, *where])
    # A folder that holds only results has no model to start, but `apply` can read configs from it.
    if not (sla_options and root.is_dir() and model in Repository(root).models()):
        return [("Deploy", f"{apply}  # to a running gateway")]
    serve = ["headway", "serve", *_repeated("--sla", sla_options)]
    serve += _repeated("--model", [model, *result.together_with])
    if result.route and result.workers and result.route.way != "gateway_grpc":
        where += ["--workers", str(result.workers.http)]
    return [("Deploy", shlex.join([*serve, *where])), ("Or, if serving", apply)]


def _repeated(flag: str, values: Sequence[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def verdict(result: VerifyResult) -> str:
    sla = f"the SLA '{result.setup.sla}'"
    if result.error:
        return f"the verification for {sla} ended with no verdict"
    return f"{sla} {'holds' if result.holds else 'does not hold'} at {rate(result.rate_rps)}"


def verify_evidence(result: VerifyResult) -> str:
    if result.evidence == "proven":
        return "proven: the live requests show this at 95% confidence"
    fix = (
        f"about {budget_option(result.proof_budget_s)} would"
        if known(result.proof_budget_s)
        else "no budget would"
    )
    return f"estimated: the live requests do not settle this at 95% confidence; {fix}"


def verify_goodput(result: VerifyResult) -> str:
    """Empty if the run said nothing of it."""
    return f"{interval(result.goodput_interval_rps)} requests/s" if any(result.goodput_interval_rps) else ""


def verify_failure(result: VerifyResult) -> HeadwayError | None:
    if result.error or result.holds:
        return result.error
    return Infeasible(f"{result.setup.model}: {verdict(result)}; tune it again, or send it less")
