"""Runs one load live, and judges it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

import uvloop

from control_plane.load.calls import Call, Outcome
from control_plane.load.driver import Run, Server
from control_plane.load.schedule import Schedule
from control_plane.load.spread import spread_open_loop
from control_plane.load.statistics import Timings, driver_trouble
from control_plane.spec.mix import Mix
from control_plane.tuning.result import ClassResult, SimulatedPoint, Trial

TOO_MANY_MISSES, BACKLOG_GREW = "too many misses", "the backlog grew"
_DRAIN_S = 1.0
# The backlog that a trial bears, and the one that it has connections ready for, in seconds of arrivals.
_MAX_BACKLOG_S, _MAX_WARM_S = 5.0, 0.1


def run_trial(
    server: Server,
    schedule: Schedule,
    calls: list[Call],
    mix: Mix,
    limit_s: float,
    *,
    streaming: bool,
    max_misses: Sequence[float] = (),
) -> tuple[Trial, Run]:
    """It ends early once a class is past its `max_misses`."""
    misses_left = list(max_misses) or [math.inf] * len(mix.classes)

    def lost(outcome: Outcome) -> bool:
        targets = mix.classes[outcome.class_index].targets
        # Best effort allows any wait, but no request that gets no answer.
        in_time = not targets.attainment or targets.met_by(outcome.first_output_s, outcome.tpot_s)
        misses_left[outcome.class_index] -= not (outcome.finished and in_time)
        return min(misses_left) < 0

    def is_too_late(waiting: Iterable[Outcome], now: float) -> bool:
        """A server that is swamped answers nothing, so its misses must be counted before they end."""
        left = list(misses_left)
        for outcome in waiting:
            targets = mix.classes[outcome.class_index].targets
            waited_s = (outcome.first_at or now) - outcome.scheduled_at
            left[outcome.class_index] -= bool(targets.attainment) and waited_s > targets.first_output_s
        return min(left) < 0

    rate_rps, patience_s = schedule.rate_rps, max(own.targets.first_output_s for own in mix.classes)
    server = replace(
        server,
        # What is open at an early end may still be in time, and must not hold up the next trial.
        drain_s=max(server.drain_s, _DRAIN_S),
        max_in_flight=max(server.max_in_flight, math.ceil(rate_rps * min(patience_s, _MAX_BACKLOG_S))),
        warm_connections=math.ceil(rate_rps * min(patience_s, _MAX_WARM_S)),
    )
    at_s = schedule.at_s.tolist()
    run = uvloop.run(
        spread_open_loop(server, at_s, calls, limit_s=limit_s, should_stop=lost, is_too_late=is_too_late)
    )
    return judge(run, rate_rps, mix, streaming=streaming), run


def class_results(timings: Timings, mix: Mix, *, streaming: bool) -> list[ClassResult]:
    return [
        ClassResult(
            sla_class.name,
            len(own.at_s),
            len(own.at_s) - own.misses(sla_class.targets),
            own.percentiles_ms(streaming=streaming),
        )
        for sla_class, own in timings.by_class(mix)
    ]


def simulated_point(rate_rps: float, timings: Timings, mix: Mix, *, streaming: bool) -> SimulatedPoint:
    classes = class_results(timings, mix, streaming=streaming)
    return SimulatedPoint(rate_rps, timings.meets(mix), classes, timings.percentiles_ms(streaming=streaming))


def judge(run: Run, rate_rps: float, mix: Mix, *, streaming: bool) -> Trial:
    timings = Timings.of(run)
    ended = replace(run, outcomes=[outcome for outcome in run.outcomes if outcome.finished or outcome.error])
    passed = not run.cut_short and timings.meets(mix)
    if passed:
        verdict = "passed"
    elif error := next((outcome.failure for outcome in run.outcomes if outcome.failure), None):
        verdict = f"a request failed: {' '.join(error.split())[:200]}"
    elif any(own.misses_too_many(sla_class.targets) for sla_class, own in Timings.of(ended).by_class(mix)):
        verdict = TOO_MANY_MISSES
    else:
        verdict = "requests were left unfinished" if run.cut_short else BACKLOG_GREW
    latencies_ms = timings.percentiles_ms(streaming=streaming)
    if run.finished:
        mean_s = fmean(outcome.first_output_s for outcome in run.finished)
        latencies_ms["ttft_mean" if streaming else "latency_mean"] = round(1e3 * mean_s, 3)
    if run.finished and streaming:
        latencies_ms["longest_gap"] = round(1e3 * max(outcome.longest_gap_s for outcome in run.finished), 3)
    classes = class_results(timings, mix, streaming=streaming)
    return Trial(
        rate_rps,
        len(run.outcomes),
        sum(result.met for result in classes),
        passed,
        verdict,
        latencies_ms,
        driver_trouble(run, mix.first_output_s),
        _throughput_rps(run, rate_rps),
        classes,
    )


def _throughput_rps(run: Run, rate_rps: float) -> float:
    """The time that the quickest answer took is no sign of falling behind, so it is left out."""
    if not run.finished:
        return 0.0
    quickest_s = min(outcome.last_at - outcome.scheduled_at for outcome in run.finished)
    return len(run.finished) / max(run.seconds - quickest_s, len(run.outcomes) / rate_rps)
