"""Runs a model's gate on the event loop: a request waits here for its turn."""

import asyncio
import math
import time
from collections import deque

from control_plane.gateway.errors import DeadlinePassed, QueueFull, RequestError, Shed
from control_plane.gateway.models.placement import Placement
from control_plane.gateway.upstreams.model_info import ModelInfo
from control_plane.scheduling.admission.queue import AdmissionQueue
from control_plane.scheduling.admission.request import QueuedRequest, Refusal, Stage

_MAX_RETRY_AFTER_S = 60
_STALL_S = 0.5
# While another model has the device, this is how often the queue looks again.
_YIELD_S = 0.01


class ModelQueue:
    def __init__(self, info: ModelInfo, gate: AdmissionQueue, placement: Placement) -> None:
        self.gate, self.placement = gate, placement
        self.replicas = 0  # that serve its pool
        self._model, self._kind = info.name, _kind_of(info)
        self._yielding: asyncio.TimerHandle | None = None
        self._turns: dict[QueuedRequest, asyncio.Future[None]] = {}
        self._waker = _Waker(self) if info.may_stall else None

    def suits(self, info: ModelInfo) -> bool:
        return _kind_of(info) == self._kind

    def offer(self, ticket: QueuedRequest) -> None:
        """Queues the ticket or refuses it. Whatever happens next, call `leave`."""
        if refusal := self.gate.offer(ticket):
            raise self._refusal(ticket, refusal)

    async def wait(self, ticket: QueuedRequest, timeout_s: float | None) -> None:
        self.dispatch()
        if ticket.stage is Stage.IN_FLIGHT:
            return
        loop = asyncio.get_running_loop()
        turn = self._turns[ticket] = loop.create_future()
        lost_in_s = self.gate.send_by(ticket) - time.monotonic()
        timer = loop.call_later(lost_in_s, self._give_up, ticket) if lost_in_s < math.inf else None
        try:
            async with asyncio.timeout(timeout_s):
                await turn
        except TimeoutError:
            raise DeadlinePassed(f"Request timeout expired in the queue of '{self._model}'") from None
        finally:
            del self._turns[ticket]
            if timer:
                timer.cancel()

    def leave(self, ticket: QueuedRequest, succeeded: bool) -> None:
        now = time.monotonic()
        if self._waker and ticket.stage is Stage.IN_FLIGHT:
            self._waker.answered(ticket, now)
        self.placement.release(ticket, succeeded=succeeded)
        self.gate.end(ticket, now, succeeded)
        self.dispatch()

    def dispatch(self, *, all_of_them: bool = False) -> None:
        keep = int(bool(self._waker and self.gate.rows_in_flight) and not all_of_them)
        for ticket in self.gate.release(time.monotonic(), keep, self._admits):
            self.placement.place(ticket)
            if (turn := self._turns.get(ticket)) and not turn.done():
                turn.set_result(None)
        if self._waker:
            self._waker.watch()

    def _admits(self, ticket: QueuedRequest) -> bool:
        if self.placement.admits(ticket):
            return True
        self._yielding = self._yielding or asyncio.get_running_loop().call_later(_YIELD_S, self._look_again)
        return False

    def _look_again(self) -> None:
        self._yielding = None
        self.dispatch()

    def _give_up(self, ticket: QueuedRequest) -> None:
        turn = self._turns[ticket]
        if ticket.stage is Stage.QUEUED and not turn.done():
            self.gate.end(ticket, time.monotonic())
            turn.set_exception(self._refusal(ticket, Refusal.WOULD_MISS))

    def _refusal(self, ticket: QueuedRequest, refusal: Refusal) -> RequestError:
        wait_s = min(self.gate.wait_s(ticket), _MAX_RETRY_AFTER_S)
        if refusal is Refusal.QUEUE_FULL:
            return QueueFull(f"'{self._model}' is overloaded: its queue is full", retry_after_s=wait_s)
        return Shed(
            f"'{self._model}' is overloaded: the backlog would make this request miss its target",
            retry_after_s=wait_s,
        )


def _kind_of(info: ModelInfo) -> tuple[bool, ...]:
    return info.may_stall, info.decoupled, info.is_llm, info.is_own_decoder


class _Waker:
    """Triton's batcher, given priority levels or a queue policy, can sleep on queued work until a new
    request wakes it. So the last request of a backlog is kept back, and sent when Triton goes quiet."""

    def __init__(self, turnstile: ModelQueue) -> None:
        self._turnstile = turnstile
        self._timer: asyncio.TimerHandle | None = None
        self._latencies_s: deque[float] = deque(maxlen=32)

    def answered(self, ticket: QueuedRequest, now: float) -> None:
        self._latencies_s.append(now - ticket.sent_at)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def watch(self) -> None:
        if self._timer is None and self._turnstile.gate.queued:
            quiet_s = min(2 * min(self._latencies_s, default=_STALL_S), _STALL_S)
            self._timer = asyncio.get_running_loop().call_later(quiet_s, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self._turnstile.dispatch(all_of_them=True)
