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

    def offer(self, ticket: QueuedRequest) -> Refusal | None:
        """Queues the ticket, unless it is refused. Call `dispatch` next."""
        level = self._level(ticket.priority)
        refusal = None
        if not self._has_room(level.queue, ticket):
            refusal = Refusal.QUEUE_FULL
        elif ticket.first_output_target_s < math.inf and self._would_miss(level, ticket):
            refusal = Refusal.WOULD_MISS
        if refusal:
            ticket.stage = Stage.ENDED
            return refusal
        level.queue.push(ticket)
        self.queued += 1
        ticket.stage = Stage.QUEUED
        return None

    def wait_s(self, ticket: QueuedRequest) -> float:
        """To the first output of a ticket that is not queued."""
        level = self._level(ticket.priority)
        ahead = sum(each.queue.work for priority, each in self._levels.items() if priority < ticket.priority)
        return level.forecast.behind_s(ticket, ahead + level.queue.work_ahead_of(ticket))

    def send_by(self, ticket: QueuedRequest) -> float:
        """When a ticket still queued can no longer meet its target; never, if it never could."""
        alone_s = self._levels[ticket.priority].forecast.alone_s(ticket)
        if alone_s >= ticket.first_output_target_s:
            return math.inf
        return ticket.arrived_at + ticket.first_output_target_s - alone_s

    def dispatch(self, now: float, keep: int = 0) -> list[QueuedRequest]:
        """The tickets to send now, leaving at least `keep` queued."""
        return list(self.release(now, keep, lambda _: True))

    def release(
        self, now: float, keep: int, admits: Callable[[QueuedRequest], bool]
    ) -> Iterator[QueuedRequest]:
        """As `dispatch`, one at a time, so that `admits` can take account of those before."""
        while self.queued > keep and (ticket := self._next(admits)):
            self.send(ticket, now)
            yield ticket

    def send(self, ticket: QueuedRequest, now: float) -> None:
        """Sends a queued ticket, whether or not it is its turn."""
        level = self._levels[ticket.priority]
        level.queue.remove(ticket)
        level.queue.charge(ticket.tenant, ticket.work)
        level.credit = max(0.0, level.credit - ticket.work) if level.queue else 0.0
        for priority, lower in self._levels.items():
            if priority > ticket.priority and lower.queue:
                lower.credit += earned(ticket.work)
        self.queued -= 1
        self.rows_in_flight += ticket.rows
        level.rows_in_flight += ticket.rows
        ticket.stage, ticket.sent_at = Stage.IN_FLIGHT, now
        level.forecast.sent(ticket, now)

    def first_output(self, ticket: QueuedRequest, now: float) -> None:
        ticket.first_output_at = now
        self._levels[ticket.priority].forecast.first_output(ticket, now)

    def end(self, ticket: QueuedRequest, now: float, succeeded: bool = False) -> None:
        """For every way out, from any stage."""
        stage, ticket.stage = ticket.stage, Stage.ENDED
        if stage is Stage.QUEUED:
            self._levels[ticket.priority].queue.remove(ticket)
            self.queued -= 1
        elif stage is Stage.IN_FLIGHT:
            level = self._levels[ticket.priority]
            self.rows_in_flight -= ticket.rows
            level.rows_in_flight -= ticket.rows
            level.forecast.ended(ticket, now, succeeded)
            if ticket.output_tokens:
                level.queue.charge(
                    ticket.tenant, OUTPUT_TOKEN_WORK * (ticket.produced_tokens - ticket.output_tokens)
                )

    def _level(self, priority: int) -> _Level:
        if priority not in self._levels:
            streams = self.capacity.streams
            level = _Level(StreamForecast(self.capacity.limit_rows) if streams else self._batch_forecast)
            self._levels = dict(sorted({**self._levels, priority: level}.items()))
        return self._levels[priority]

    def _has_room(self, queue: FairQueue, ticket: QueuedRequest) -> bool:
        free_requests = self.limits.requests - len(queue)
        free_bytes = self.limits.size_bytes - queue.size_bytes
        if free_requests < 1 or (queue and ticket.size_bytes > free_bytes):
            return False
        requests, size_bytes = queue.held_by(ticket.tenant) if self.limits.shared else (0, 0)
        return not requests or (
            requests < _ROOM_FACTOR * (free_requests - 1)
            and size_bytes <= _ROOM_FACTOR * (free_bytes - ticket.size_bytes)
        )

    def _would_miss(self, level: _Level, ticket: QueuedRequest) -> bool:
        if not self.queued and not self.rows_in_flight:
            return False
        alone_s = level.forecast.alone_s(ticket)
        spare_s = ticket.first_output_target_s - alone_s
        return spare_s > 0 and self.wait_s(ticket) > alone_s + _PROMISED_SHARE * spare_s

    def _next(self, admits: Callable[[QueuedRequest], bool]) -> QueuedRequest | None:
        first, starved = None, None
        urgent_rows = 0
        for level in self._levels.values():
            urgent_rows += level.rows_in_flight
            if not (ticket := level.queue.peek()):
                continue
            if first is None:
                first = ticket, level, urgent_rows
            elif starved is None and level.credit >= ticket.work and admits(ticket):
                # Where the model preempts, it gives the share itself to whatever it has been sent.
                if not self.capacity.preempts:
                    starved = ticket, level, urgent_rows
                elif level.rows_in_flight < self.capacity.limit_rows:
                    return ticket
        if not (chosen := starved or first):
            return None
        ticket, level, urgent_rows = chosen
        rows = urgent_rows if self.capacity.preempts else self.rows_in_flight
        fits = (
            rows + ticket.rows <= self.capacity.limit_rows
            and level.rows_in_flight + ticket.rows <= level.forecast.limit_rows
        )
        return ticket if (not rows or (fits and self._leaves_time(ticket))) and admits(ticket) else None

    def _leaves_time(self, ticket: QueuedRequest) -> bool:
        """Rows are not time: a window of long bulk requests could outlast an urgent one's whole target."""
        if self.capacity.streams or ticket.urgent_target_s == math.inf:
            return True
        allowed_s = _BULK_SHARE_OF_TARGET * ticket.urgent_target_s
        # On a model that is too slow even for one, holding back would help nobody.
        return (
            self._batch_forecast.behind_s(ticket, 0) <= allowed_s or self._batch_forecast.floor_s > allowed_s
        )
