"""A model's queue on the event loop: a request waits here for its turn, and is then placed on a replica.

Requests leave once the loop has read all that has arrived, so that they can be merged. On an idle gateway
that is microseconds later, and the busier the gateway is, the more go together.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from typing import cast

from control_plane.gateway.errors import DeadlinePassed, QueueFull, RequestError, Shed
from control_plane.gateway.models.placement import PendingRequest, Placement
from control_plane.gateway.upstreams.replica import Replica
from control_plane.gateway.upstreams.upstream import ModelInfo
from control_plane.machine import runnable_s
from control_plane.scheduling.admission.merging import open_batch_rows
from control_plane.scheduling.admission.queue import AdmissionQueue
from control_plane.scheduling.admission.request import QueuedRequest, Refusal, Stage

_MAX_RETRY_AFTER_S = 60
_STALL_S = 0.5
# While urgent work has the device, or other gateways the limit, this is how often the queue looks again.
_YIELD_S = 0.01
# A call costs what several requests do, and gRPC hands requests over one at a time. So a gateway that is
# close to its own limit leaves this long between calls that can be merged, which saves more than it costs.
_CALL_SPACING_S, _BUSY_SHARE, _BUSY_WINDOW_S = 0.004, 0.6, 0.1


class ModelQueue:
    def __init__(self, info: ModelInfo, admission: AdmissionQueue, placement: Placement) -> None:
        self.admission, self.placement = admission, placement
        placement.waiter = self
        self.replicas = 0  # that serve its pool
        self._model, self._traits = info.name, _traits_of(info)
        self._loop = asyncio.get_running_loop()
        self._is_due = False
        self._offers: list[Callable[[], None]] = []
        self._spacing: asyncio.TimerHandle | None = None
        self._sent_at, self._is_busy, self._busy_window = 0.0, False, (time.monotonic(), runnable_s())
        self._yielding: asyncio.TimerHandle | None = None
        # Since the last dispatch, each with how long it may wait.
        self._newcomers: list[tuple[PendingRequest, float | None]] = []
        self._waker = _Waker(self, info.batch_rows) if info.may_stall else None

    def suits(self, info: ModelInfo) -> bool:
        return _traits_of(info) == self._traits

    def offer(self, request: PendingRequest, timeout_s: float | None = None) -> None:
        """Queues the request, or raises. Once it is queued, `leave` must follow."""
        refusal = self.admission.offer(request)
        if refusal and self._newcomers:
            # Those that came with it may not have to wait at all.
            self.dispatch()
            refusal = self.admission.offer(request)
        if refusal:
            raise self._refusal(request, refusal)
        self._newcomers.append((request, timeout_s))
        if not self._is_due:
            self.dispatch_soon()

    def before_dispatch(self, offer: Callable[[], None]) -> None:
        """Has `offer` called at the last moment, so that it can offer all that have come by then."""
        self._offers.append(offer)
        if self._is_due or self._spacing:
            return
        if (wait_s := self._next_call_in_s(time.monotonic())) > 0:
            self._spacing = self._loop.call_later(wait_s, self.dispatch)
        else:
            self.dispatch_soon()

    def rooms(self, now: float, merge_rows: Callable[[ModelInfo], int]) -> list[int]:
        """For each replica that could take a call at once, the most rows that it may have."""
        rooms = []
        for replica in () if self.admission.queued else self.placement.candidates(now):
            info, calls = replica.models[self._model], replica.loads[self._model].calls
            open_rows = open_batch_rows(calls.values(), info.batch_rows) if info.batches else 0
            batch_room = info.batch_rows - open_rows % info.batch_rows
            rooms.append(min(self.placement.free_rows(replica, now), merge_rows(info), batch_room))
        return [rows for rows in rooms if rows > 0]

    def send_now(self, request: PendingRequest, pinned: str) -> None:
        self.admission.send(request, time.monotonic())
        self.placement.place(request, pinned=pinned)
        request.send([request])

    def answered(self, request: PendingRequest, *, is_first_token: bool) -> None:
        now = time.monotonic()
        if is_first_token:
            self.admission.first_output(request, now)
        self.placement.heard(request, now, is_first_token=is_first_token)

    def leave(self, request: PendingRequest, *, succeeded: bool) -> None:
        now = time.monotonic()
        if request.timer:
            request.timer.cancel()
        if self._waker and request.stage is Stage.IN_FLIGHT:
            self._waker.answered(request, now)
        self.placement.release(request, now, succeeded=succeeded)
        self.admission.end(request, now, succeeded)
        if not self._is_due and self.admission.queued:
            self.dispatch_soon()

    def dispatch_soon(self) -> None:
        self._is_due = True
        self._loop.call_soon(self.dispatch)

    def dispatch(self) -> None:
        if self._spacing:
            self._spacing.cancel()
        self._is_due, self._spacing = True, None
        while self._offers:
            self._offers.pop(0)()
        self._is_due, now = False, time.monotonic()
        if leaving := self._release(now):
            self._sent_at = now
            leaving[0].send(leaving)
        newcomers, self._newcomers = self._newcomers, []
        for request, timeout_s in newcomers:
            if request.stage is Stage.QUEUED:
                self._limit_wait(request, timeout_s or math.inf, now)
        if self._waker:
            self._waker.watch()

    def _next_call_in_s(self, now: float) -> float:
        since, cpu_before_s = self._busy_window
        if now - since > _BUSY_WINDOW_S:
            self._busy_window = now, (cpu_s := runnable_s())
            self._is_busy = cpu_s - cpu_before_s > _BUSY_SHARE * (now - since)
        return (
            self._sent_at + _CALL_SPACING_S - now if self._is_busy and self.admission.rows_in_flight else 0.0
        )

    def _release(self, now: float) -> list[PendingRequest]:
        placement, leaving = self.placement, list[PendingRequest]()
        candidates = placement.candidates(now)
        willing: list[Replica] = []

        def admits(request: QueuedRequest) -> bool:
            nonlocal willing
            if self._waker and self._waker.holds_back(request, is_first=not leaving):
                return False
            willing = [replica for replica in candidates if placement.admits(replica, request, now)]
            # With no replica at all it must go on, to be told so.
            if willing or not candidates:
                return True
            self._yielding = self._yielding or self._loop.call_later(_YIELD_S, self._look_again)
            return False

        for released in self.admission.release(now, admits):
            leaving.append(request := cast("PendingRequest", released))
            if request.timer:
                request.timer.cancel()
            if not willing:
                placement.place(request)
                continue
            placement.place_on(willing, request, now)
            # One where the model has hung is tried with one request only.
            if request.replica and request.replica.hung:
                candidates = placement.candidates(now)
        return leaving

    def _look_again(self) -> None:
        self._yielding = None
        self.dispatch()

    def _limit_wait(self, request: PendingRequest, timeout_s: float, now: float) -> None:
        lost_in_s = self.admission.send_by(request) - now
        if (wait_s := min(lost_in_s, timeout_s)) < math.inf:
            request.timer = self._loop.call_later(wait_s, self._give_up, request, timeout_s < lost_in_s)

    def _give_up(self, request: PendingRequest, has_timed_out: bool) -> None:
        self.admission.end(request, time.monotonic())
        request.end(
            DeadlinePassed(f"Request timeout expired in the queue of '{self._model}'")
            if has_timed_out
            else self._refusal(request, Refusal.WOULD_MISS)
        )

    def _refusal(self, request: QueuedRequest, refusal: Refusal) -> RequestError:
        wait_s = min(self.admission.wait_s(request), _MAX_RETRY_AFTER_S)
        if refusal is Refusal.QUEUE_FULL:
            return QueueFull(f"'{self._model}' is overloaded: its queue is full", retry_after_s=wait_s)
        return Shed(
            f"'{self._model}' is overloaded: the backlog would make this request miss its target",
            retry_after_s=wait_s,
        )


def _traits_of(info: ModelInfo) -> tuple[bool, ...]:
    return info.may_stall, info.streams, info.generates, info.preempts, bool(info.adjustable)


class _Waker:
    """Triton's batcher, given priority levels or a queue policy, can sleep on queued work until a new
    request wakes it. So the end of a backlog is kept back, and one of it is sent whenever Triton goes quiet.
    """

    def __init__(self, queue: ModelQueue, batch_rows: int) -> None:
        self._queue, self._batch_rows, self._is_waking = queue, batch_rows, False
        self._timer: asyncio.TimerHandle | None = None
        self._latencies_s: deque[float] = deque(maxlen=32)

    def holds_back(self, request: QueuedRequest, *, is_first: bool) -> bool:
        """It can sleep before every batch, and a request that wakes it takes a row of the next."""
        admission = self._queue.admission
        if not admission.rows_in_flight or (self._is_waking and is_first):
            return False
        # At least a row is being computed, and all the others may be waiting.
        waiting_rows = admission.rows_in_flight + request.rows - 1
        return admission.queued - 1 < math.ceil(waiting_rows / max(self._batch_rows - 1, 1))

    def answered(self, request: QueuedRequest, now: float) -> None:
        self._latencies_s.append(now - request.sent_at)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def watch(self) -> None:
        if self._timer is None and self._queue.admission.queued:
            quiet_s = min(2 * min(self._latencies_s, default=_STALL_S), _STALL_S)
            self._timer = asyncio.get_running_loop().call_later(quiet_s, self._wake)

    def _wake(self) -> None:
        self._timer, self._is_waking = None, True
        try:
            self._queue.dispatch()
        finally:
            self._is_waking = False
