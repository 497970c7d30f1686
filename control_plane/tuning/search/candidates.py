"""Finds the settings with the highest simulated goodput, by rounds of fewer candidates and longer runs."""

import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Generic

import numpy as np

from control_plane.load.schedule import Schedule, draw_schedule
from control_plane.load.statistics import Timings, quantile
from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload
from control_plane.tuning.budget import Budget
from control_plane.tuning.live.trial import simulated_point
from control_plane.tuning.result import Candidate, SimulatedPoint
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.performance_model import PerformanceModel

MIN_SIMULATIONS = 1000
# Below this share of a model's capacity, requests rarely meet: a lower rate would not help.
IDLE_SHARE = 0.005
# However loose the targets, nothing stays stable at the very edge of capacity.
STABLE_SHARE = 0.97
# Goodputs this close are a tie, which the earlier candidate wins.
_TIE = 0.01
_MAX_REQUESTS = 20_000
_MAX_BISECTIONS = 40
_FINAL_BISECTIONS = 7
_HURRY_SHARE = 0.35
_DRAWS = 7
_MIX_RUN_S = 0.001
# Past this many requests, one draw is much like another.
_LARGE_SAMPLE = 20_000


@dataclass(frozen=True)
class Prediction(Generic[Settings]):
    settings: Settings
    goodput_rps: float  # 0 when the targets are missed even by an idle model
    capacity_rps: float
    answer_s: float  # what nearly every request takes, start to end, at that rate
    idle_strain: float = 0.0  # how far an idle model misses, for ranking hopeless settings


def predict(
    twin: PerformanceModel[Settings], settings: Settings, schedule: Schedule, mix: Mix, steps: int
) -> Prediction[Settings]:
    """By this many steps of bisection."""
    capacity_rps = twin.capacity_rps(settings, schedule, mix)
    low, high, passing = 0.0, STABLE_SHARE * capacity_rps, None
    for _ in range(steps):
        rate_rps = (low + high) / 2 if low else max(high / 2, IDLE_SHARE * capacity_rps)
        timings = twin.simulate(settings, schedule.at_rate(rate_rps), mix)
        if timings.meets(mix):
            low, passing = rate_rps, timings
        else:
            high = rate_rps
    answer_s = quantile((passing or timings).whole_s(schedule.output_tokens), 0.95)
    return Prediction(settings, low, capacity_rps, answer_s, 0.0 if low else timings.worst_strain(mix))


class Search(Generic[Settings]):
    def __init__(
        self, twin: PerformanceModel[Settings], workload: Workload, mix: Mix, seed: int | None, seconds: float
    ) -> None:
        self.twin, self.mix = twin, mix
        self.simulations = 0
        self.random = np.random.default_rng(seed)
        self.frontier: list[Candidate] = []
        self.common_rate_rps = 0.0
        self._workload = workload
        self._seconds = seconds
        # Kept, so that predictions differ only by their settings and by what was learnt.
        self._schedules: dict[int, Schedule] = {}
        schedule = self.draw(200)
        schedule = schedule.at_rate(twin.capacity_rps(twin.base, schedule, mix) / 2)
        started_at = time.perf_counter()
        self.simulate(twin.base, schedule)
        self._seconds_per_request = (time.perf_counter() - started_at) / len(schedule)
        self.long_run_requests = self._affordable(0.25, 4 * (_FINAL_BISECTIONS + 1))

    def draw(self, count: int, rate_rps: float = 1.0) -> Schedule:
        shares = [each.share for each in self.mix.classes]
        return draw_schedule(self._workload, self.twin.limits, count, rate_rps, self.random, shares)

    def typical(self, settings: Settings, count: int, rate_rps: float) -> Schedule:
        """The middling one of several draws, so that a run is neither lucky nor unlucky."""
        if count > _LARGE_SAMPLE:
            return self.draw(count, rate_rps)
        draws = [self.draw(count, rate_rps) for _ in range(_DRAWS)]
        draws.sort(key=lambda draw: self.simulate(settings, draw).worst_strain(self.mix))
        return draws[_DRAWS // 2]

    def simulate(self, settings: Settings, schedule: Schedule) -> Timings:
        return self.twin.simulate(settings, schedule, self.mix)

    def finalists(self, candidates: list[Settings], budget: Budget) -> list[Prediction[Settings]]:
        first_steps = min(max(6, math.ceil(MIN_SIMULATIONS / len(candidates)) - 1), _MAX_BISECTIONS)
        for share, steps, per_family, kept in ((0.45, first_steps, 8, 20), (0.3, 7, 1, 3)):
            count = self._affordable(share, len(candidates) * (steps + 1))
            if self.frontier:
                # The few that are left are told apart on the same requests, however many the widest needs.
                count = max(count, *map(self.twin.least_requests, candidates))
                self.long_run_requests = max(self.long_run_requests, count)
            predictions = []
            for settings in candidates:
                if budget.left_s < 0:
                    raise budget.exhausted("was simulated")
                # Fine steps must not use up the time for a live trial.
                afforded = steps if budget.spent_s < (1 - _HURRY_SHARE) * budget.total_s else min(steps, 5)
                predictions.append(self._predict(settings, self._schedule(settings, count), afforded))
            if not self.frontier:
                self._draw_frontier(predictions, count)
            # The existing settings are the ones to beat, on a run long enough to tell.
            spared = candidates[:1] if per_family > 1 else []
            best = {*spared, *self._best_of_families(self._rank(predictions), per_family)[:kept]}
            candidates = [each for each in candidates if each in best]
        return self._rank([self.predict(each) for each in candidates])

    def predict(self, settings: Settings) -> Prediction[Settings]:
        return self._predict(settings, self._schedule(settings, self.long_run_requests), _FINAL_BISECTIONS)

    def point(self, settings: Settings, rate_rps: float) -> SimulatedPoint:
        timings = self.simulate(settings, self._schedule(settings, self.long_run_requests).at_rate(rate_rps))
        return simulated_point(rate_rps, timings, self.mix, streaming=self.twin.streams)

    @property
    def prediction_s(self) -> float:
        """About how long `predict` takes."""
        return (_FINAL_BISECTIONS + 1) * self.long_run_requests * self._seconds_per_request

    def _affordable(self, share: float, simulations: int) -> int:
        return min(int(share * self._seconds / simulations / self._seconds_per_request), _MAX_REQUESTS)

    def _schedule(self, settings: Settings, count: int) -> Schedule:
        least = max(self.twin.least_requests(settings), 6 * len(self.mix.classes))
        if len(self.mix.classes) > 1:
            # With few requests of the strictest class, hopeless settings would tie with the best.
            least = max(least, min(self.mix.full_sample // 3, int(_MIX_RUN_S / self._seconds_per_request)))
        count = count if count >= least else 1 << (least - 1).bit_length()
        if count not in self._schedules:
            self._schedules[count] = self.draw(count)
        return self._schedules[count]

    def _predict(self, settings: Settings, schedule: Schedule, steps: int) -> Prediction[Settings]:
        self.simulations += 1 + steps
        return predict(self.twin, settings, schedule, self.mix, steps)

    def _draw_frontier(self, predictions: list[Prediction[Settings]], count: int) -> None:
        self.common_rate_rps = max(each.goodput_rps or 0.1 * each.capacity_rps for each in predictions) / 2
        for each in predictions:
            timings = self.simulate(
                each.settings, self._schedule(each.settings, count).at_rate(self.common_rate_rps)
            )
            typical_ms = round(1e3 * quantile(timings.first_output_s, 0.5), 3)
            self.frontier.append(Candidate(each.settings.describe(), each.goodput_rps, typical_ms))

    def _rank(self, predictions: list[Prediction[Settings]]) -> list[Prediction[Settings]]:
        merit = {
            each: each.goodput_rps * self.twin.preference(each.settings, self.mix) for each in predictions
        }
        enough = max(merit.values()) * (1 - _TIE)
        return sorted(predictions, key=lambda each: (-min(merit[each], enough), each.idle_strain))

    def _best_of_families(self, ranked: list[Prediction[Settings]], per_family: int) -> list[Settings]:
        taken: Counter[object] = Counter()
        best = []
        for each in ranked:
            family = self.twin.family(each.settings)
            taken[family] += 1
            if taken[family] <= per_family:
                best.append(each.settings)
        return best
