"""Carries work through one model's queue to a replica."""

import contextlib
import math
import time

from tritonclient.grpc import service_pb2

from control_plane.gateway import tensors
from control_plane.gateway.auth import Caller
from control_plane.gateway.call import Call
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.sequences import SequenceState
from control_plane.gateway.requests.execution import Execution, run_together
from control_plane.gateway.requests.request import Part, Work, prefix_keys
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.model_info import ModelInfo
from control_plane.gateway.upstreams.triton import Metadata
from control_plane.model_contract.hints import SchedulingHints
from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.steps.timer import urgency_of
from control_plane.spec.gateway import GatewayConfig
from control_plane.spec.sla import PRESETS, Targets

# Bulk work leaves room for a more urgent class that was seen this recently.
_CLASS_MEMORY_S = 300.0
# Every queued request costs this much beyond its own bytes.
_QUEUED_OVERHEAD_BYTES = 1000


class Executor:
    def __init__(self, config: GatewayConfig, fleet: Fleet) -> None:
        self._config = config
        self._fleet = fleet

    async def run(
        self, flight: Execution, caller: Caller, model: Model, work: Work, metadata: Metadata
    ) -> None:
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
        self, flight: Execution, caller: Caller, model: Model, part: Part, index: int, metadata: Metadata
    ) -> None:
        info = model.info
        targets = caller.sla.targets(info.name, streaming=info.decoupled)
        ticket = self._ticket(caller, model, part)
        # A sequence under way holds a place in Triton, and must not be cut off or kept behind new ones.
        continues = part.sequence is not None and not part.sequence.starts
        if targets.attainment is not None and not continues:
            ticket.tpot_target_s = targets.tpot_s or math.inf
            # The first part speaks for all: the others must not be refused for waiting behind it.
            if index == 0:
                ticket.first_output_target_s = targets.first_output_s

        if info.is_llm and len(self._fleet.replicas) > 1:
            ticket.prefix_keys = prefix_keys(ticket.tenant, part.request)
        turnstile = model.turnstile_for(self._fleet.pools_for(ticket.tenant, caller.sla.name), ticket)

        succeeded = False
        async with self._in_order(model, part, ticket) as sequence:
            try:
                turnstile.offer(ticket)
                if continues:
                    turnstile.gate.send(ticket, time.monotonic())
                    turnstile.placement.place(ticket, pinned=sequence.replica if sequence else None)
                await turnstile.wait(ticket, info.queue_timeout_s(part.request))
                flight.sent_at = flight.sent_at or ticket.sent_at
                if sequence:
                    sequence.replica = turnstile.placement.replica_of(ticket)
                # Protobuf merges messages that are joined end to end.
                request = part.request.SerializeToString() + _scheduling_parameters(info, ticket, targets)
                await Call(flight, info, part, index, ticket, turnstile).make(self._fleet, request, metadata)
                succeeded = True
            finally:
                turnstile.leave(ticket, succeeded)

    def _ticket(self, caller: Caller, model: Model, part: Part) -> QueuedRequest:
        more_urgent_s = (
            sla.targets(model.info.name, streaming=model.info.decoupled).first_output_s
            for sla in self._config.classes.values()
            if sla.priority < caller.sla.priority
            and (
                sla is self._config.default_class
                or caller.arrived_at - model.class_seen_at.get(sla.name, -math.inf) < _CLASS_MEMORY_S
            )
        )
        return QueuedRequest(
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
    def _in_order(
        model: Model, part: Part, ticket: QueuedRequest
    ) -> contextlib.AbstractAsyncContextManager[SequenceState | None]:
        if part.sequence is None:
            return contextlib.nullcontext()
        return model.sequences.turn(
            part.sequence, ticket.tenant, ticket.size_bytes, model.info.sequence_idle_s
        )


def _scheduling_parameters(info: ModelInfo, ticket: QueuedRequest, targets: Targets) -> bytes:
    if info.is_own_decoder:
        urgency = urgency_of(
            ticket.priority,
            targets.first_output_s,
            targets.tpot_s,
            targets.attainment,
            ticket.urgent_target_s,
        )
        values = SchedulingHints(urgency, ticket.tenant, ticket.sent_at - ticket.arrived_at).parameters()
    elif info.takes_priority:
        values = {"headway_priority": ticket.priority}
    elif info.follows_classes:
        values = {"priority": ticket.priority}
    else:
        return b""
    carrier = service_pb2.ModelInferRequest()
    tensors.set_parameter_values(carrier.parameters, values)
    return bytes(carrier.SerializeToString())
