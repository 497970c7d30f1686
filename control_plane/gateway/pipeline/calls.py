"""Sends the requests that have left a queue to their replicas, merged where they can be."""

import asyncio
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Self

from control_plane.gateway.errors import (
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
from control_plane.gateway.requests.merging import joined, split
from control_plane.gateway.requests.request import ResponseChunk, SubRequest
from control_plane.gateway.upstreams.replica import Replica
from control_plane.gateway.upstreams.upstream import Call, Metadata
from control_plane.model_contract.hints import SchedulingHints
from control_plane.scheduling.admission.merging import cut_into_calls, open_batch_rows
from control_plane.scheduling.steps.timer import urgency_of

MAX_RETRIES = 2
# Joining more would hold up the event loop, and save next to nothing.
_MAX_MERGED_BYTES = 8_000_000
_NO_HINTS = SchedulingHints()
_log = logging.getLogger(__name__)


class Outgoing(PendingRequest):
    """A sub-request, from when it is queued until it is answered."""

    sub: SubRequest
    index: int
    execution: Execution
    model: Model
    terms: ClassTerms
    queue: ModelQueue
    trace: Metadata
    sequence: SequenceState | None
    # None once nobody wants its answer.
    on_end: Callable[[RequestError | None], None] | None
    call: "_UpstreamCall | None" = None
    tried: tuple[Replica, ...] = ()
    has_answered = False

    def send(self, requests: Sequence[Self]) -> None:
        groups: dict[Hashable, list[Outgoing]] = {}
        for request in requests:
            key = request.sub.merge_key
            if key is None or len(requests) == 1:
                _UpstreamCall([request])
            else:
                groups.setdefault((request.replica, key), []).append(request)
        for group in groups.values():
            _send_merged(group)

    def end(self, error: RequestError | None) -> None:
        on_end, self.on_end, self.call = self.on_end, None, None
        self.queue.leave(self, succeeded=error is None)
        if on_end:
            on_end(error)

    def cancel(self) -> None:
        if self.on_end:
            self.on_end = None
            if self.call:
                self.call.abandon()
            else:
                self.queue.leave(self, succeeded=False)

    def receive(self, chunk: ResponseChunk) -> None:
        if self.on_end:
            self.queue.answered(self, is_first_token=self.streams and not self.has_answered)
            self.has_answered = True
            self.produced_tokens += chunk.tokens
            self.execution.publish(self.index, chunk)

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
        placement = self.queue.placement
        retries, self.tried = placement.fleet.retries, (*self.tried, replica)
        if not self.on_end or self.has_answered or self.sub.sequence or retries.is_spent:
            return False
        if len(self.tried) > MAX_RETRIES or not placement.has_other(self.tried):
            return False
        retries.spend()
        replica.moved_off[self.model.info.name] += 1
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
        max_rows = min(model.merge_rows(info), _MAX_MERGED_BYTES // row_bytes)
        calls = replica.loads[info.name].calls.values() if info.batches else ()
        open_rows = open_batch_rows(calls, info.batch_rows)
        cuts = cut_into_calls([request.rows for request in group], open_rows, info.batch_rows, max_rows)
    for cut in cuts:
        _UpstreamCall(group[cut])


class _UpstreamCall:
    """It goes on while any of its requests is wanted, and until then all their rows count as in flight."""

    def __init__(self, requests: list[Outgoing]) -> None:
        first = requests[0]
        self._requests, self._wanted = requests, len(requests)
        self._model, self._queue, self._replica = first.model, first.queue, first.replica
        name, rows = self._replica.name if self._replica else "", 0
        for request in requests:
            request.call, execution = self, request.execution
            execution.sent_at = execution.sent_at or request.sent_at
            execution.replica, execution.merged_requests = name, len(requests)
            rows += request.rows
        if first.sequence:
            first.sequence.replica = name
        self._open_calls = self._replica.loads[self._model.info.name].calls if self._replica else {}
        self._open_calls[self] = rows
        self._queue.placement.fleet.retries.earn(0 if first.tried else len(requests))
        self._task = asyncio.get_running_loop().create_task(self._run())

    def abandon(self) -> None:
        self._wanted -= 1
        if not self._wanted:
            # A task that is cancelled before its first step runs none of its own clean-up.
            self._task.cancel()
            self._close(Cancelled("the request was cancelled"))

    async def _run(self) -> None:
        try:
            if not self._replica:
                name = self._model.info.name
                raise Unavailable(f"no replica that this request may use serves '{name}'", retry_after_s=1)
            await self._answer(self._replica, self._requests)
            self._close(None)
        except Exception as error:
            self._close(as_request_error(error))

    def _close(self, error: RequestError | None) -> None:
        self._open_calls.pop(self, None)
        requests, self._requests = self._requests, []
        if error:
            self._end(requests, error)

    def _end(self, requests: Sequence[Outgoing], error: RequestError | None) -> None:
        for request in requests:
            if request.call is self:
                self._wanted -= request.on_end is not None
                request.end(error)

    async def _answer(self, replica: Replica, requests: list[Outgoing]) -> None:
        try:
            if len(requests) > 1 and self._model.merges:
                if await self._answer_merged(replica, requests):
                    return
            elif len(requests) == 1:
                (lone,) = requests
                metadata = lone.trace + lone.terms.metadata
                await replica.upstream.infer(
                    Call(self._model.info, lone.sub, lone.hints(), metadata, lone.receive, bool(lone.tried))
                )
                self._end(requests, None)
                return
        except RequestError as error:
            # Any of them may be the cause of these. The other errors are the replica's.
            if len(requests) == 1 or not (isinstance(error, Invalid | TooLarge) or type(error) is Failed):
                self._fail(replica, requests, error)
                return
        # One half after the other, or Triton would put them in one batch again. A tenant's stay together.
        requests = sorted(requests, key=lambda request: request.tenant)
        for half in (requests[: len(requests) // 2], requests[len(requests) // 2 :]):
            self._end([request for request in half if not request.on_end], Cancelled("it was cancelled"))
            if wanted := [request for request in half if request.call is self]:
                await self._answer(replica, wanted)

    async def _answer_merged(self, replica: Replica, requests: list[Outgoing]) -> bool:
        """False if the answer cannot be split."""
        first, info = requests[0], self._model.info
        rows = [request.rows for request in requests]
        tensors = joined([request.sub.tensors for request in requests if request.sub.tensors], sum(rows))
        answers: list[ResponseChunk] = []
        merged, is_retry = SubRequest(tensors, None, sum(rows), 0), bool(first.tried)
        # It belongs to no one caller's trace, and goes in the class of its first request, the most urgent.
        await replica.upstream.infer(
            Call(info, merged, first.hints(), first.terms.metadata, answers.append, is_retry)
        )
        if not (chunks := split(answers[0], rows)):
            if self._model.merges:
                _log.warning("%s: its answers lack a row for each row sent, so it is not merged", info.name)
                self._model.stop_merging()
            return False
        for request, chunk in zip(requests, chunks, strict=True):
            request.receive(chunk)
        self._end(requests, None)
        return True

    def _fail(self, replica: Replica, requests: list[Outgoing], error: RequestError) -> None:
        if isinstance(error, ModelDied):
            # It fails at once, so it would seem the least loaded, and draw every request.
            self._queue.placement.fleet.leave_out(replica, self._model.info.name, "has died")
        elif isinstance(error, Unavailable):
            replica.suspected.set()
        may_move = isinstance(error, Unavailable | NotFound | QueueFull)
        if moved := [one for one in requests if may_move and one.call is self and one.move(replica)]:
            self._wanted -= len(moved)
            moved[0].send(moved)
        self._end(requests, error)
