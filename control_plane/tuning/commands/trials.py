"""Runs a planned trial live, and says what it observed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, Protocol

import numpy as np

from control_plane.load.calls import Outcome
from control_plane.load.driver import Run
from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings, quantile
from control_plane.scheduling.sla import time_per_token_s
from control_plane.spec.mix import Mix
from control_plane.spec.units import format_amount
from control_plane.tuning.budget import Budget
from control_plane.tuning.live.trial import BACKLOG_GREW, TOO_MANY_MISSES, class_results
from control_plane.tuning.result import Trial
from control_plane.tuning.search.evidence import growing_classes
from control_plane.tuning.search.observation import Observation, Plan
from control_plane.tuning.settings import Settings, in_brackets

Progress = Callable[[str], None]


class Target(Protocol):
    """Whatever takes a trial's load."""

    mix: Mix

    def try_rate(
        self, schedule: Schedule, limit_s: Callable[[], float], max_misses: Sequence[float] = ()
    ) -> tuple[Trial, Run]: ...


class TrialRunner(Generic[Settings]):
    def __init__(self, target: Target, budget: Budget, progress: Progress) -> None:
        self._target, self._budget, self._progress = target, budget, progress

    def announce(self, plan: Plan[Settings]) -> None:
        verb = "comparing at" if plan.compares else "trying"
        self._progress(
            f"{verb} {format_amount(plan.rate_rps)} requests/s live, "
            f"{plan.requests} requests, {plan.requests / plan.rate_rps:.0f}s{in_brackets(plan.settings)}"
        )

    def run(self, plan: Plan[Settings], schedule: Schedule) -> tuple[Observation[Settings], Run]:
        """Call `require_sound` on the run next."""
        trial, run = self._target.try_rate(schedule, lambda: self._budget.left_s, plan.max_misses)
        if trial.verdict == BACKLOG_GREW and not growing_classes(Timings.of(run), self._target.mix):
            trial = replace(trial, passed=True, verdict="passed")
        self._progress(in_brief(trial))
        if trial.driver_trouble:
            self._progress(trial.driver_trouble)
        is_out_of_time = run.cut_short and self._budget.left_s <= 0
        return observed(plan, trial, run, self._target.mix, is_out_of_time=is_out_of_time), run


def in_brief(trial: Trial) -> str:
    return f"{trial.verdict}; {trial.met} of {trial.requests} requests met the targets"


def observed(
    plan: Plan[Settings], trial: Trial, run: Run, mix: Mix, *, is_out_of_time: bool
) -> Observation[Settings]:
    outcomes = run.outcomes
    started_at = outcomes[0].scheduled_at if outcomes else 0.0
    times_s = [_times_so_far_s(outcome, run.ended_at) for outcome in outcomes]
    if is_out_of_time:
        # An open request that is not yet late has no known fate, and those after it would be a biased few.
        is_unknown = (
            not (outcome.finished or outcome.error)
            and mix.classes[outcome.class_index].targets.met_by(*times)
            for outcome, times in zip(outcomes, times_s, strict=True)
        )
        outcomes = outcomes[: next((index for index, unknown in enumerate(is_unknown) if unknown), None)]
    answers_s = np.array([outcome.last_at - outcome.scheduled_at for outcome in run.finished] or [0.0])
    longest_lag_s = max(((outcome.sent_at or 0) - outcome.scheduled_at for outcome in outcomes), default=0)
    return Observation(
        plan,
        trial,
        [round(outcome.scheduled_at - started_at, 6) for outcome in outcomes],
        [round(first_s, 6) for first_s, _ in times_s[: len(outcomes)]],
        [round(tpot_s, 6) for _, tpot_s in times_s[: len(outcomes)]],
        [outcome.class_index for outcome in outcomes],
        quantile(answers_s, 0.95),
        # A driver that is late by a whole target was frozen, and the machine with it.
        disturbed=is_out_of_time or bool(trial.driver_trouble) or longest_lag_s > mix.first_output_s,
    )


def pooled(sample: Sequence[Observation[Settings]], mix: Mix, *, passed: bool, streaming: bool) -> Trial:
    """Trials at one rate, as one."""
    at_s, first_output_s, tpot_s, classes = (
        np.concatenate([getattr(seen.timings, column) for seen in sample])
        for column in ("at_s", "first_output_s", "tpot_s", "classes")
    )
    timings = Timings(at_s, first_output_s, tpot_s, classes)
    results, trials = class_results(timings, mix, streaming=streaming), [seen.trial for seen in sample]
    weights = [trial.requests / (sum(trial.requests for trial in trials) or 1) for trial in trials]

    def mean(values: Sequence[float]) -> float:
        return round(math.fsum(value * weight for value, weight in zip(values, weights, strict=True)), 3)

    latencies_ms = timings.percentiles_ms(streaming=streaming)
    for name in {name for trial in trials for name in trial.latencies_ms} - latencies_ms.keys():
        values = [trial.latencies_ms.get(name, 0.0) for trial in trials]
        latencies_ms[name] = max(values) if name == "longest_gap" else mean(values)
    sizes = sorted({size for trial in trials for size in trial.batch_sizes})
    stages = dict.fromkeys(stage for trial in trials for stage in trial.time_ms)
    failed = next((trial.verdict for trial in trials if not trial.passed), TOO_MANY_MISSES)
    return replace(
        trials[-1],
        requests=len(at_s),
        met=sum(result.met for result in results),
        passed=passed,
        verdict="passed" if passed else failed,
        latencies_ms=latencies_ms,
        driver_trouble=next((trial.driver_trouble for trial in trials if trial.driver_trouble), None),
        throughput_rps=mean([trial.throughput_rps for trial in trials]),
        classes=results,
        batch_sizes={size: sum(trial.batch_sizes.get(size, 0) for trial in trials) for size in sizes},
        time_ms={stage: mean([trial.time_ms.get(stage, 0.0) for trial in trials]) for stage in stages},
    )


def _times_so_far_s(outcome: Outcome, now: float) -> tuple[float, float]:
    """Its TTFT or latency, and its TPOT. Of one that was cut off, what they had come to by then."""
    if outcome.finished or outcome.error:
        return outcome.first_output_s, outcome.tpot_s
    if outcome.first_at is None:
        return max(now - outcome.scheduled_at, 0.0), 0.0
    tpot_s = time_per_token_s(outcome.last_at - outcome.first_at, outcome.tokens)
    return outcome.first_at - outcome.scheduled_at, tpot_s
