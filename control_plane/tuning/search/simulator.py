"""Simulates one model under one traffic. All settings meet the same requests, so luck does not part them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import numpy as np

from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings, quantile
from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload
from control_plane.tuning.live.trial import simulated_point
from control_plane.tuning.result import SimulatedPoint
from control_plane.tuning.search.bracket import bracket
from control_plane.tuning.search.estimate import Forecast
from control_plane.tuning.search.evidence import Tally, allowed_share, tallies, worst
from control_plane.tuning.search.observation import Traffic
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.costs import Speed
from control_plane.tuning.simulation.overheads import Overheads
from control_plane.tuning.simulation.performance_model import PerformanceModel

# Below this share of a model's capacity, requests rarely meet: a lower rate would not help.
IDLE_SHARE = 0.005
# A short run hides a slow overload, so misses are also taken to grow as the load to this power.
_OVERLOAD_SLOPE = 50.0
_MIN_SLOPE = 1.0
# A run that misses this many times too often need not be simulated to be ranked.
_HOPELESS_RATIO = 100
_CAPACITY_REQUESTS = 200
_MAX_RUNS = 12


@dataclass(frozen=True)
class Simulated:
    """One run. Its tally is that of the class that fares worst."""

    rate_rps: float
    miss_ratio: float
    tally: Tally
    slo_ratio: float = math.inf  # what the SLA's share of requests took, over the target
    answer_s: float = 0.0


class Simulator(Generic[Settings]):
    def __init__(
        self,
        performance: PerformanceModel[Settings],
        workload: Workload,
        mix: Mix,
        effort: float = 1.0,
        seed: int = 0,
    ) -> None:
        """`effort` scales the length of its runs."""
        self.performance, self.mix = performance, mix
        self.traffic = Traffic(workload, performance.limits, mix)
        self.long_run_requests = math.ceil(effort * performance.long_run_requests)
        self.simulations = 0
        self.speed_of: Callable[[Settings], Speed] = self.stored_speed
        self._seed = seed
        self._schedules: dict[int, Schedule] = {}
        self._capacities_rps: dict[Settings, float] = {}

    def stored_speed(self, settings: Settings) -> Speed:
        return Speed(tuple(self.performance.stored_slowdowns(settings)) or (1.0,))

    def forget_costs(self) -> None:
        self._capacities_rps.clear()

    def simulate(
        self, settings: Settings, schedule: Schedule, speed: Speed | None = None, *, model_only: bool = False
    ) -> Timings:
        self.simulations += 1
        speed = (speed or self.speed_of(settings)).within(schedule.duration_s)
        return self.performance.simulate(
            settings, schedule, self.mix, speed, self._overheads(speed, model_only)
        )

    def _overheads(self, speed: Speed, model_only: bool) -> Overheads:
        return Overheads() if model_only else self.performance.overheads.slowed(speed.mean_slowdown)

    def schedule(self, settings: Settings, count: int, draw: int = 0) -> Schedule:
        """Any draw but the first has other requests."""
        min_count = max(self.performance.min_requests(settings), 6 * len(self.mix.classes))
        count = count if count >= min_count else 1 << (min_count - 1).bit_length()
        if draw:
            return self.traffic.even(count, 1, self._seed + draw)
        if count not in self._schedules:
            self._schedules[count] = self.traffic.even(count, 1, self._seed)
        return self._schedules[count]

    def capacity_rps(
        self, settings: Settings, speed: Speed | None = None, *, model_only: bool = False
    ) -> float:
        if settings not in self._capacities_rps:
            schedule = self.schedule(settings, _CAPACITY_REQUESTS)
            self._capacities_rps[settings] = self.performance.capacity_rps(settings, schedule, self.mix)
        speed = speed or self.speed_of(settings)
        model_s = speed.mean_slowdown / self._capacities_rps[settings]
        return 1 / max(model_s, self._overheads(speed, model_only).request_s)

    def run(
        self,
        settings: Settings,
        rate_rps: float,
        count: int,
        speed: Speed | None = None,
        *,
        model_only: bool = False,
        draw: int = 0,
    ) -> Simulated:
        load = rate_rps / self.capacity_rps(settings, speed, model_only=model_only)
        overload_ratio = math.exp(min(_OVERLOAD_SLOPE * math.log(load), 500))
        if overload_ratio > _HOPELESS_RATIO:
            return Simulated(rate_rps, overload_ratio, Tally(allowed_share(self.mix.classes[0].targets)))
        schedule = self.schedule(settings, count, draw).at_rate(rate_rps)
        timings = self.simulate(settings, schedule, speed, model_only=model_only)
        seconds = answer_s(timings, schedule)
        tally = worst(tallies(timings, self.mix, seconds))
        miss_ratio = max(tally.miss_ratio, overload_ratio)
        return Simulated(rate_rps, miss_ratio, tally, timings.worst_slo_ratio(self.mix), seconds)

    def point(self, settings: Settings, rate_rps: float, count: int) -> SimulatedPoint:
        timings = self.simulate(settings, self.schedule(settings, count).at_rate(rate_rps))
        return simulated_point(rate_rps, timings, self.mix, streaming=self.performance.streams)

    def forecast(
        self, settings: Settings, count: int, near: Forecast | None = None, *, model_only: bool = False
    ) -> Forecast:
        """Between a rate that passes and one that fails. Its error is only that of a run of this length."""
        capacity_rps = self.capacity_rps(settings, model_only=model_only)
        idle_rps = IDLE_SHARE * capacity_rps
        rate_rps, step = 0.8 * capacity_rps, 0.2
        if near and near.goodput_rps:
            # Rates this far apart differ about threefold in their misses.
            step = min(max(1.1 / near.slope, 0.03), 0.3)
            rate_rps = max(idle_rps, min(near.goodput_rps, capacity_rps) * math.exp(-step / 2))
        runs: dict[float, Simulated] = {}

        def passes(rate_rps: float) -> bool:
            runs[rate_rps] = self.run(settings, rate_rps, count, model_only=model_only)
            return runs[rate_rps].miss_ratio <= 1

        def beyond(rate_rps: float, strides: int) -> float | None:
            moved_rps = rate_rps * math.exp(step * strides)
            if strides > 0:
                return min(moved_rps, 1.01 * capacity_rps)
            return max(moved_rps, idle_rps) if rate_rps > idle_rps else None

        def between(low_rps: float, high_rps: float) -> float | None:
            is_close = runs[high_rps].miss_ratio < 8 * _counted_ratio(runs[low_rps])
            return None if is_close or high_rps < 1.04 * low_rps else math.sqrt(low_rps * high_rps)

        low_rps, high_rps = bracket(passes, rate_rps, beyond, between, _MAX_RUNS)
        if low_rps is None or high_rps is None:
            return Forecast(0.0, 1.0, capacity_rps, runs[low_rps or high_rps or rate_rps].answer_s)
        near_slope = near.slope if near and near.goodput_rps else None
        return _interpolated(runs[low_rps], runs[high_rps], capacity_rps, near_slope)


def answer_s(timings: Timings, schedule: Schedule) -> float:
    """What nearly every answer took, start to end."""
    whole_s = timings.whole_s(schedule.output_tokens[: len(timings.at_s)])
    answered_s = whole_s[np.isfinite(whole_s)]
    return quantile(answered_s, 0.95) if len(answered_s) else 0.0


def _counted_ratio(run: Simulated) -> float:
    """A run with no miss is taken to have had half of one."""
    return max(run.miss_ratio, min(0.5 / (run.tally.allowed_share * max(run.tally.requests, 1)), 0.5))


def _interpolated(
    passing: Simulated, failing: Simulated, capacity_rps: float, near_slope: float | None
) -> Forecast:
    low, high = math.log(_counted_ratio(passing)), math.log(failing.miss_ratio)
    slope = (high - low) / math.log(failing.rate_rps / passing.rate_rps)
    goodput_rps = min(passing.rate_rps * math.exp(-low / slope), capacity_rps)
    slope = min(max(slope, _MIN_SLOPE), _OVERLOAD_SLOPE)
    # Two runs have few bursts between them, and a slope changes little with the calibration.
    slope = math.sqrt(slope * (near_slope or slope))
    allowed = passing.tally.allowed_share
    if failing.tally.miss_ratio <= 1:
        # Only capacity limits it. A rate that is too high by the allowed share then misses in long bursts.
        ratio = max(failing.tally.miss_ratio, _counted_ratio(passing)) if failing.tally.requests else 1.0
        return Forecast(goodput_rps, 0.0, capacity_rps, passing.answer_s, _OVERLOAD_SLOPE, 1 / allowed, ratio)
    weight = -low / (high - low) if passing.tally.misses else 1.0
    burst = passing.tally.burst ** (1 - weight) * failing.tally.burst**weight
    error = math.sqrt(burst / (allowed * failing.tally.requests)) / slope
    return Forecast(goodput_rps, error, capacity_rps, passing.answer_s, slope, burst)
