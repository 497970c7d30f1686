"""All the live trials so far, and what they come to for given settings and a rate."""

import math
from collections.abc import Sequence
from typing import Generic

from control_plane.spec.mix import Mix
from control_plane.tuning.search.estimate import Estimate
from control_plane.tuning.search.evidence import Tally, live_tallies, requests_to_settle, summed, worst
from control_plane.tuning.search.forecaster import Forecaster
from control_plane.tuning.search.observation import Observation
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.overheads import MAX_WORKER_LOAD

# What holds at a rate holds below it. So a trial counts, whatever its result, for rates down to this share.
_COUNTS_DOWN_TO = 0.95


class Ledger(Generic[Settings]):
    def __init__(self, forecaster: Forecaster[Settings], mix: Mix) -> None:
        self.forecaster, self.mix = forecaster, mix
        self.observations: list[Observation[Settings]] = []
        self._tallies: list[list[Tally]] = []

    def add(self, observations: Sequence[Observation[Settings]]) -> None:
        self.observations += observations
        self._tallies += [live_tallies(seen.timings, self.mix, seen.answer_s) for seen in observations]
        self.forecaster.learn(self.observations)

    def estimate(self, settings: Settings) -> Estimate:
        """One disturbed trial is an accident. More show a rate that cannot be measured, or promised."""
        excused = self._disturbed_failures(settings)[:1]
        trials = [
            (seen.plan.rate_rps, worst(counted))
            for seen, counted in self._of(settings)
            if seen not in excused
        ]
        return Estimate(self.forecaster.forecast(settings), trials, self._max_gateway_rps(settings))

    def is_driver_bound(self, settings: Settings) -> bool:
        return sum(bool(seen.trial.driver_trouble) for seen in self._disturbed_failures(settings)) > 1

    def lightest(self, settings: Settings) -> list[Observation[Settings]]:
        """The trials at the lowest rate, however they went."""
        return [seen for seen, _ in self._of(settings) if seen.is_of(settings, self.rates_rps(settings)[0])]

    def rates_rps(self, settings: Settings) -> list[float]:
        return sorted({seen.plan.rate_rps for seen, _ in self._of(settings)})

    def sample(self, settings: Settings, rate_rps: float) -> list[Observation[Settings]]:
        """The trials at just this rate, but for those that failed through no fault of the model."""
        return [seen for seen, _ in self._sample(settings, rate_rps)]

    def passes(self, settings: Settings, rate_rps: float) -> bool:
        """Whether its sample has the SLA's share, however small it is."""
        counted = summed([counted for _, counted in self._sample(settings, rate_rps)], self.mix)
        return any(tally.requests for tally in counted) and worst(counted).miss_ratio <= 1 + 1e-9

    def is_proven(self, settings: Settings, rate_rps: float) -> bool:
        """Disturbed trials count too: to leave out only bad ones would be to select."""
        runs = [
            counted
            for seen, counted in self._of(settings)
            if not seen.plan.compares and _COUNTS_DOWN_TO <= rate_rps / seen.plan.rate_rps <= 1
        ]
        burst = self.forecaster.forecast(settings).burst
        return all(tally.proves(burst) for tally in summed(runs, self.mix))

    def is_refuted(self, settings: Settings, rate_rps: float) -> bool:
        counted = summed([counted for _, counted in self._sample(settings, rate_rps)], self.mix)
        return any(tally.refutes(self.forecaster.forecast(settings).burst) for tally in counted)

    def seconds_to_settle(self, settings: Settings, rate_rps: float) -> float:
        """Of trials at this rate, in all."""
        estimate = self.estimate(settings)
        if not estimate.goodput_rps:
            return math.inf
        return requests_to_settle(self.mix, estimate.miss_ratio(rate_rps), estimate.forecast.burst) / rate_rps

    def _max_gateway_rps(self, settings: Settings) -> float:
        """What leaves the gateway time to spare. A trial that failed spent some of its time on refusals."""
        trials = (seen.trial for seen, counted in self._of(settings) if worst(counted).miss_ratio <= 1)
        busy = [(one.rate_rps, load) for one in trials if (load := one.gateway_load or 0) > MAX_WORKER_LOAD]
        return max((rate_rps * MAX_WORKER_LOAD / load for rate_rps, load in busy), default=math.inf)

    def _of(self, settings: Settings) -> list[tuple[Observation[Settings], list[Tally]]]:
        pairs = zip(self.observations, self._tallies, strict=True)
        return [(seen, counted) for seen, counted in pairs if seen.plan.settings == settings]

    def _disturbed_failures(self, settings: Settings) -> list[Observation[Settings]]:
        return [
            seen for seen, counted in self._of(settings) if seen.disturbed and worst(counted).miss_ratio > 1
        ]

    def _sample(self, settings: Settings, rate_rps: float) -> list[tuple[Observation[Settings], list[Tally]]]:
        return [
            (seen, counted)
            for seen, counted in self._of(settings)
            if seen.is_of(settings, rate_rps) and (worst(counted).miss_ratio <= 1 or not seen.disturbed)
        ]
