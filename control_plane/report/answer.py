"""A tune's one answer, in the words that the report and the terminal share."""

import math

from control_plane.report.formats import CANNOT_MEET, amount, counted, keys_of, known, percent, rate, ratio
from control_plane.tuning.result import Bottleneck, Described, TuneResult

CHOSEN, PREVIOUS, NO_BATCHING = "chosen", "previous", "no batching"
_LIMITS = {
    "gateway": "the gateway, not the model, which may carry more behind several gateways",
    "driver": "the load driver, not the model, which may carry more",
}


def interval(bounds_rps: tuple[float, float]) -> str:
    low, high = bounds_rps
    span = f"{amount(low)} to {amount(high)}" if known(high) else f"{amount(low)} or more"
    return f"90% interval {span}"


def budget_option(seconds: float) -> str:
    """Rounded up, and in a form that the option takes."""
    if seconds <= 90:
        return f"--budget {math.ceil(seconds / 10) * 10}s"
    minutes = math.ceil(seconds / 60)
    return f"--budget {minutes}m" if minutes <= 180 else f"--budget {math.ceil(minutes / 60)}h"


def limit(limited_by: Bottleneck) -> str:
    """Empty when it is the model, as it should be."""
    return _LIMITS.get(limited_by, "")


def kept_previous(result: TuneResult) -> bool:
    previous = result.comparisons.get(PREVIOUS)
    return previous is not None and previous.settings == result.settings


def goodputs_rps(result: TuneResult) -> dict[str, float]:
    """Of the compared configs. Equal settings have one figure, wherever they are shown."""
    return {
        name: goodput_rps_of(result, each.settings, each.goodput_rps)
        for name, each in result.comparisons.items()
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
        ("Evidence", _evidence(result, proof.requests, proof.passed)),
        ("Changed", _changes(result)),
        ("Previous config", _previous(result)),
        ("Last tune", _last_tune(result, proof.rate_rps)),
        ("Limited by", limit(result.limited_by)),
        ("Machine", _company(result)),
    ]
    return [(label, text) for label, text in every if text]


def _evidence(result: TuneResult, requests: int, passed: bool) -> str:
    if result.evidence == "proven":
        return "proven: fresh arrivals at this rate showed the SLA's attainment at 95% confidence"
    live = f"was run live on {counted(requests, 'request')}"
    if not passed:
        live += ", which fell short of the SLA but are too few to refute it"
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
    trials = [each.trial for each in result.trials if each.settings == settings]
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
