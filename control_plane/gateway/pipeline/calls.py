"""Sends the requests that have left a queue to their replicas, merged where they can be."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Self

from control_plane.gateway.auth import Caller
from control_plane.gateway.errors import (
    Abandoned,
    Cancelled,
    Failed,
    Invalid,
    ModelDied,
    NotFound,
    QueueFull,
    RequestError,
    TooLarge,
    Unavailable,
    as_request_error,
)
from control_plane.gateway.models.model import ClassTerms, Model
from control_plane.gateway.models.placement import PendingRequest
from control_plane.gateway.models.queue import ModelQueue
from control_plane.gateway.models.sequences import SequenceState
from control_plane.gateway.requests.execution import Execution
from control_plane.gateway.requests.merging import MAX_MERGED_BYTES, joined, split
from control_plane.gateway.requests.request import ResponseChunk, SubRequest
from control_plane.gateway.telemetry.stalls import Stalls
from control_plane.gateway.upstreams.replica import Replica
from control_plane.gateway.upstreams.upstream import Call, Metadata
from control_plane.model_contract.hints import SchedulingHints
from control_plane.scheduling.admission.merging import cut_into_calls, open_batch_rows
from control_plane.scheduling.steps.timer import urgency_of

MAX_RETRIES = 2
# A call that ends so has had nothing from the model, whose silence therefore goes on.
_UNANSWERED = (Cancelled, Abandoned, ModelDied)
_NO_HINTS = SchedulingHints()
_log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Part:
    """A sub-request, and who waits for its answer."""

    sub: SubRequest
    index: int
    caller: Caller
    execution: Execution
    trace: Metadata
    # None once it has ended, or nobody wants its answer.
    on_end: Callable[[RequestError | None], None] | None
    outgoing: "Outgoing | None" = None

    def end(self, error: RequestError | None) -> None:
        if on_end := self.on_end:
            self.on_end = None
            on_end(error)

    def cancel(self) -> None:
        if self.on_end:
            self.on_end = None
            if self.outgoing and not self.outgoing.is_wanted:
                self.outgoing.abandon()


class Outgoing(PendingRequest):
    """One place in a queue, and then in flight. It holds one part, or several that were gathered."""

    parts: list[Part]
    merge_key: Hashable | None
    model: Model
    terms: ClassTerms
    queue: ModelQueue
    stalls: Stalls
    sequence: SequenceState | None = None
    call: "_UpstreamCall | None" = None
    tried: tuple[Replica, ...] = ()
    has_answered = False

    @property
    def is_wanted(self) -> bool:
        return any(part.on_end for part in self.parts)

    def send(self, requests: Sequence[Self]) -> None:
        groups: dict[Hashable, list[Outgoing]] = {}
        for request in requests:
            if request.merge_key is None or len(requests) == 1:
                _UpstreamCall([request])
            else:
                groups.setdefault((request.replica, request.merge_key), []).append(request)
        for group in groups.values():
            _send_merged(group)

    def end(self, error: RequestError | None) -> None:
        parts, self.parts, self.call = self.parts, [], None
        self.is_abandoned = isinstance(error, _UNANSWERED)
        self.queue.leave(self, succeeded=error is None)
        for part in parts:
            part.outgoing = None
        for part in parts:
            if part.on_end:
                part.end(error)

    def abandon(self) -> None:
        if self.call:
            self.call.end_if_unwanted()
        else:
            self.end(Cancelled("the request was cancelled"))

    def heard(self, tokens: int = 0) -> None:
        self.queue.answered(self, is_first_token=self.streams and not self.has_answered)
        self.has_answered = True
        self.produced_tokens += tokens

    def hints(self) -> SchedulingHints:
        if not self.model.info.hints:
            return _NO_HINTS
        targets = self.terms.targets
        urgency = urgency_of(
            self.priority, targets.first_output_s, targets.tpot_s, targets.attainment, self.urgent_target_s
        )
        return SchedulingHints(urgency, self.tenant, self.sent_at - self.arrived_at)

    def move(self, replica: Replica) -> bool:
        """Places it on another replica than this one, which has failed it. False if it may not move."""
        placement, info = self.queue.placement, self.model.info
        retries, self.tried = placement.fleet.retries, (*self.tried, replica)
        if not self.is_wanted or (self.has_answered and info.streams) or self.sequence or retries.is_spent:
            return False
        if len(self.tried) > MAX_RETRIES or not placement.has_other(self.tried):
            return False
        retries.spend(len(self.parts))
        replica.moved_off[info.name] += len(self.parts)
        placement.place(self, self.tried)
        return True


def _send_merged(group: list[Outgoing]) -> None:
    model, replica = group[0].model, group[0].replica
    # While a config is on probation, replicas differ in what they take.
    info = replica and replica.models.get(model.info.name)
    if not (replica and info and len(group) > 1):
        cuts = [slice(index, index + 1) for index in range(len(group))]
    else:
        row_bytes = max(request.size_bytes // request.rows for request in group)
        max_rows = min(model.merge_rows(info), MAX_MERGED_BYTES // row_bytes)
        calls = replica.loads[info.name].calls.values() if info.batches else ()
        open_rows = open_batch_rows(calls, info.batch_rows)
        cuts = cut_into_calls([request.rows for request in group], open_rows, info.batch_rows, max_rows)
    for cut in cuts:
        _UpstreamCall(group[cut])


class _UpstreamCall:
    """It goes on while any of its parts is wanted, and until then all their rows count as in flight."""

    def __init__(self, requests: list[Outgoing]) -> None:
        self._requests, self._first = requests, requests[0]
        first = requests[0]
        self._model, self._replica = first.model, first.replica
        name, rows = self._replica.name if self._replica else "", 0
        parts: list[Part] = []
        for request in requests:
            request.call = self
            parts += request.parts
            rows += request.rows
        sent_at, count = first.sent_at, len(parts)
        for part in parts:
            execution = part.execution
            execution.sent_at = execution.sent_at or sent_at
            execution.replica, execution.merged_requests = name, count
        if first.sequence:
            first.sequence.replica = name
        self._open_calls = self._replica.loads[self._model.info.name].calls if self._replica else {}
        self._open_calls[self] = rows
        first.queue.placement.fleet.retries.earn(0 if first.tried else count)
        self._stalled_before_s = first.stalls.total_s(sent_at)
        self._task = asyncio.get_running_loop().create_task(self._run(parts))

    def end_if_unwanted(self) -> None:
        if not any(request.is_wanted for request in self._requests):
            # A task that is cancelled before its first step runs none of its own clean-up.
            self._task.cancel()
            self._close(Cancelled("the request was cancelled"))

    async def _run(self, parts: list[Part]) -> None:
        if not (replica := self._replica):
            problem = f"no replica that this request may use serves '{self._model.info.name}'"
            self._close(Unavailable(problem, retry_after_s=1))
            return
        try:
            self._close(await self._answer(replica, parts))
        except Exception as error:
            self._fail(replica, as_request_error(error))

    def _close(self, error: RequestError | None) -> None:
        self._open_calls.pop(self, None)
        requests, self._requests = self._requests, []
        for request in requests:
            request.end(error)

    async def _answer(self, replica: Replica, parts: list[Part]) -> RequestError | None:
        """Ends each part, and returns any error that one got."""
        had_company = len(self._open_calls) > 1
        if not (error := await self._try(replica, parts)):
            return None
        # Triton batches calls too, and may fail a whole batch. So even a lone part may not be at fault.
        if len(parts) == 1 and not (self._first.merge_key and (had_company or len(self._open_calls) > 1)):
            parts[0].end(error)
            return error
        async with replica.retrying[self._model.info.name]:
            return await self._try_halves(replica, parts)

    async def _try_halves(self, replica: Replica, parts: list[Part]) -> RequestError | None:
        """One after the other, or Triton would put them in one batch again. A tenant's stay together."""
        parts.sort(key=lambda part: part.caller.tenant.name)
        middle, first_error = len(parts) // 2, None
        for half in (parts[:middle], parts[middle:]):
            if (error := await self._try(replica, half)) and len(half) > 1:
                error = await self._try_halves(replica, half)
            elif error:
                half[0].end(error)
            first_error = first_error or error
        return first_error

    async def _try(self, replica: Replica, parts: list[Part]) -> RequestError | None:
        """Answers them all, or returns an error that one of them may have caused. Raises the replica's."""
        parts = [part for part in parts if part.on_end]
        try:
            if len(parts) > 1:
                await self._answer_merged(replica, parts)
            elif parts:
                await self._answer_alone(replica, parts[0])
        except RequestError as error:
            if isinstance(error, Invalid | TooLarge) or type(error) is Failed:
                return error
            raise
        return None

    async def _answer_alone(self, replica: Replica, part: Part) -> None:
        request = part.outgoing
        assert request

        def receive(chunk: ResponseChunk) -> None:
            if part.on_end:
                if not part.execution.answering:
                    part.execution.stalled_s = self._stalled_s()
                request.heard(chunk.tokens)
                part.execution.publish(part.index, chunk)

        metadata = part.trace + request.terms.metadata
        await replica.upstream.infer(
            Call(self._model.info, part.sub, request.hints(), metadata, receive, bool(request.tried))
        )
        part.end(None)

    async def _answer_merged(self, replica: Replica, parts: list[Part]) -> None:
        first, model, info = self._first, self._model, self._model.info
        rows = [part.sub.rows for part in parts]
        if sum(rows) > model.merge_rows(replica.models.get(info.name, info)):
            raise TooLarge("they cannot go together after all")
        tensors = joined([part.sub.tensors for part in parts if part.sub.tensors], sum(rows))
        answers: list[ResponseChunk] = []
        merged, is_retry = SubRequest(tensors, None, sum(rows), 0), bool(first.tried)
        # It belongs to no one caller's trace, and goes in the class of its first request, the most urgent.
        await replica.upstream.infer(
            Call(info, merged, first.hints(), first.terms.metadata, answers.append, is_retry)
        )
        if not (chunks := split(answers[0], rows)):
            if model.merges:
                _log.warning("%s: its answers lack a row for each row sent, so it is not merged", info.name)
                model.stop_merging()
            raise Failed("their answer cannot be split")
        for request in self._requests:
            request.heard()
        stalled_s = self._stalled_s()
        for part, chunk in zip(parts, chunks, strict=True):
            if part.on_end:
                part.execution.stalled_s = stalled_s
                part.execution.publish(part.index, chunk)
                part.end(None)

    def _stalled_s(self) -> float:
        return self._first.stalls.total_s(time.monotonic()) - self._stalled_before_s

    def _fail(self, replica: Replica, error: RequestError) -> None:
        if isinstance(error, ModelDied):
            # It fails at once, so it would seem the least loaded, and draw every request.
            self._first.queue.placement.fleet.leave_out(replica, self._model.info.name, "has died")
        elif isinstance(error, Unavailable):
            replica.suspected.set()
        may_move = isinstance(error, Unavailable | NotFound | QueueFull)
        for request in self._requests:
            request.is_abandoned = isinstance(error, _UNANSWERED)
        if moved := dict.fromkeys(one for one in self._requests if may_move and one.move(replica)):
            self._requests = [request for request in self._requests if request not in moved]
            self._first.send(list(moved))
        self._close(error)
