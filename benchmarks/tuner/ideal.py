"""An ideal queue: a limit on what is in flight, before batchers whose costs are exactly the stated ones.

It only picks the config and the first rates that are then run live. It shares no code with the gateway or
the tuner's simulator, and is somewhat hopeful: the gateway's refusals go by a forecast that it must learn.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.tuner.models import ATTAINMENT, Batcher, Case, Config, Cost
from benchmarks.tuner.traffic import Arrivals, draw

# Rough allowances for a call between two processes, and for the gateway's handling of one answer.
_HOP_S, _ANSWER_S = 0.0005, 0.0002
_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 64, 96)
_IN_FLIGHT_BATCHES = (1.25, 1.5, 1.75, 2.5, 3, 4, 8)
# A tenth fewer misses is worth about 1% of goodput. Less than that may be the sample's luck.
_WORTHWHILE = 0.9
_SEARCH_REQUESTS, _FIGURE_REQUESTS = (3000, 20_000), 100_000


class _Request(NamedTuple):
    place: int
    arrived_at: float
    length: int


@dataclass
class _Stage:
    cost: Cost
    batcher: Batcher
    idle_instances: int
    devices_free_at: list[float]
    waiting: deque[tuple[float, _Request]] = field(default_factory=deque)

    def clearing_s(self, rows: int, length: float) -> float:
        """How long so many rows take, in batches that are as full as they can be."""
        full = self.batcher.row_limits
        batches, rest = divmod(math.ceil(rows / min(self.batcher.instances, self.cost.devices)), full)
        rest_s = self.cost.seconds(rest, rest * length) if rest else 0.0
        return batches * self.cost.seconds(full, full * length) + rest_s


class _Queue:
    def __init__(self, case: Case, config: Config) -> None:
        self._target_s = case.target_s
        self._stages = [
            _Stage(cost, batcher, batcher.instances, [0.0] * cost.devices)
            for cost, batcher in zip(case.costs, config.batchers, strict=True)
        ]
        # The gateway's default: on each instance, one batch runs while the next waits.
        self._limit = config.in_flight or 2 * _parallel_rows(config) * len(config.batchers)
        self._held: deque[_Request] = deque()
        self._open = self._open_tokens = 0  # held or in flight
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order = itertools.count()
        self._missed: list[int] = []

    def run(self, arrivals: Arrivals, max_misses: float) -> list[int]:
        for request in map(_Request, itertools.count(), arrivals.at_s.tolist(), arrivals.lengths.tolist()):
            self._advance(request.arrived_at)
            self._arrive(request)
            if len(self._missed) > max_misses:
                break
        self._advance(math.inf)
        return self._missed

    def _later(self, at_s: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (at_s, next(self._order), action, arguments))

    def _advance(self, until_s: float) -> None:
        while self._events and self._events[0][0] <= until_s:
            now, _, action, arguments = heapq.heappop(self._events)
            action(now, *arguments)

    def _arrive(self, request: _Request) -> None:
        rows, tokens = self._open + 1, self._open_tokens + request.length
        if (
            self._open
            and max(stage.clearing_s(rows, tokens / rows) for stage in self._stages) > self._target_s
        ):
            self._missed.append(request.place)
            return
        self._open, self._open_tokens = rows, tokens
        self._held.append(request)
        self._dispatch(request.arrived_at)

    def _dispatch(self, now: float) -> None:
        while self._held and self._open - len(self._held) < self._limit:
            self._later(now + _HOP_S, self._enter, 0, self._held.popleft())

    def _enter(self, now: float, position: int, request: _Request) -> None:
        stage = self._stages[position]
        stage.waiting.append((due_at := now + stage.batcher.delay_ms / 1000, request))
        if due_at > now:
            self._later(due_at, self._start, position)
        self._start(now, position)

    def _start(self, now: float, position: int) -> None:
        stage = self._stages[position]
        full, waiting = stage.batcher.row_limits, stage.waiting
        while stage.idle_instances and waiting and (len(waiting) >= full or waiting[0][0] <= now):
            batch = [waiting.popleft()[1] for _ in range(min(full, len(waiting)))]
            cost_s = stage.cost.seconds(len(batch), sum(request.length for request in batch))
            ends_at = max(now + _HOP_S, heapq.heappop(stage.devices_free_at)) + cost_s
            heapq.heappush(stage.devices_free_at, ends_at)
            stage.idle_instances -= 1
            self._later(ends_at, self._finish, position, batch)

    def _finish(self, now: float, position: int, batch: list[_Request]) -> None:
        self._stages[position].idle_instances += 1
        self._start(now, position)
        for place, request in enumerate(batch):
            if position + 1 < len(self._stages):
                self._enter(now, position + 1, request)
            else:
                self._later(now + _HOP_S + place * _ANSWER_S, self._answer, request)

    def _answer(self, now: float, request: _Request) -> None:
        if now + 2 * _HOP_S - request.arrived_at > self._target_s:
            self._missed.append(request.place)
        self._open -= 1
        self._open_tokens -= request.length
        self._dispatch(now)


def misses(case: Case, config: Config, arrivals: Arrivals, max_misses: float = math.inf) -> list[int]:
    """The indices of the requests that are refused or late. It gives up past `most`."""
    return _Queue(case, config).run(arrivals, max_misses)


@cache
def goodput_rps(case: Case, config: Config, requests: int = _SEARCH_REQUESTS[-1]) -> float:
    """Every config meets the same arrivals, so that their figures can be compared closely."""
    if requests == _SEARCH_REQUESTS[0]:
        low, high, halvings = 1.0, 1000.0, 10
    else:
        rough_rps = goodput_rps(case, config, _SEARCH_REQUESTS[0])
        low, high, halvings = rough_rps / 1.5, rough_rps * 1.5, 7
    arrivals, allowed = _sample(case, requests), (1 - ATTAINMENT) * requests
    for _ in range(halvings):
        middle = math.sqrt(low * high)
        holds = len(misses(case, config, arrivals.at_rate(middle), allowed)) <= allowed
        low, high = (middle, high) if holds else (low, middle)
    return math.sqrt(low * high)


def figure(case: Case, config: Config) -> tuple[float, float]:
    """The goodput on fresh arrivals, and the power of the rate that the share of misses grows by."""
    rough_rps, step = goodput_rps(case, config, _SEARCH_REQUESTS[0]), 1.05
    arrivals = draw(case, _FIGURE_REQUESTS, 1, np.random.default_rng(1))
    below, above = (
        len(misses(case, config, arrivals.at_rate(rough_rps * by))) + 1 for by in (1 / step, step)
    )
    steepness = math.log(above / below) / math.log(step**2)
    share = math.sqrt(below * above) / _FIGURE_REQUESTS
    return rough_rps * ((1 - ATTAINMENT) / share) ** (1 / steepness), steepness


def best_config(case: Case) -> Config:
    """Takes the single change that misses least, until none is worthwhile: roughly first, then closely."""
    best = Config(tuple(Batcher(batcher.rows) for batcher in case.shipped.batchers))
    for requests in _SEARCH_REQUESTS:
        while better := _improved(case, best, requests):
            best = better
    return best


def _improved(case: Case, best: Config, requests: int) -> Config | None:
    best_rps = goodput_rps(case, best, requests)
    arrivals = _sample(case, requests).at_rate(best_rps)
    misses_to_beat, winner = _WORTHWHILE * len(misses(case, best, arrivals)), None
    for config in dict.fromkeys(_neighbours(case, best)):
        if misses_to_beat and (count := len(misses(case, config, arrivals, misses_to_beat))) < misses_to_beat:
            misses_to_beat, winner = count, config
    return winner if winner and goodput_rps(case, winner, requests) > best_rps else None


def _neighbours(case: Case, config: Config) -> Iterator[Config]:
    """None has a queue delay. An ideal batcher gains little by one, and Triton's loses much."""
    for index, (cost, batcher) in enumerate(zip(case.costs, config.batchers, strict=True)):
        sizes = [rows for rows in _ROWS if rows <= cost.row_limits and cost.seconds(rows, 0) < case.target_s]
        changes = [
            *(replace(batcher, instances=count) for count in range(1, cost.devices + 2)),
            *(replace(batcher, rows=rows) for rows in sizes),
        ]
        for changed in changes:
            batchers = (*config.batchers[:index], changed, *config.batchers[index + 1 :])
            yield Config(batchers)
    for batches in _IN_FLIGHT_BATCHES:
        yield replace(config, in_flight=round(batches * _parallel_rows(config)))


def _parallel_rows(config: Config) -> int:
    return max(batcher.instances * batcher.row_limits for batcher in config.batchers)


def _sample(case: Case, requests: int) -> Arrivals:
    return draw(case, requests, 1, np.random.default_rng(0))
