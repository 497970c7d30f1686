"""Compares step policies in simulation, on the same requests, each at its own best settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from control_plane.load.schedule import Schedule, draw_schedule
from control_plane.load.statistics import Timings
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload
from control_plane.tuning.kinds.llm.performance import LlmPerformance, StepSettings
from control_plane.tuning.live.trial import simulated_point
from control_plane.tuning.request import MAX_REQUESTS
from control_plane.tuning.result import Described, SimulatedPoint
from control_plane.tuning.search.bracket import bracket

DEFAULT_REQUESTS = 3000
# Rates are tried on a ladder with rungs this far apart, which begins at this share of the bound.
RESOLUTION = 1.01
_MIN_SHARE = 0.001
# Settings are chosen on a stretch of the requests, and the goodput is then found on all of them.
_STRETCH = 2000
_BUDGET_SHARES = (1, 0.75, 0.5, 0.375, 0.25, 0.125, 1.5, 2)
_CAP_SHARES = (1, 0.5, 0.25, 0.125, 2)
_UNSHOWN = ("policy", "max_in_flight")


@dataclass(frozen=True)
class PolicyResult:
    policy: str
    settings: Described
    goodput_rps: float
    bound_rps: float
    point: SimulatedPoint  # at the rate that was asked for, or else at the goodput


@dataclass(frozen=True)
class PolicyComparison:
    performance: LlmPerformance
    mix: Mix
    schedule: Schedule
    fixed: Mapping[str, str]  # settings that are not searched

    @classmethod
    def of(
        cls,
        performance: LlmPerformance,
        workload: Workload,
        mix: Mix,
        fixed: Mapping[str, str],
        count: int | None,
        seed: int,
    ) -> "PolicyComparison":
        performance.base.changed(fixed)
        count = count or min(len(workload.replay) if workload.replay else DEFAULT_REQUESTS, MAX_REQUESTS)
        shares = [sla_class.share for sla_class in mix.classes]
        schedule = draw_schedule(workload, performance.limits, count, 1, np.random.default_rng(seed), shares)
        return cls(performance, mix, schedule, fixed)

    def run(self, policy: str, rate_rps: float | None = None) -> PolicyResult:
        settings, goodput_rps = self.best_settings(policy)
        goodput_rps, timings = self.climb(settings, self.schedule, goodput_rps)
        # A cap that suited the stretch may be too low for the trace's peak.
        uncapped = replace(settings, max_running_requests=self.performance.base.max_running_requests)
        if (uncapped := uncapped.changed(self.fixed)).max_running_requests > settings.max_running_requests:
            target_rps = goodput_rps * RESOLUTION**2
            if goodput_rps and self.passing(uncapped, self.schedule, target_rps):
                rival_rps, rival_timings = self.climb(uncapped, self.schedule, target_rps)
                if rival_rps > goodput_rps:
                    settings, goodput_rps, timings = uncapped, rival_rps, rival_timings
        bound_rps = self.performance.bound_rps(settings, self.schedule)
        at_rps = rate_rps or goodput_rps or _MIN_SHARE * bound_rps
        if rate_rps or not timings:
            timings = self.performance.simulate_engine(settings, self.schedule.at_rate(at_rps), self.mix)
        shown = {key: value for key, value in settings.describe().items() if key not in _UNSHOWN}
        point = simulated_point(at_rps, timings, self.mix, streaming=True)
        return PolicyResult(policy, shown, goodput_rps, bound_rps, point)

    def best_settings(self, policy: str) -> tuple[StepSettings, float]:
        """The budget, then the cap, then whether classes preempt. Every policy has the same choices."""
        stretch, base = self.schedule.middle(_STRETCH), self.performance.base
        best = replace(base, policy=policy, preemption=True).changed(self.fixed)
        best_rps, _ = self.climb(best, stretch, 0)
        budget_shares = _BUDGET_SHARES if POLICIES[policy].cuts_prompts else ()
        choices: dict[str, list[object]] = {
            name: [min(max(1, round(share * getattr(base, name))), most) for share in shares[1:]]
            for name, shares, most in (
                ("step_token_budget", budget_shares, 16384),
                ("max_running_requests", _CAP_SHARES, 1024),
            )
        }
        choices["preemption"] = [False] * (len(self.mix.classes) > 1)
        for name, values in choices.items():
            for value in () if name in self.fixed else values:
                rival = best.changed({name: str(value)})
                target_rps = best_rps * RESOLUTION**2
                if not best_rps or self.passing(rival, stretch, target_rps):
                    rival_rps, _ = self.climb(rival, stretch, target_rps)
                    best, best_rps = (rival, rival_rps) if rival_rps > best_rps else (best, best_rps)
        return best, best_rps

    def passing(self, settings: StepSettings, schedule: Schedule, rate_rps: float) -> Timings | None:
        if rate_rps > self.performance.bound_rps(settings, schedule):
            return None
        counts = np.bincount(schedule.classes, minlength=len(self.mix.classes)).tolist()
        allowed = [own.targets.allowed_misses(n) for own, n in zip(self.mix.classes, counts, strict=True)]
        timings = self.performance.simulate_engine(settings, schedule.at_rate(rate_rps), self.mix, allowed)
        return timings if timings.meets(self.mix) else None

    def climb(
        self, settings: StepSettings, schedule: Schedule, guess_rps: float
    ) -> tuple[float, Timings | None]:
        """The highest rung that passes."""
        min_rps = _MIN_SHARE * self.performance.bound_rps(self.performance.base, self.schedule)

        @cache
        def tried(rung: int) -> Timings | None:
            return self.passing(settings, schedule, min_rps * RESOLUTION**rung)

        guess = max(0, round(math.log((guess_rps or 0.5 * min_rps / _MIN_SHARE) / min_rps, RESOLUTION)))
        stride = 4 if guess_rps else 32
        best, _ = bracket(
            lambda rung: tried(rung) is not None,
            guess,
            lambda rung, strides: max(0, rung + strides * stride) if rung or strides > 0 else None,
            lambda low, high: (low + high) // 2 if high - low > 1 else None,
        )
        return (0.0, None) if best is None else (min_rps * RESOLUTION**best, tried(best))
