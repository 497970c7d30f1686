"""Chooses the way to a model by measurement, where the gateway's gRPC port might hold the model back."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from control_plane.machine import usable_cores
from control_plane.spec.units import format_amount
from control_plane.tuning.budget import Budget
from control_plane.tuning.kinds.batcher.performance import BatcherPerformance
from control_plane.tuning.kinds.batcher.settings import BatchSettings
from control_plane.tuning.live.deployment import Rejected
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.route import MAX_PROCESSES, Route
from control_plane.tuning.simulation.overheads import Overheads

# A route that carries this share of what the model could does not limit it.
_ENOUGH_SHARE = 0.8
# Under this share, what a route carried is its own limit, and cannot be the model's.
_LIMITING_SHARE = 0.5
# What a less usual route must gain. Bare Triton must gain more, since it leaves the gateway untested.
_GAIN, _BARE_GAIN = 1.15, 1.3
# Taken for a request over gRPC, where the profile was too brief to show its cost.
_UNKNOWN_REQUEST_S = 1e-3
# More than one process can send. There are callers enough for this rate.
_PROCESS_RPS = 30_000
_MIN_CALLERS, _MAX_CALLERS = 128, 2048
_MIN_ROUNDS = 3
# Of the budget: for each route's load, and the most for the whole choice.
_LOAD_SHARE, _CHOICE_SHARE = 1 / 120, 0.5
_LONE_S, _MIN_LOAD_S = 0.5, 0.75
# A driver process, a worker, and their part of Triton's work.
_CORES_PER_PROCESS = 3


@dataclass(frozen=True)
class Carried:
    rate_rps: float
    overheads: Overheads


def best_route(
    measure: Callable[[Route], float], model_rps: float, max_processes: int, *, may_be_bare: bool
) -> Route:
    """`measure` gives the most that a route carries. None is measured once the model is the limit."""
    best, best_rps = Route(), measure(Route())

    def takes(route: Route, gain: float) -> bool:
        nonlocal best, best_rps
        if best_rps >= _ENOUGH_SHARE * model_rps or (rate_rps := measure(route)) <= gain * best_rps:
            return False
        best, best_rps = route, rate_rps
        return True

    for processes in sorted(
        {min(2**power, max_processes) for power in range(max_processes.bit_length() + 1)}
    ):
        if not takes(Route("gateway_http", processes), _GAIN):
            break
    if may_be_bare:
        takes(Route("triton", max_processes), _BARE_GAIN)
    return best


class RouteFinder:
    def __init__(
        self, live_model: LiveModel[BatchSettings], performance: BatcherPerformance, budget: Budget
    ) -> None:
        self._live_model, self._profiled, self._budget = live_model, performance.overheads, budget
        schedule, mix = live_model.draw(256), live_model.mix
        rates_rps = {
            settings: performance.capacity_rps(settings, schedule, mix)
            for settings in performance.candidates(performance.base, mix)
        }
        self._settings, self._model_rps = max(rates_rps.items(), key=lambda pair: pair[1])
        self._load_s = max(_MIN_LOAD_S, _LOAD_SHARE * budget.total_s)
        self._carried: dict[Route, Carried] = {}

    def find(self) -> Overheads:
        """Those of the chosen route."""
        live_model, profiled = self._live_model, self._profiled
        is_usual = profiled.route == Route()
        if is_usual and self._model_rps * (profiled.request_s or _UNKNOWN_REQUEST_S) < _ENOUGH_SHARE:
            return profiled
        usual = profiled if is_usual else Overheads()
        if live_model.activation_s(self._settings) + 3 * (_LONE_S + self._load_s) > (
            _CHOICE_SHARE * self._budget.left_s
        ):
            live_model.notes.append("the budget was too short to look for a faster way to it than gRPC")
            return usual
        live_model.take_route(usual)
        live_model.activate(self._settings, self._budget)
        if live_model.job.request.together:
            # The joint load goes over gRPC.
            self._measure(route := Route())
        else:
            processes = min(max(1, usable_cores() // _CORES_PER_PROCESS), MAX_PROCESSES)
            # Only the gateway orders a mix's classes.
            may_be_bare = len(live_model.mix.classes) == 1
            route = best_route(self._measure, self._model_rps, processes, may_be_bare=may_be_bare)
        if len(self._carried) > 1:
            seen = "; ".join(f"{format_amount(own.rate_rps)} {way}" for way, own in self._carried.items())
            live_model.notes.append(f"with no target to meet, it carried so many requests/s: {seen}")
        if route not in self._carried:
            return usual
        return replace(self._carried[route].overheads, saturated_s=self._saturated_s())

    def _measure(self, route: Route) -> float:
        live_model, in_flight = self._live_model, self._settings.in_flight
        wanted = math.ceil(in_flight * route.processes * _PROCESS_RPS / self._model_rps)
        callers = min(max(wanted, _MIN_CALLERS), _MAX_CALLERS * route.processes, in_flight)
        calls = live_model.probe_calls(live_model.draw(max(callers, 256)))
        live_model.take_route(Overheads(route=route))
        try:
            live_model.probe(itertools.cycle(calls), 1, self._budget, send_s=_LONE_S)
            run = live_model.saturate(calls, callers, self._budget, self._load_s)
        except Rejected as error:
            live_model.notes.append(f"it could not be measured {route}, since {error}")
            return 0.0
        rate_rps = len(run.outcomes) / run.seconds
        is_ceiling = (
            len(run.outcomes) >= _MIN_ROUNDS * callers
            and rate_rps < _LIMITING_SHARE * self._model_rps * callers / in_flight
        )
        overheads = replace(live_model.overheads, ceiling_rps=rate_rps if is_ceiling else None)
        self._carried[route] = Carried(rate_rps, overheads)
        return rate_rps

    def _saturated_s(self) -> dict[str, float]:
        """With the calls, since more workers make more of them."""
        routes = {"grpc": Route(), "http": Route("gateway_http")}
        return {
            name: self._carried[route].overheads.answer_s
            for name, route in routes.items()
            if route in self._carried
        }
