"""Finds the settings with the highest simulated goodput, by rounds of fewer candidates and longer runs."""

import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Generic

from control_plane.load.schedule import Schedule
from control_plane.load.statistics import quantile
from control_plane.tuning.budget import Budget
from control_plane.tuning.subject import Settings, Subject

MIN_SIMULATIONS = 1000
# Below this share of a model's capacity, requests rarely meet: a lower rate would not help.
IDLE_SHARE = 0.005
# However loose the targets, nothing stays stable at the very edge of capacity.
STABLE_SHARE = 0.97
# Goodputs this close are a tie, which the earlier candidate wins.
_TIE = 0.01
_MOST_REQUESTS = 20_000
_BUDGET_SHARE = 0.08
_MOST_S = 18


@dataclass(frozen=True)
class Prediction(Generic[Settings]):
    settings: Settings
    goodput_rps: float  # 0 when the targets are missed even by an idle model
    capacity_rps: float
    answer_s: float  # what nearly every request takes, start to end, at that rate
    idle_strain: float = 0.0  # how far an idle model misses, for ranking hopeless settings


class Search(Generic[Settings]):
    def __init__(self, subject: Subject[Settings], budget: Budget) -> None:
        self.simulations = 0
        self._subject = subject
        self._budget = budget
        self._seconds = min(_BUDGET_SHARE * budget.total_s, _MOST_S)

    def finalists(self) -> list[Prediction[Settings]]:
        candidates = self._subject.candidates()
        self._time_simulator(candidates[0])
        # The existing settings are simulated whatever else is true of them.
        candidates = [candidates[0], *filter(self._subject.admits, candidates[1:])]
        steps = max(6, math.ceil(MIN_SIMULATIONS / len(candidates)) - 1)
        for share, round_steps, per_family, kept in ((0.5, steps, 6, 18), (0.3, 6, 1, 3)):
            schedule = self._schedule(share, len(candidates) * (round_steps + 1))
            predictions = []
            for settings in candidates:
                if self._budget.left_s < 0:
                    raise self._budget.exhausted("was simulated")
                predictions.append(self._predict(settings, schedule, round_steps))
            candidates = self._best_of_families(self._rank(predictions), per_family, kept, candidates)
        candidates = list(filter(self._subject.admits, candidates)) or candidates
        # Kept, so that later predictions differ only by what was learnt.
        self._final_schedule = self._schedule(0.2, len(candidates) * 8)
        return self._rank([self.predict(each) for each in candidates])

    def predict(self, settings: Settings) -> Prediction[Settings]:
        return self._predict(settings, self._final_schedule, 7)

    @property
    def prediction_s(self) -> float:
        """About how long `predict` takes."""
        return 8 * len(self._final_schedule) * self._seconds_per_request

    @property
    def long_run_requests(self) -> int:
        return len(self._final_schedule)

    def _time_simulator(self, settings: Settings) -> None:
        schedule = self._subject.draw(200)
        schedule = schedule.at_rate(self._capacity_rps(settings, schedule) / 2)
        started_at = time.perf_counter()
        self._subject.simulate(settings, schedule)
        self._seconds_per_request = (time.perf_counter() - started_at) / len(schedule)

    def _schedule(self, share: float, simulations: int) -> Schedule:
        count = int(share * self._seconds / simulations / self._seconds_per_request)
        return self._subject.draw(min(max(count, 12), _MOST_REQUESTS))

    def _capacity_rps(self, settings: Settings, schedule: Schedule) -> float:
        flood = schedule.at_rate(1e9)
        timings = self._subject.simulate(settings, flood)
        return len(flood) / float(timings.whole_s(flood.output_tokens).max())

    def _predict(self, settings: Settings, schedule: Schedule, steps: int) -> Prediction[Settings]:
        capacity_rps = self._capacity_rps(settings, schedule)
        self.simulations += 1 + steps
        low, high = 0.0, STABLE_SHARE * capacity_rps
        targets, passing = self._subject.job.targets, None
        for _ in range(steps):
            rate_rps = (low + high) / 2 if low else max(high / 2, IDLE_SHARE * capacity_rps)
            timings = self._subject.simulate(settings, schedule.at_rate(rate_rps))
            if timings.passes(targets):
                low, passing = rate_rps, timings
            else:
                high = rate_rps
        answer_s = quantile((passing or timings).whole_s(schedule.output_tokens), 0.95)
        return Prediction(
            settings, low, capacity_rps, answer_s, 0.0 if low else timings.strain_at_share(targets)
        )

    def _rank(self, predictions: list[Prediction[Settings]]) -> list[Prediction[Settings]]:
        best_rps = max(each.goodput_rps for each in predictions)
        return sorted(
            predictions, key=lambda each: (-min(each.goodput_rps, best_rps * (1 - _TIE)), each.idle_strain)
        )

    def _best_of_families(
        self, ranked: list[Prediction[Settings]], per_family: int, kept: int, order: list[Settings]
    ) -> list[Settings]:
        taken: Counter[object] = Counter()
        best = []
        for each in ranked:
            family = self._subject.family(each.settings)
            taken[family] += 1
            if taken[family] <= per_family:
                best.append(each.settings)
        # The existing settings stay to the end, as the ones to beat.
        return sorted({order[0], *best[:kept]}, key=order.index)
