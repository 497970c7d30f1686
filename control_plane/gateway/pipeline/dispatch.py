"""Puts a request's sub-requests in a model's queue, and says when all are answered.

From here to the upstream it runs on callbacks, since a task for each request would add half to its cost.
"""

import asyncio
import contextlib
from collections.abc import Callable

from control_plane.gateway.auth import Caller
from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.sequences import SequenceState
from control_plane.gateway.pipeline.calls import Part
from control_plane.gateway.pipeline.queueing import QUEUED_OVERHEAD_BYTES, Queueing
from control_plane.gateway.requests.execution import Execution
from control_plane.gateway.requests.request import InferenceRequest
from control_plane.gateway.upstreams.upstream import Metadata

OnEnd = Callable[[RequestError | None], None]


def dispatch(
    queueing: Queueing,
    execution: Execution,
    caller: Caller,
    model: Model,
    request: InferenceRequest,
    trace: Metadata,
    on_end: OnEnd,
    sequence: SequenceState | None = None,
) -> Callable[[], None]:
    """Returns what cancels it. Otherwise `on_end` is called once, perhaps before this returns."""
    subs = request.sub_requests
    if len(subs) == 1:
        queueing.add(part := Part(subs[0], 0, caller, execution, trace, on_end), model, sequence)
        return part.cancel
    whole = _Whole(len(subs), on_end)
    whole.parts = [Part(sub, index, caller, execution, trace, whole.ended) for index, sub in enumerate(subs)]
    for part in whole.parts:
        if part.on_end:
            queueing.add(part, model, sequence)
    return whole.cancel


async def run_to_end(
    queueing: Queueing,
    execution: Execution,
    caller: Caller,
    model: Model,
    request: InferenceRequest,
    trace: Metadata,
) -> None:
    """For what needs a task anyway: a chain of fallbacks, or a sequence's step."""
    if request.too_long:
        raise request.too_long
    sub = request.sub_requests[0]
    in_order = sub.sequence and model.sequences.turn(
        sub.sequence, caller.tenant.name, sub.size_bytes + QUEUED_OVERHEAD_BYTES, model.info.sequence_idle_s
    )
    async with in_order or contextlib.nullcontext() as sequence:
        ended: asyncio.Future[RequestError | None] = asyncio.get_running_loop().create_future()

        def on_end(error: RequestError | None) -> None:
            if not ended.done():
                ended.set_result(error)

        cancel = dispatch(queueing, execution, caller, model, request, trace, on_end, sequence)
        try:
            if error := await ended:
                raise error
        finally:
            cancel()


class _Whole:
    """The first part to fail ends the others, and its error is the whole's."""

    def __init__(self, count: int, on_end: OnEnd) -> None:
        self.parts: list[Part] = []
        self._unanswered, self._on_end = count, on_end

    def cancel(self) -> None:
        for part in self.parts:
            part.cancel()

    def ended(self, error: RequestError | None) -> None:
        self._unanswered -= 1
        if error:
            self.cancel()
        if error or not self._unanswered:
            self._on_end(error)
