"""Carries work through one model's queue and Triton."""

import contextlib
import math
import time

import grpc
from tritonclient.grpc import service_pb2

from control_plane.engine.origin import Origin
from control_plane.gateway import tensors
from control_plane.gateway.callers import Caller
from control_plane.gateway.catalog import Model
from control_plane.gateway.errors import from_triton
from control_plane.gateway.flight import Flight, run_together
from control_plane.gateway.model_info import ModelInfo
from control_plane.gateway.tensors import InferResponse
from control_plane.gateway.upstream import Metadata, Upstream
from control_plane.gateway.work import Event, Part, Work
from control_plane.scheduling.step_timer import STEP_SHARE_OF_TTFT
from control_plane.scheduling.steps import Urgency
from control_plane.scheduling.tickets import Ticket
from control_plane.spec.gateway import GatewayConfig
from control_plane.spec.sla import PRESETS, Targets

# Bulk work leaves room for a more urgent class that was seen this recently.
_CLASS_MEMORY_S = 300.0
# Every queued request costs this much beyond its own bytes.
_QUEUED_OVERHEAD_BYTES = 1000


class Executor:
    def __init__(self, config: GatewayConfig, upstream: Upstream) -> None:
        self._config = config
        self._upstream = upstream

    async def run(self, flight: Flight, caller: Caller, model: Model, work: Work, metadata: Metadata) -> None:
        if work.too_long:
            raise work.too_long
        model.class_seen_at[caller.sla.name] = caller.arrived_at
        if caller.sla.name in PRESETS:
            # Triton ignores it, but another gateway in its place must know the class.
            metadata += (("x-headway-sla", caller.sla.name),)
        parts = [
            self._run_part(flight, caller, model, part, index, metadata)
            for index, part in enumerate(work.parts)
        ]
        await (parts[0] if len(parts) == 1 else run_together(parts))

    async def _run_part(
        self, flight: Flight, caller: Caller, model: Model, part: Part, index: int, metadata: Metadata
    ) -> None:
        info, turnstile = model.info, model.turnstile
        targets = caller.sla.targets(info.name, streaming=info.decoupled)
        ticket = self._ticket(caller, model, part)
        # A sequence under way holds a place in Triton, and must not be cut off or kept behind new ones.
        continues = part.sequence is not None and not part.sequence.starts
        if targets.attainment is not None and not continues:
            ticket.tpot_target_s = targets.tpot_s or math.inf
            # The first part speaks for all: the others must not be refused for waiting behind it.
            if index == 0:
                ticket.first_output_target_s = targets.first_output_s

        succeeded = False
        async with self._in_order(model, part, ticket):
            try:
                turnstile.offer(ticket)
                if continues:
                    turnstile.gate.send(ticket, time.monotonic())
                await turnstile.wait(ticket, info.queue_timeout_s(part.request))
                flight.sent_at = flight.sent_at or ticket.sent_at
                # Protobuf merges messages that are joined end to end.
                request = part.request.SerializeToString() + _scheduling_parameters(info, ticket, targets)
                await self._call(flight, model, part, index, ticket, request, metadata)
                succeeded = True
            except grpc.aio.AioRpcError as error:
                raise from_triton(error) from None
            finally:
                turnstile.leave(ticket, succeeded)

    async def _call(
        self,
        flight: Flight,
        model: Model,
        part: Part,
        index: int,
        ticket: Ticket,
        request: bytes,
        metadata: Metadata,
    ) -> None:
        if not model.info.decoupled:
            raw = await self._upstream.infer(request, metadata)
            flight.publish(Event(index, service_pb2.ModelInferResponse.FromString(raw), 0, len(raw)))
            return

        def on_response(response: InferResponse) -> None:
            if part.streams and ticket.first_output_at is None:
                model.turnstile.gate.first_output(ticket, time.monotonic())
            tokens = tensors.output_count(response, "num_output_tokens") if model.info.is_llm else None
            tokens = int(bool(response.outputs)) if tokens is None else tokens
            ticket.produced_tokens += tokens
            if part.hidden_output:
                tensors.drop_output(response, part.hidden_output)
            flight.publish(Event(index, response, tokens, response.ByteSize()))

        await self._upstream.stream(request, metadata, on_response)

    def _ticket(self, caller: Caller, model: Model, part: Part) -> Ticket:
        more_urgent_s = (
            sla.targets(model.info.name, streaming=model.info.decoupled).first_output_s
            for sla in self._config.classes.values()
            if sla.priority < caller.sla.priority
            and (
                sla is self._config.default_class
                or caller.arrived_at - model.class_seen_at.get(sla.name, -math.inf) < _CLASS_MEMORY_S
            )
        )
        return Ticket(
            caller.tenant.name,
            caller.tenant.weight,
            caller.sla.priority,
            caller.arrived_at,
            part.prompt_tokens,
            part.output_tokens,
            part.rows,
            part.request.ByteSize() + _QUEUED_OVERHEAD_BYTES,
            streams=part.streams,
            urgent_target_s=min(more_urgent_s, default=math.inf),
        )

    @staticmethod
    def _in_order(model: Model, part: Part, ticket: Ticket) -> contextlib.AbstractAsyncContextManager[None]:
        if part.sequence is None:
            return contextlib.nullcontext()
        return model.sequences.turn(
            part.sequence, ticket.tenant, ticket.size_bytes, model.info.sequence_idle_s
        )


def _scheduling_parameters(info: ModelInfo, ticket: Ticket, targets: Targets) -> bytes:
    if info.is_own_decoder:
        longest_step_s = STEP_SHARE_OF_TTFT * ticket.urgent_target_s
        urgency = Urgency(
            ticket.priority,
            targets.first_output_s,
            targets.tpot_s or math.inf,
            longest_step_s,
            targets.attainment is None,
        )
        values = Origin(urgency, ticket.tenant, ticket.sent_at - ticket.arrived_at).parameters()
    elif info.follows_classes:
        values = {"priority": ticket.priority}
    else:
        return b""
    carrier = service_pb2.ModelInferRequest()
    tensors.set_parameter_values(carrier.parameters, values)
    return bytes(carrier.SerializeToString())
