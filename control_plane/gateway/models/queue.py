"""A model's queue on the event loop: a request waits here for its turn, and is then placed on a replica."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Collection

from control_plane.gateway.errors import DeadlinePassed, QueueFull, RequestError, Shed
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import SHARED, Replica
from control_plane.gateway.upstreams.upstream import ModelInfo
from control_plane.scheduling.admission.queue import AdmissionQueue
from control_plane.scheduling.admission.request import QueuedRequest, Refusal, Stage
from control_plane.scheduling.admission.routing import choose_replica

_MAX_RETRY_AFTER_S = 60
_STALL_S = 0.5
# While another model has the device, this is how often the queue looks again.
_YIELD_S = 0.01


class Placement:
    """Chooses the replica of replica request that leaves the queue, and keeps count of its load."""

    def __init__(self, fleet: Fleet, info: ModelInfo, pool: int) -> None:
        self.shares_device = True
        self._fleet, self._info, self._pool = fleet, info, pool
        self._model = info.name
        self._placed: dict[QueuedRequest, Replica] = {}
        self._on_device: set[QueuedRequest] = set()

    def replica_of(self, request: QueuedRequest) -> Replica | None:
        return self._placed.get(request)

    def admits(self, request: QueuedRequest) -> bool:
        now = time.monotonic()
        replicas = self._candidates(now)
        # With no replica at all it must go on, to be told so.
        return not replicas or any(self._device_admits(replica, request, now) for replica in replicas)

    def has_other(self, tried: Collection[Replica]) -> bool:
        return bool(self._candidates(time.monotonic(), tried))

    def place(
        self, request: QueuedRequest, tried: Collection[Replica] = (), pinned: Replica | None = None
    ) -> None:
        now, model = time.monotonic(), self._model
        self.release(request, succeeded=False)
        if pinned and pinned in self._fleet.replicas:
            replicas = [] if pinned.is_frozen else [pinned]
        else:
            replicas = self._candidates(now, tried) or self._last_resorts()
        if len(replicas) > 1:
            replicas = [
                replica for replica in replicas if self._device_admits(replica, request, now)
            ] or replicas
        if not replicas:
            return
        index = choose_replica(
            [replica.loads[model] for replica in replicas], request, now, generates=self._info.generates
        )
        self._placed[request] = replica = replicas[index]
        request.sent_at = now
        replica.loads[model].add(request, now)
        if self.shares_device:
            self._on_device.add(request)
            replica.device.sent(model, request, now)

    def heard(self, request: QueuedRequest, now: float, *, is_first_token: bool = False) -> None:
        replica = self._placed[request]
        replica.loads[self._model].answered(request, now)
        if is_first_token and request in self._on_device:
            replica.device.first_output(self._model, request)
        if replica.hung.pop(self._model, None):
            self._fleet.changed()

    def release(self, request: QueuedRequest, *, succeeded: bool) -> None:
        if replica := self._placed.pop(request, None):
            replica.loads[self._model].remove(request)
            if request in self._on_device:
                self._on_device.remove(request)
                replica.device.ended(self._model, request, time.monotonic(), succeeded=succeeded)

    def _candidates(self, now: float, tried: Collection[Replica] = ()) -> list[Replica]:
        able = [
            replica
            for replica in self._fleet.replicas
            if replica.takes(self._model, now) and replica not in tried
        ]
        own = [replica for replica in able if replica.pool == self._pool]
        return own or [replica for replica in able if replica.pool == SHARED]

    def _last_resorts(self) -> list[Replica]:
        """One that was ejected may be back before its next probe."""
        return [
            replica
            for replica in self._fleet.replicas
            if replica.pool in (self._pool, SHARED) and self._model in replica.loads and not replica.is_frozen
        ]

    def _device_admits(self, replica: Replica, request: QueuedRequest, now: float) -> bool:
        # An adjustable model is told to rest instead, which frees the device at once.
        if not self.shares_device or self._info.adjustable:
            return True
        stream_rows = replica.loads[self._model].limit_rows if self._info.streams else 0
        return replica.device.admits(self._model, request, now, stream_rows)


class ModelQueue:
    def __init__(self, info: ModelInfo, admission: AdmissionQueue, placement: Placement) -> None:
        self.admission, self.placement = admission, placement
        self.replicas = 0  # that serve its pool
        self._model, self._traits = info.name, _traits_of(info)
        self._yielding: asyncio.TimerHandle | None = None
        self._turns: dict[QueuedRequest, asyncio.Future[None]] = {}
        self._waker = _Waker(self) if info.may_stall else None

    def suits(self, info: ModelInfo) -> bool:
        return _traits_of(info) == self._traits

    def offer(self, request: QueuedRequest) -> None:
        """Queues the request or refuses it. Whatever happens next, call `leave`."""
        if refusal := self.admission.offer(request):
            raise self._refusal(request, refusal)

    async def wait(self, request: QueuedRequest, timeout_s: float | None) -> None:
        self.dispatch()
        if request.stage is Stage.IN_FLIGHT:
            return
        loop = asyncio.get_running_loop()
        turn = self._turns[request] = loop.create_future()
        lost_in_s = self.admission.send_by(request) - time.monotonic()
        timer = loop.call_later(lost_in_s, self._give_up, request) if lost_in_s < math.inf else None
        try:
            async with asyncio.timeout(timeout_s):
                await turn
        except TimeoutError:
            raise DeadlinePassed(f"Request timeout expired in the queue of '{self._model}'") from None
        finally:
            del self._turns[request]
            if timer:
                timer.cancel()

    def send_now(self, request: QueuedRequest, pinned: Replica | None) -> None:
        self.admission.send(request, time.monotonic())
        self.placement.place(request, pinned=pinned)

    def answered(self, request: QueuedRequest, *, is_first_token: bool) -> None:
        now = time.monotonic()
        if is_first_token:
            self.admission.first_output(request, now)
        self.placement.heard(request, now, is_first_token=is_first_token)

    def leave(self, request: QueuedRequest, succeeded: bool) -> None:
        now = time.monotonic()
        if self._waker and request.stage is Stage.IN_FLIGHT:
            self._waker.answered(request, now)
        self.placement.release(request, succeeded=succeeded)
        self.admission.end(request, now, succeeded)
        self.dispatch()

    def dispatch(self, *, all_of_them: bool = False) -> None:
        keep = int(bool(self._waker and self.admission.rows_in_flight) and not all_of_them)
        for request in self.admission.release(time.monotonic(), keep, self._admits):
            self.placement.place(request)
            if (turn := self._turns.get(request)) and not turn.done():
                turn.set_result(None)
        if self._waker:
            self._waker.watch()

    def _admits(self, request: QueuedRequest) -> bool:
        if self.placement.admits(request):
            return True
        self._yielding = self._yielding or asyncio.get_running_loop().call_later(_YIELD_S, self._look_again)
        return False

    def _look_again(self) -> None:
        self._yielding = None
        self.dispatch()

    def _give_up(self, request: QueuedRequest) -> None:
        turn = self._turns[request]
        if request.stage is Stage.QUEUED and not turn.done():
            self.admission.end(request, time.monotonic())
            turn.set_exception(self._refusal(request, Refusal.WOULD_MISS))

    def _refusal(self, request: QueuedRequest, refusal: Refusal) -> RequestError:
        wait_s = min(self.admission.wait_s(request), _MAX_RETRY_AFTER_S)
        if refusal is Refusal.QUEUE_FULL:
            return QueueFull(f"'{self._model}' is overloaded: its queue is full", retry_after_s=wait_s)
        return Shed(
            f"'{self._model}' is overloaded: the backlog would make this request miss its target",
            retry_after_s=wait_s,
        )


def _traits_of(info: ModelInfo) -> tuple[bool, ...]:
    return info.may_stall, info.streams, info.generates, bool(info.adjustable)


class _Waker:
    """Triton's batcher, given priority levels or a queue policy, can sleep on queued work until a new
    request wakes it. So the last request of a backlog is kept back, and sent when Triton goes quiet."""

    def __init__(self, queue: ModelQueue) -> None:
        self._queue = queue
        self._timer: asyncio.TimerHandle | None = None
        self._latencies_s: deque[float] = deque(maxlen=32)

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
        self._timer = None
        self._queue.dispatch(all_of_them=True)
