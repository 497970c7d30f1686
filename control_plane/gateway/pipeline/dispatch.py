"""Puts a request's sub-requests in a model's queue, and says when all are answered.

From here to the upstream it runs on callbacks, since a task for each request would add half to its cost.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable

from control_plane.gateway.auth import Caller
from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.sequences import SequenceState
from control_plane.gateway.pipeline.calls import Outgoing
from control_plane.gateway.requests.execution import Execution
from control_plane.gateway.requests.request import InferenceRequest
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.upstream import Metadata

# Every queued request costs this much beyond its own bytes.
_QUEUED_OVERHEAD_BYTES = 1000


class Dispatch:
    """The first sub-request to fail ends the others, and its error is the whole's."""

    __slots__ = ("_caller", "_execution", "_fleet", "_model", "_on_end", "_outgoing", "_trace", "_unanswered")

    def __init__(
        self, fleet: Fleet, execution: Execution, caller: Caller, model: Model, trace: Metadata
    ) -> None:
        self._fleet, self._execution, self._caller, self._model = fleet, execution, caller, model
        self._trace = trace
        self._outgoing: list[Outgoing] = []

    def start(
        self,
        request: InferenceRequest,
        on_end: Callable[[RequestError | None], None],
        sequence: SequenceState | None = None,
    ) -> None:
        """Unless it is cancelled first, `on_end` is called once, perhaps before this returns."""
        caller, model, fleet = self._caller, self._model, self._fleet
        tenant, sla, arrived_at = caller.tenant, caller.sla, caller.arrived_at
        self._on_end, self._unanswered = on_end, len(request.sub_requests)
        terms, pools = model.terms(sla), fleet.pools_for(tenant.name, sla.name)
        model.class_seen_at[sla.name] = arrived_at
        urgent_target_s = model.urgent_target_s(terms, arrived_at) if terms.more_urgent else math.inf
        try:
            for index, sub in enumerate(request.sub_requests):
                if sub.too_long:
                    raise sub.too_long
                size_bytes = sub.size_bytes + _QUEUED_OVERHEAD_BYTES
                out = Outgoing(
                    tenant.name,
                    tenant.weight,
                    sla.priority,
                    arrived_at,
                    sub.prompt_tokens,
                    sub.output_tokens,
                    sub.rows,
                    size_bytes,
                    sub.streams,
                    urgent_target_s,
                )
                out.sub, out.index, out.execution, out.model = sub, index, self._execution, model
                out.terms, out.trace, out.sequence, out.on_end = terms, self._trace, sequence, self._ended
                if sub.generation and len(fleet.replicas) > 1:
                    out.prefix_keys = sub.generation.prefix_keys(tenant.name)
                # A sequence under way holds a place in Triton, so it is not refused or kept behind new ones.
                continues = sub.sequence is not None and not sub.sequence.starts
                if terms.allowed_misses is not None and not continues:
                    out.tpot_target_s = terms.tpot_s
                    # The first speaks for all: the others must not be refused for waiting behind it.
                    if index == 0:
                        out.first_output_target_s = terms.first_output_s
                out.queue = model.queue_for(pools, out)
                out.queue.offer(out, model.info.timeout_s(sub.tensors))
                self._outgoing.append(out)
                if continues:
                    out.queue.send_now(out, sequence.replica if sequence else "")
        except RequestError as error:
            self._ended(error.with_traceback(None))

    async def run(self, request: InferenceRequest) -> None:
        """As `start`, for what needs a task anyway: a chain of fallbacks, or a sequence's step."""
        sub, model = request.sub_requests[0], self._model
        size_bytes = sub.size_bytes + _QUEUED_OVERHEAD_BYTES
        in_order = sub.sequence and model.sequences.turn(
            sub.sequence, self._caller.tenant.name, size_bytes, model.info.sequence_idle_s
        )
        async with in_order or contextlib.nullcontext() as sequence:
            ended: asyncio.Future[RequestError | None] = asyncio.get_running_loop().create_future()
            try:
                self.start(request, lambda error: None if ended.done() else ended.set_result(error), sequence)
                if error := await ended:
                    raise error
            finally:
                self.cancel()

    def cancel(self) -> None:
        outgoing, self._outgoing = self._outgoing, []
        for out in outgoing:
            out.cancel()

    def _ended(self, error: RequestError | None) -> None:
        self._unanswered -= 1
        if error:
            self.cancel()
        if error or not self._unanswered:
            self._on_end(error)
