"""Runs one load live, and judges it."""

import math
from collections.abc import Iterable

import numpy as np
import uvloop

from control_plane.load.calls import Call, Outcome
from control_plane.load.driver import Run, Server, closed_loop, open_loop
from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings, driver_trouble
from control_plane.spec.mix import Mix
from control_plane.tuning.result import ClassResult, SimulatedPoint, Trial

TOO_MANY_MISSES = "too many misses"


def run_trial(
    server: Server,
    schedule: Schedule,
    calls: list[Call],
    mix: Mix,
    limit_s: float,
    *,
    streaming: bool,
    stop_early: bool = True,
) -> tuple[Trial, Run]:
    """With `stop_early`, it ends as soon as a class has too many misses to pass."""
    counts = np.bincount(schedule.classes, minlength=len(mix.classes)).tolist()
    misses_left = [each.targets.allowed_misses(n) for each, n in zip(mix.classes, counts, strict=True)]

    def lost(outcome: Outcome) -> bool:
        targets = mix.classes[outcome.class_index].targets
        met = outcome.finished and targets.met_by(outcome.first_output_s, outcome.tpot_s)
        misses_left[outcome.class_index] -= not met
        # Best effort allows any wait, but no request that gets no answer.
        return stop_early and (min(misses_left) < 0 or (not outcome.finished and targets.attainment is None))

    run = uvloop.run(open_loop(server, schedule.at_s.tolist(), calls, limit_s=limit_s, should_stop=lost))
    return _judge(run, schedule.rate_rps, mix, streaming, min(misses_left) < 0), run


def run_callers(
    server: Server,
    calls: Iterable[Call],
    callers: int,
    mix: Mix,
    seconds: float,
    limit_s: float,
    *,
    streaming: bool,
) -> tuple[Trial, Run]:
    run = uvloop.run(closed_loop(server, calls, callers, send_s=seconds, limit_s=limit_s))
    too_many = any(
        own.misses(each.targets) > each.targets.allowed_misses(len(own.at_s))
        for each, own in Timings.of(run).by_class(mix)
    )
    return _judge(run, len(run.outcomes) / run.seconds, mix, streaming, too_many), run


def class_results(timings: Timings, mix: Mix, *, streaming: bool) -> list[ClassResult]:
    return [
        ClassResult(
            each.name,
            len(own.at_s),
            len(own.at_s) - own.misses(each.targets),
            own.percentiles_ms(streaming=streaming),
        )
        for each, own in timings.by_class(mix)
    ]


def simulated_point(rate_rps: float, timings: Timings, mix: Mix, *, streaming: bool) -> SimulatedPoint:
    classes = class_results(timings, mix, streaming=streaming)
    return SimulatedPoint(rate_rps, timings.meets(mix), classes, timings.percentiles_ms(streaming=streaming))


def _judge(run: Run, rate_rps: float, mix: Mix, streaming: bool, too_many_misses: bool) -> Trial:
    timings = Timings.of(run)
    passed = not run.cut_short and timings.meets(mix)
    if passed:
        verdict = "passed"
    elif error := next((each.failure for each in run.outcomes if each.failure), None):
        verdict = f"a request failed: {' '.join(error.split())[:200]}"
    elif too_many_misses:
        verdict = TOO_MANY_MISSES
    else:
        verdict = "requests were left unfinished" if run.cut_short else "the backlog grew"
    finished = [each for each in run.outcomes if each.finished]
    latencies_ms = timings.percentiles_ms(streaming=streaming)
    if finished:
        mean_s = math.fsum(each.first_output_s for each in finished) / len(finished)
        latencies_ms["ttft_mean" if streaming else "latency_mean"] = round(1e3 * mean_s, 3)
    if finished and streaming:
        latencies_ms["longest_gap"] = round(1e3 * max(each.longest_gap_s for each in finished), 3)
    classes = class_results(timings, mix, streaming=streaming)
    return Trial(
        rate_rps,
        len(run.outcomes),
        sum(each.met for each in classes),
        passed,
        verdict,
        latencies_ms,
        driver_trouble(run, mix.first_output_s),
        _throughput_rps(run, rate_rps),
        classes,
    )


def _throughput_rps(run: Run, rate_rps: float) -> float:
    """The time that the quickest answer took is no sign of falling behind, so it is left out."""
    finished = [each for each in run.outcomes if each.finished]
    quickest_s = min((each.last_at - each.scheduled_at for each in finished), default=0)
    return len(finished) / max(run.seconds - quickest_s, len(run.outcomes) / rate_rps) if finished else 0.0
