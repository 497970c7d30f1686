"""Finds the settings with the highest simulated goodput, by rounds of fewer candidates and longer runs."""

import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Generic

from control_plane.load.schedule import Schedule
from control_plane.load.statistics import quantile
from control_plane.tuning.subject import Settings, Subject

MIN_SIMULATIONS = 1000
# Below this share of a model's capacity, requests rarely meet: a lower rate would not help.
IDLE_SHARE = 0.005
# However loose the targets, nothing stays stable at the very edge of capacity.
STABLE_SHARE = 0.97
# Goodputs this close are a tie, which the earlier candidate wins.
_TIE = 0.01
_MOST_REQUESTS = 20_000


@dataclass(frozen=True)
class Prediction(Generic[Settings]):
    settings: Settings
    goodput_rps: float  # 0 when the targets are missed even by an idle model
    capacity_rps: float
    idle_strain: float = 0.0  # how far an idle model misses, for ranking hopeless settings


class Search(Generic[Settings]):
    def __init__(self, subject: Subject[Settings], seconds: float) -> None:
        self.simulations = 0
        self._subject = subject
        self._seconds = seconds

    def finalists(self) -> list[Prediction[Settings]]:
        candidates = self._subject.candidates()
        self._time_simulator(candidates[0])
        # The existing settings are simulated whatever else is true of them.
        candidates = [candidates[0], *filter(self._subject.admits, candidates[1:])]
        steps = max(6, math.ceil(MIN_SIMULATIONS / len(candidates)) - 1)
        for share, round_steps, per_family, kept in ((0.5, steps, 6, 18), (0.3, 6, 1, 3)):
            schedule = self._schedule(share, len(candidates) * (round_steps + 1))
            ranked = self._rank([self._predict(each, schedule, round_steps) for each in candidates])
            candidates = self._best_of_families(ranked, per_family, kept, candidates)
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

    def typical_schedule(self, settings: Settings, count: int, rate_rps: float) -> Schedule:
        """The middling one of several draws, so that a trial is neither lucky nor unlucky."""
        pairs = min(4, int(self.prediction_s / (2 * count * self._seconds_per_request)))
        draws = [self._subject.draw(count, rate_rps) for _ in range(2 * pairs + 1)]
        return sorted(draws, key=lambda draw: self._strain(settings, draw))[pairs] if pairs else draws[0]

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
        return len(flood) / float((timings.first_output_s + timings.tpot_s * (flood.output_tokens - 1)).max())

    def _strain(self, settings: Settings, schedule: Schedule) -> float:
        targets = self._subject.job.targets
        return quantile(self._subject.simulate(settings, schedule).strain(targets), targets.attainment or 0.5)

    def _predict(self, settings: Settings, schedule: Schedule, steps: int) -> Prediction[Settings]:
        capacity_rps = self._capacity_rps(settings, schedule)
        self.simulations += 1 + steps
        low, high = 0.0, STABLE_SHARE * capacity_rps
        for _ in range(steps):
            rate_rps = (low + high) / 2 if low else max(high / 2, IDLE_SHARE * capacity_rps)
            if self._subject.simulate(settings, schedule.at_rate(rate_rps)).passes(self._subject.job.targets):
                low = rate_rps
            else:
                high = rate_rps
        if low:
            return Prediction(settings, low, capacity_rps)
        return Prediction(settings, 0.0, capacity_rps, self._strain(settings, schedule.at_rate(high)))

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
