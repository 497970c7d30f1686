"""Holds one model's backlog, and decides who goes to Triton next.

Its rules:
- Only enough is in flight to keep Triton's batches full. A request larger than that goes alone.
- Less urgent work in flight is also bounded in time, since an urgent arrival must wait for it.
- A higher class goes first, but one that is kept waiting earns a small share.
- On a model that preempts, a class need not wait for less urgent work to leave.
- Each class's queue is bounded, and no one tenant can fill it.
- A request with a target is refused if the backlog would make it miss, but not if it would miss anyway.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from control_plane.scheduling.admission.fair_queue import FairQueue
from control_plane.scheduling.admission.forecast import BatchForecast, Forecast, StreamForecast
from control_plane.scheduling.admission.leases import Demand
from control_plane.scheduling.admission.request import OUTPUT_TOKEN_WORK, QueuedRequest, Refusal, Stage
from control_plane.scheduling.shares import earned

# Of the time that a request can wait, this much is promised; the rest covers the forecast's error.
_PROMISED_SHARE = 0.85
# Of an urgent request's target, what the less urgent work in flight may take.
_BULK_SHARE_OF_TARGET = 0.45
# With other tenants about, one may hold this many times the queue's free room.
_ROOM_FACTOR = 8


def batcher_in_flight(parallel_rows: int) -> int:
    """On each instance, one batch runs while the next waits."""
    return 2 * parallel_rows


def llm_in_flight(max_running: int) -> int:
    """With two to spare, an LLM has its next request at hand when a slot frees."""
    return max_running + 2


@dataclass(frozen=True)
class Capacity:
    limit_rows: int
    parallel_rows: int  # what the model works on at once
    streams: bool = False
    preempts: bool = False


@dataclass(frozen=True)
class QueueLimits:
    requests: int
    size_bytes: int
    shared: bool  # by several tenants


@dataclass(slots=True)
class _Level:
    forecast: Forecast
    queue: FairQueue = field(default_factory=FairQueue)
    rows_in_flight: int = 0
    credit: float = 0.0


class AdmissionQueue:
    def __init__(self, capacity: Capacity, limits: QueueLimits) -> None:
        self.capacity = capacity
        self.rows_in_flight = 0
        self.queued = 0
        self.limits = limits
        self._levels: dict[int, _Level] = {}  # most urgent first
        self._batch_forecast = BatchForecast(capacity.limit_rows, capacity.parallel_rows)

    def resize(self, capacity: Capacity) -> None:
        """As replicas come and go, or the feedback loop turns its limit."""
        if capacity != self.capacity:
            self.capacity = capacity
            for forecast in {self._batch_forecast, *(level.forecast for level in self._levels.values())}:
                forecast.resize(capacity.limit_rows, capacity.parallel_rows)

    def queued_by_priority(self) -> dict[int, int]:
        return {priority: len(level.queue) for priority, level in self._levels.items()}

    def backlog(self) -> list[Demand]:
        """The most urgent first. A class's rows are judged by its next request."""
        return [
            Demand(priority, len(level.queue) * request.rows, request.rows, level.queue.waiting_weight)
            for priority, level in self._levels.items()
            if (request := level.queue.peek())
        ]

    def share_with(self, rows_elsewhere: int) -> None:
        for level in self._levels.values():
            level.forecast.rows_elsewhere = rows_elsewhere

    def offer(self, request: QueuedRequest) -> Refusal | None:
        """Queues the request, unless it is refused. Call `dispatch` next."""
        level = self._level(request.priority)
        refusal = None
        if not (self.queued or self.rows_in_flight):
            for other in self._levels.values():
                other.forecast.doubt()
        if not self._has_room(level.queue, request):
            refusal = Refusal.QUEUE_FULL
        elif request.first_output_target_s < math.inf and self._would_miss(level, request):
            refusal = Refusal.WOULD_MISS
        if refusal:
            request.stage = Stage.ENDED
            return refusal
        level.queue.push(request)
        self.queued += 1
        request.stage = Stage.QUEUED
        return None

    def wait_s(self, request: QueuedRequest) -> float:
        """To the first output of a request that is not queued."""
        level = self._level(request.priority)
        ahead = sum(
            other.queue.work for priority, other in self._levels.items() if priority < request.priority
        )
        return level.forecast.behind_s(request, ahead + level.queue.work_ahead_of(request))

    def send_by(self, request: QueuedRequest) -> float:
        """When a request still queued can no longer meet its target; never, if it never could."""
        forecast = self._levels[request.priority].forecast
        if (alone_s := forecast.alone_s(request)) >= request.first_output_target_s:
            return math.inf
        return request.arrived_at + request.first_output_target_s - forecast.confirmed_share * alone_s

    def dispatch(self, now: float) -> list[QueuedRequest]:
        """The requests to send now."""
        return list(self.release(now, lambda _: True))

    def release(self, now: float, admits: Callable[[QueuedRequest], bool]) -> Iterator[QueuedRequest]:
        """As `dispatch`. Each request is the last that `admits` was asked about."""
        while self.queued and (request := self._next(admits)):
            self.send(request, now)
            yield request

    def send(self, request: QueuedRequest, now: float) -> None:
        """Sends a queued request, whether or not it is its turn."""
        level = self._levels[request.priority]
        level.queue.remove(request)
        level.queue.charge(request.tenant, request.work)
        level.credit = max(0.0, level.credit - request.work) if level.queue else 0.0
        for priority, lower in self._levels.items():
            if priority > request.priority and lower.queue:
                lower.credit += earned(request.work)
        self.queued -= 1
        self.rows_in_flight += request.rows
        level.rows_in_flight += request.rows
        request.stage, request.sent_at = Stage.IN_FLIGHT, now
        level.forecast.sent(request, now)

    def first_output(self, request: QueuedRequest, now: float) -> None:
        request.first_output_at = now
        self._levels[request.priority].forecast.first_output(request, now)

    def end(self, request: QueuedRequest, now: float, succeeded: bool = False) -> None:
        """For every way out, from any stage."""
        stage, request.stage = request.stage, Stage.ENDED
        if stage is Stage.QUEUED:
            self._levels[request.priority].queue.remove(request)
            self.queued -= 1
        elif stage is Stage.IN_FLIGHT:
            level = self._levels[request.priority]
            self.rows_in_flight -= request.rows
            level.rows_in_flight -= request.rows
            level.forecast.ended(request, now, succeeded)
            if request.output_tokens:
                level.queue.charge(
                    request.tenant, OUTPUT_TOKEN_WORK * (request.produced_tokens - request.output_tokens)
                )

    def _level(self, priority: int) -> _Level:
        if priority not in self._levels:
            streams = self.capacity.streams
            level = _Level(StreamForecast(self.capacity.limit_rows) if streams else self._batch_forecast)
            self._levels = dict(sorted({**self._levels, priority: level}.items()))
        return self._levels[priority]

    def _has_room(self, queue: FairQueue, request: QueuedRequest) -> bool:
        free_requests = self.limits.requests - len(queue)
        free_bytes = self.limits.size_bytes - queue.size_bytes
        if free_requests < 1 or (queue and request.size_bytes > free_bytes):
            return False
        requests, size_bytes = queue.held_by(request.tenant) if self.limits.shared else (0, 0)
        return not requests or (
            requests < _ROOM_FACTOR * (free_requests - 1)
            and size_bytes <= _ROOM_FACTOR * (free_bytes - request.size_bytes)
        )

    def _would_miss(self, level: _Level, request: QueuedRequest) -> bool:
        target_s, share = request.first_output_target_s, level.forecast.confirmed_share
        if not share or (alone_s := level.forecast.alone_s(request)) >= target_s:
            return False
        return share * self.wait_s(request) > share * alone_s + _PROMISED_SHARE * (target_s - share * alone_s)

    def _next(self, admits: Callable[[QueuedRequest], bool]) -> QueuedRequest | None:
        first, starved = None, None
        urgent_rows = 0
        for level in self._levels.values():
            urgent_rows += level.rows_in_flight
            if not (request := level.queue.peek()):
                continue
            if first is None:
                first = request, level, urgent_rows
            elif starved is None and level.credit >= request.work and admits(request):
                # Where the model preempts, it gives the share itself to whatever it has been sent.
                if not self.capacity.preempts:
                    starved = request, level, urgent_rows
                elif level.rows_in_flight < self.capacity.limit_rows:
                    return request
        if not (chosen := starved or first):
            return None
        request, level, urgent_rows = chosen
        rows = urgent_rows if self.capacity.preempts else self.rows_in_flight
        fits = (
            rows + request.rows <= self.capacity.limit_rows
            and level.rows_in_flight + request.rows <= level.forecast.limit_rows
        )
        return request if (not rows or (fits and self._leaves_time(request))) and admits(request) else None

    def _leaves_time(self, request: QueuedRequest) -> bool:
        """Rows are not time: a window of long bulk requests could outlast an urgent one's whole target."""
        if self.capacity.streams or request.urgent_target_s == math.inf:
            return True
        allowed_s = _BULK_SHARE_OF_TARGET * request.urgent_target_s
        # On a model that is too slow even for one, holding back would help nobody.
        return (
            self._batch_forecast.behind_s(request, 0) <= allowed_s or self._batch_forecast.floor_s > allowed_s
        )
