"""One call to a model. If its replica is lost before the first byte, it moves to another."""

import time
from dataclasses import dataclass

import grpc
from tritonclient.grpc import service_pb2

from control_plane.gateway import tensors
from control_plane.gateway.errors import (
    ModelDied,
    NotFound,
    QueueFull,
    RequestError,
    Unavailable,
    as_request_error,
)
from control_plane.gateway.models.queue import ModelQueue
from control_plane.gateway.requests.execution import Execution
from control_plane.gateway.requests.request import Event, Part
from control_plane.gateway.tensors import InferResponse
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.model_info import ModelInfo
from control_plane.gateway.upstreams.replica import Replica
from control_plane.gateway.upstreams.triton import Metadata
from control_plane.scheduling.admission.request import QueuedRequest

MAX_RETRIES = 2
_FINAL = "triton_final_response"


@dataclass(slots=True)
class Call:
    flight: Execution
    info: ModelInfo
    part: Part
    index: int
    ticket: QueuedRequest
    turnstile: ModelQueue
    _has_answered: bool = False
    _is_complete: bool = False

    async def make(self, fleet: Fleet, request: bytes, metadata: Metadata) -> None:
        placement = self.turnstile.placement
        tried: list[Replica] = []
        fleet.retries.earn()
        while replica := placement.replica_of(self.ticket):
            self.flight.replica = replica.name
            try:
                # Only a first try is given up for its model's silence, in case the request is just slow.
                await self._try(replica, request, metadata, None if tried else self.info.name)
                return
            except (grpc.aio.AioRpcError, RequestError) as failure:
                error = as_request_error(failure)
            if isinstance(error, ModelDied):
                # It fails at once, so it would seem the least loaded, and draw every request.
                fleet.leave_out(replica, self.info.name, "has died")
            elif isinstance(error, Unavailable):
                replica.suspected.set()
            tried.append(replica)
            may_move = not (self._has_answered or self.part.sequence or fleet.retries.is_spent)
            if not (may_move and isinstance(error, Unavailable | NotFound | QueueFull)):
                raise error
            if len(tried) > MAX_RETRIES or not placement.has_other(tried):
                raise error
            fleet.retries.spend()
            replica.moved_off[self.info.name] += 1
            placement.place(self.ticket, tried)
        raise Unavailable(f"no replica that this request may use serves '{self.info.name}'", retry_after_s=1)

    async def _try(self, replica: Replica, request: bytes, metadata: Metadata, tag: str | None) -> None:
        if not self.info.decoupled:
            raw = await replica.upstream.infer(request, metadata, tag)
            self.turnstile.placement.heard(self.ticket, time.monotonic())
            self.flight.publish(
                Event(self.index, service_pb2.ModelInferResponse.FromString(raw), 0, len(raw))
            )
            return
        await replica.upstream.stream(request, metadata, self._on_response, tag)
        # Other engines may end with an empty response, which Triton does not send.
        if self.info.is_own_decoder and not self._is_complete:
            raise Unavailable("Triton ended the stream before the answer was complete", retry_after_s=1)

    def _on_response(self, response: InferResponse) -> None:
        now, ticket, part = time.monotonic(), self.ticket, self.part
        if is_first_token := part.streams and not self._has_answered:
            self.turnstile.gate.first_output(ticket, now)
        self._has_answered = True
        self._is_complete = _FINAL in response.parameters and response.parameters[_FINAL].bool_param
        self.turnstile.placement.heard(ticket, now, is_first_token=is_first_token)
        tokens = tensors.output_count(response, "num_output_tokens") if self.info.is_llm else None
        tokens = int(bool(response.outputs)) if tokens is None else tokens
        ticket.produced_tokens += tokens
        if part.hidden_output:
            tensors.drop_output(response, part.hidden_output)
        self.flight.publish(Event(self.index, response, tokens, response.ByteSize()))
