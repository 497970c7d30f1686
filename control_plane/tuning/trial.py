"""One live run of one candidate at one rate."""

from dataclasses import dataclass

import numpy as np
import uvloop

from control_plane.load.calls import Call, Outcome
from control_plane.load.driver import Run, open_loop
from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings, attainment_interval, driver_trouble, quantile
from control_plane.spec.sla import Targets


@dataclass(frozen=True)
class Trial:
    rate_rps: float
    requests: int
    met: int
    passed: bool
    verdict: str
    latencies_ms: dict[str, float]
    driver_trouble: str | None

    @property
    def attainment(self) -> float:
        return self.met / self.requests if self.requests else 0.0

    @property
    def attainment_interval(self) -> tuple[float, float]:
        return attainment_interval(self.met, self.requests)


def run_trial(
    address: str,
    schedule: Schedule,
    calls: list[Call],
    targets: Targets,
    limit_s: float,
    *,
    stop_early: bool = True,
) -> tuple[Trial, Run]:
    """With `stop_early`, it ends as soon as it has too many misses to pass."""
    misses_left = targets.allowed_misses(len(schedule))

    def lost(outcome: Outcome) -> bool:
        nonlocal misses_left
        misses_left -= not (outcome.finished and targets.met_by(outcome.first_output_s, outcome.tpot_s))
        return stop_early and misses_left < 0

    run = uvloop.run(open_loop(address, schedule.at_s.tolist(), calls, limit_s=limit_s, should_stop=lost))
    timings = Timings.of(run)
    requests, misses = len(run.outcomes), timings.misses(targets)
    passed = not run.cut_short and timings.passes(targets)
    if passed:
        verdict = "passed"
    elif error := next((o.error for o in run.outcomes if o.error and "overloaded" not in o.error), None):
        verdict = f"a request failed: {error[:200]}"
    elif misses_left < 0:
        verdict = "too many misses"
    else:
        verdict = "requests were left unfinished" if run.cut_short else "the backlog grew"
    streaming = bool(schedule.output_tokens.any())
    latencies_ms = _latencies_ms(run, timings, streaming)
    trouble = driver_trouble(run, targets)
    return Trial(schedule.rate_rps, requests, requests - misses, passed, verdict, latencies_ms, trouble), run


def _latencies_ms(run: Run, timings: Timings, streaming: bool) -> dict[str, float]:
    """Of the requests that finished."""
    finished = np.isfinite(timings.first_output_s)
    if not finished.any():
        return {}
    latencies_s = {
        f"{name}_p{percentile}": quantile(timings.by_target(name)[finished], percentile / 100)
        for name in (("ttft", "tpot") if streaming else ("latency",))
        for percentile in (50, 99)
    }
    if streaming:
        latencies_s["longest_gap"] = max(outcome.longest_gap_s for outcome in run.outcomes)
    return {name: round(seconds * 1e3, 2) for name, seconds in latencies_s.items()}
