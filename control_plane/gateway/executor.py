"""Carries work through a model's queue and Triton, and on to a fallback if that model cannot take it."""

import contextlib
import math
import time
from collections.abc import Sequence

import grpc
from tritonclient.grpc import service_pb2

from control_plane.engine.urgency import urgency_parameters
from control_plane.gateway import tensors
from control_plane.gateway.callers import Caller
from control_plane.gateway.catalog import Catalog, Model
from control_plane.gateway.errors import NotFound, RequestError, from_triton
from control_plane.gateway.flight import Flight, run_together
from control_plane.gateway.remote import RemoteModels
from control_plane.gateway.tensors import InferResponse
from control_plane.gateway.upstream import Metadata, Upstream
from control_plane.gateway.work import Builder, Event, Part, Source, Work
from control_plane.scheduling.step_timer import STEP_SHARE_OF_TTFT
from control_plane.scheduling.steps import Urgency
from control_plane.scheduling.tickets import Ticket
from control_plane.spec.gateway import Fallback, GatewayConfig
from control_plane.spec.sla import Targets

# Bulk work keeps its steps short for a more urgent class that was seen this recently.
_CLASS_MEMORY_S = 300.0
# Every queued request costs this much beyond its own bytes.
_QUEUED_OVERHEAD_BYTES = 1000


class Executor:
    def __init__(self, config: GatewayConfig, upstream: Upstream, catalog: Catalog) -> None:
        self.remote = RemoteModels()
        self._config = config
        self._upstream = upstream
        self._catalog = catalog
        self._routes = {
            name: self._route(name) for name, model in config.file.models.items() if model.fallback
        }

    def has_fallback(self, model: str) -> bool:
        return model in self._routes

    async def execute(
        self, flight: Flight, caller: Caller, model: Model, work: Work, build: Builder, metadata: Metadata
    ) -> None:
        """`work` was built for `model`, the one that was asked for."""
        if (route := self._routes.get(model.info.name)) is None:
            await self._run(flight, caller, model, work, metadata)
            return
        errors: list[RequestError] = []
        for candidate in route:
            try:
                await self._try(flight, caller, candidate, model, work, build, metadata)
                return
            except RequestError as error:
                absent = isinstance(error, NotFound)
                if flight.answering or not (error.try_fallback or absent):
                    raise
                errors.append(error)
        # What may pass is worth more to the client than what will not.
        raise min(errors, key=lambda error: (error.retry_after is None, isinstance(error, NotFound)))

    async def _try(
        self,
        flight: Flight,
        caller: Caller,
        candidate: Fallback,
        asked: Model,
        work: Work,
        build: Builder,
        metadata: Metadata,
    ) -> None:
        if candidate.url:
            flight.source = source_of(candidate.model, work)
            await self.remote.run(flight, candidate, asked.info, work, metadata)
            return
        model = await self._catalog.get(candidate.model)
        if candidate.model != asked.info.name:
            work = await build(model)
        flight.source = source_of(candidate.model, work)
        await self._run(flight, caller, model, work, metadata)

    def _route(self, name: str) -> list[Fallback]:
        candidates = self._config.file.candidates(name)
        if self._config.file.model(name).route == "cost":
            candidates.sort(key=lambda each: each[1] or 0)
        return [candidate for candidate, _ in candidates]

    async def _run(
        self, flight: Flight, caller: Caller, model: Model, work: Work, metadata: Metadata
    ) -> None:
        if work.too_long:
            raise work.too_long
        targets = caller.sla.targets(model.info.name, streaming=model.info.decoupled)
        if len(work.parts) == 1:
            await self._run_part(flight, caller, model, work.parts, 0, targets, metadata)
            return
        await run_together(
            [
                self._run_part(flight, caller, model, work.parts, i, targets, metadata)
                for i in range(len(work.parts))
            ]
        )

    async def _run_part(
        self,
        flight: Flight,
        caller: Caller,
        model: Model,
        parts: Sequence[Part],
        index: int,
        targets: Targets,
        metadata: Metadata,
    ) -> None:
        part, turnstile = parts[index], model.turnstile
        request = part.request.SerializeToString()
        if model.info.is_own_decoder:
            # Protobuf merges messages that are joined end to end.
            request += self._urgency(caller, model, targets)
        ticket = Ticket(
            caller.tenant.name,
            caller.tenant.weight,
            caller.sla.priority,
            caller.arrived_at,
            part.prompt_tokens,
            part.output_tokens,
            part.rows,
            len(request) + _QUEUED_OVERHEAD_BYTES,
        )
        # A sequence under way holds a place in Triton, and must not be cut off or kept behind new ones.
        continues = part.sequence is not None and not part.sequence.starts
        if targets.attainment is not None and not continues:
            ticket.tpot_target_s = targets.tpot_s or math.inf
            # The first part speaks for all: the others must not be refused for waiting behind it.
            if index == 0:
                ticket.first_output_target_s = targets.ttft_s or targets.latency_s or math.inf

        output_tokens = None
        async with self._in_order(model, part, caller):
            try:
                turnstile.offer(ticket)
                if continues:
                    turnstile.gate.send(ticket, time.monotonic())
                await turnstile.wait(ticket)
                flight.sent_at = flight.sent_at or ticket.sent_at
                output_tokens = await self._call(flight, model, part, index, ticket, request, metadata)
            except grpc.aio.AioRpcError as error:
                raise from_triton(error) from None
            finally:
                turnstile.leave(ticket, output_tokens)

    async def _call(
        self,
        flight: Flight,
        model: Model,
        part: Part,
        index: int,
        ticket: Ticket,
        request: bytes,
        metadata: Metadata,
    ) -> int:
        if not model.info.decoupled:
            raw = await self._upstream.infer(request, metadata)
            flight.publish(Event(index, service_pb2.ModelInferResponse.FromString(raw), 0, len(raw)))
            return 0
        output_tokens = 0

        def on_response(response: InferResponse) -> None:
            nonlocal output_tokens
            if part.streams and ticket.first_output_at is None:
                model.turnstile.gate.first_output(ticket, time.monotonic())
            tokens = tensors.output_count(response, "num_output_tokens") if model.info.is_llm else None
            tokens = int(bool(response.outputs)) if tokens is None else tokens
            output_tokens += tokens
            if part.hidden_output:
                tensors.drop_output(response, part.hidden_output)
            flight.publish(Event(index, response, tokens, response.ByteSize()))

        await self._upstream.stream(request, metadata, on_response)
        return output_tokens

    @staticmethod
    def _in_order(model: Model, part: Part, caller: Caller) -> contextlib.AbstractAsyncContextManager[None]:
        if part.sequence is None:
            return contextlib.nullcontext()
        idle_s = (model.info.config.sequence_batching.max_sequence_idle_microseconds or 1_000_000) / 1e6
        return model.sequences.turn(part.sequence, caller.tenant.name, idle_s)

    def _urgency(self, caller: Caller, model: Model, targets: Targets) -> bytes:
        model.class_seen_at[caller.sla.name] = caller.arrived_at
        expected = [
            sla.targets(model.info.name, streaming=True).ttft_s or math.inf
            for sla in self._config.classes.values()
            if sla.priority < caller.sla.priority
            and (
                sla is self._config.default_class
                or caller.arrived_at - model.class_seen_at.get(sla.name, -math.inf) < _CLASS_MEMORY_S
            )
        ]
        longest_step_s = STEP_SHARE_OF_TTFT * min(expected, default=math.inf)
        urgency = Urgency(
            caller.sla.priority, targets.ttft_s or math.inf, targets.tpot_s or math.inf, longest_step_s
        )
        carrier = service_pb2.ModelInferRequest()
        tensors.set_parameter_values(carrier.parameters, urgency_parameters(urgency))
        return bytes(carrier.SerializeToString())


def source_of(model: str, work: Work) -> Source:
    return Source(model, [part.prompt_tokens for part in work.parts], work.dropped_messages)
