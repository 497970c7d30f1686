"""Forecasts goodputs by the simulator, calibrated on every live trial so far."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Generic, Protocol

from control_plane.tuning.search.candidates import rank
from control_plane.tuning.search.estimate import Forecast
from control_plane.tuning.search.observation import Observation
from control_plane.tuning.search.simulator import Simulator
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.calibration import Replay, joined, replay, speed_error
from control_plane.tuning.simulation.costs import Speed

# The standard error of costs that only a profile has measured.
_PROFILE_ERROR = 0.05
# That of a goodput that the gateway or the driver limits, whose CPU time says only roughly what they carry.
_OVERHEAD_ERROR = 0.25
_SLOWER = 1.08
_MAX_ELASTICITY = 5.0
# After a trial, so many more runs may be simulated on other requests.
REDRAWS = 2


class Forecaster(Protocol[Settings]):
    def learn(self, observations: Sequence[Observation[Settings]]) -> None:
        """From all that there have been."""

    def forecast(self, settings: Settings) -> Forecast: ...

    def challenger(self, champion: Settings) -> Settings | None:
        """The best of the others."""


class FixedForecaster(Generic[Settings]):
    """For a load that cannot be simulated: one vague forecast, which leaves it to the trials."""

    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast

    def learn(self, observations: Sequence[Observation[Settings]]) -> None:
        if observations:
            self._forecast = replace(self._forecast, answer_s=observations[-1].answer_s)

    def forecast(self, settings: Settings) -> Forecast:
        return self._forecast

    def challenger(self, champion: Settings) -> Settings | None:
        return None


class CalibratedForecaster(Generic[Settings]):
    def __init__(self, simulator: Simulator[Settings], finalists: Sequence[Settings] = ()) -> None:
        self.finalists = list(finalists)
        self._simulator, self._performance = simulator, simulator.performance
        self._observations: Sequence[Observation[Settings]] = ()
        # Each with the capacity that the costs then gave its settings.
        self._replays: dict[int, tuple[Replay | None, float]] = {}
        self._speeds_by_settings: dict[Settings, Speed] = {}
        self._forecasts: dict[Settings, Forecast] = {}
        self._earlier: dict[Settings, Forecast] = {}
        self._elasticities: dict[Settings, float] = {}
        # The miss ratios of runs on other requests, each at the goodput that the usual requests then had.
        self._redrawn: dict[Settings, list[float]] = {}
        simulator.speed_of = self.speed_of

    def learn(self, observations: Sequence[Observation[Settings]]) -> None:
        """The costs have been refitted too."""
        self._observations = list(observations)
        self._simulator.forget_costs()
        self._speeds_by_settings, self._forecasts = {}, {}

    def speed_of(self, settings: Settings) -> Speed:
        if settings not in self._speeds_by_settings:
            replays = self._replayed(settings) or self._replayed(settings, self._performance.family)
            speed = joined(replays) if replays else self._simulator.stored_speed(settings)
            self._speeds_by_settings[settings] = speed
        return self._speeds_by_settings[settings]

    def forecast(self, settings: Settings) -> Forecast:
        if settings not in self._forecasts:
            simulator, count = self._simulator, self._simulator.long_run_requests
            near = self._earlier.get(settings) or simulator.forecast(settings, count // 10)
            forecast = self._earlier[settings] = simulator.forecast(settings, count, near)
            self._forecasts[settings] = self._with_errors(settings, forecast)
        return self._forecasts[settings]

    def challenger(self, champion: Settings) -> Settings | None:
        others = [settings for settings in self.finalists if settings != champion]
        if self._observations and len(others) > 1:
            others = rank(self._simulator, others, self._simulator.long_run_requests // 4)
        return next(iter(others), None)

    def _with_errors(self, settings: Settings, forecast: Forecast) -> Forecast:
        if not forecast.goodput_rps:
            return forecast
        speed = self.speed_of(settings)
        if not (replays := self._replayed(settings)):
            calibration = 2 * _PROFILE_ERROR
        else:
            calibration = self._elasticity(settings, forecast, speed) * speed_error(replays, _PROFILE_ERROR)
        overhead = _OVERHEAD_ERROR * (forecast.goodput_rps * self._performance.overheads.request_s) ** 2
        others = math.hypot(calibration, overhead, self._performance.structural_error)
        if replays:
            forecast = self._without_luck(settings, forecast, others / 2)
        return replace(forecast, error=math.hypot(forecast.error, others))

    def _without_luck(self, settings: Settings, forecast: Forecast, wanted_error: float) -> Forecast:
        """One run has few bursts. Runs on other requests show its luck, which outlasts a calibration."""
        ratios, count = self._redrawn.setdefault(settings, [1.0]), self._simulator.long_run_requests
        for _ in range(REDRAWS):
            if forecast.error / math.sqrt(len(ratios)) > wanted_error:
                run = self._simulator.run(settings, forecast.goodput_rps, count, draw=len(ratios))
                ratios.append(run.miss_ratio)
        goodput_rps = min(
            forecast.goodput_rps * fmean(ratios) ** (-1 / forecast.slope), forecast.capacity_rps
        )
        return replace(forecast, goodput_rps=goodput_rps, error=forecast.error / math.sqrt(len(ratios)))

    def _elasticity(self, settings: Settings, forecast: Forecast, speed: Speed) -> float:
        """How many percent of goodput one percent of speed is worth. A tight target makes it more than 1."""
        if settings not in self._elasticities:
            count, rate_rps = self._simulator.long_run_requests, forecast.goodput_rps / _SLOWER
            slower = self._simulator.run(settings, rate_rps, count, speed.slowed(_SLOWER))
            beyond = math.log(max(slower.miss_ratio, 1)) / forecast.slope / math.log(_SLOWER)
            self._elasticities[settings] = min(1 + beyond, _MAX_ELASTICITY)
        return self._elasticities[settings]

    def _replayed(
        self, settings: Settings, group_of: Callable[[Settings], Hashable] = lambda own: own
    ) -> list[Replay]:
        """A trial is replayed once. Where the costs have moved since, its speed moves the other way."""
        found = []
        for index, seen in enumerate(self._observations):
            if group_of(seen.plan.settings) != group_of(settings):
                continue
            capacity_rps = self._simulator.capacity_rps(seen.plan.settings, Speed(), model_only=True)
            if index not in self._replays:
                self._replays[index] = self._replay(seen), capacity_rps
            own, then_rps = self._replays[index]
            if own:
                found.append(replace(own, speed=own.speed.slowed(capacity_rps / then_rps)))
        return found

    def _replay(self, seen: Observation[Settings]) -> Replay | None:
        """Of its first requests, so that it costs no more than a long run or two."""
        simulator, plan = self._simulator, seen.plan
        allowed = max(simulator.long_run_requests // 4, 2 * self._performance.min_requests(plan.settings))
        # A stall, or a driver that fell behind, says nothing of the model's speed.
        if seen.disturbed or not (count := min(len(seen.at_s), allowed)):
            return None
        schedule = simulator.traffic.fresh(plan.requests, plan.rate_rps, plan.seed).first(count)
        live = seen.timings.first(count)
        # A later step of a sequence is due when the one before is answered, not when a schedule says.
        schedule = replace(schedule, at_s=live.at_s)
        return replay(schedule, live, lambda speed: simulator.simulate(plan.settings, schedule, speed))
