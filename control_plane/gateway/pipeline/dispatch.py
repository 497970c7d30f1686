"""Carries a request through one model's queue to a replica, or to another if that one is lost."""

import contextlib
import math
from dataclasses import dataclass

from control_plane.gateway.auth import Caller
from control_plane.gateway.errors import ModelDied, NotFound, QueueFull, RequestError, Unavailable
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.queue import ModelQueue
from control_plane.gateway.requests.execution import Execution, run_together
from control_plane.gateway.requests.request import InferenceRequest, ResponseChunk, SubRequest
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import Replica
from control_plane.gateway.upstreams.upstream import Call, Metadata
from control_plane.model_contract.hints import SchedulingHints
from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.steps.timer import urgency_of
from control_plane.spec.sla import PRESETS

MAX_RETRIES = 2
# Bulk work leaves room for a more urgent class that was seen this recently.
_CLASS_MEMORY_S = 300.0
# Every queued request costs this much beyond its own bytes.
_QUEUED_OVERHEAD_BYTES = 1000


@dataclass(slots=True)
class _Progress:
    """Passes a sub-request's chunks on, and tells its queue of them."""

    execution: Execution
    index: int
    queue: ModelQueue
    queued: QueuedRequest
    has_answered: bool = False

    def on_chunk(self, chunk: ResponseChunk) -> None:
        self.queue.answered(self.queued, is_first_token=self.queued.streams and not self.has_answered)
        self.has_answered = True
        self.queued.produced_tokens += chunk.tokens
        self.execution.publish(self.index, chunk)


class Dispatcher:
    def __init__(self, settings: LiveSettings, fleet: Fleet) -> None:
        self._settings, self._fleet = settings, fleet

    async def run(
        self,
        execution: Execution,
        caller: Caller,
        model: Model,
        request: InferenceRequest,
        metadata: Metadata,
    ) -> None:
        if request.too_long:
            raise request.too_long
        model.class_seen_at[caller.sla.name] = caller.arrived_at
        if caller.sla.name in PRESETS:
            # Triton ignores it, but another gateway in its place must know the class.
            metadata += (("x-headway-sla", caller.sla.name),)
        await run_together(
            [
                self._run_one(execution, caller, model, *numbered, metadata)
                for numbered in enumerate(request.sub_requests)
            ]
        )

    async def _run_one(
        self,
        execution: Execution,
        caller: Caller,
        model: Model,
        index: int,
        sub: SubRequest,
        metadata: Metadata,
    ) -> None:
        info = model.info
        targets = caller.sla.targets(info.name, streaming=info.streams)
        queued = self._queued_request(caller, model, sub)
        # A sequence under way holds a place in Triton, and must not be cut off or kept behind new ones.
        continues = sub.sequence is not None and not sub.sequence.starts
        if targets.attainment is not None and not continues:
            queued.tpot_target_s = targets.tpot_s or math.inf
            # The first speaks for all: the others must not be refused for waiting behind it.
            if index == 0:
                queued.first_output_target_s = targets.first_output_s
        urgency = urgency_of(
            queued.priority,
            targets.first_output_s,
            targets.tpot_s,
            targets.attainment,
            queued.urgent_target_s,
        )
        queue = model.queue_for(self._fleet.pools_for(queued.tenant, caller.sla.name), queued)
        in_order = sub.sequence and model.sequences.turn(
            sub.sequence, queued.tenant, queued.size_bytes, info.sequence_idle_s
        )
        succeeded = False
        async with in_order or contextlib.nullcontext() as sequence:
            try:
                queue.offer(queued)
                if continues:
                    queue.send_now(queued, sequence.replica if sequence else None)
                await queue.wait(queued, info.timeout_s(sub.tensors))
                execution.sent_at = execution.sent_at or queued.sent_at
                if sequence:
                    sequence.replica = queue.placement.replica_of(queued)
                hints = SchedulingHints(urgency, queued.tenant, queued.sent_at - queued.arrived_at)
                progress = _Progress(execution, index, queue, queued)
                await self._call_with_failover(Call(info, sub, hints, metadata, progress.on_chunk), progress)
                succeeded = True
            finally:
                queue.leave(queued, succeeded)

    async def _call_with_failover(self, call: Call, progress: _Progress) -> None:
        fleet, name, placement = self._fleet, call.model.name, progress.queue.placement
        tried: list[Replica] = []
        fleet.retries.earn()
        while replica := placement.replica_of(progress.queued):
            progress.execution.replica = replica.name
            try:
                await replica.upstream.infer(call)
                return
            except RequestError as error:
                if isinstance(error, ModelDied):
                    # It fails at once, so it would seem the least loaded, and draw every request.
                    fleet.leave_out(replica, name, "has died")
                elif isinstance(error, Unavailable):
                    replica.suspected.set()
                tried.append(replica)
                may_move = not (progress.has_answered or call.request.sequence or fleet.retries.is_spent)
                if not (may_move and isinstance(error, Unavailable | NotFound | QueueFull)):
                    raise
                if len(tried) > MAX_RETRIES or not placement.has_other(tried):
                    raise
            fleet.retries.spend()
            replica.moved_off[name] += 1
            placement.place(progress.queued, tried)
            call.is_retry = True
        raise Unavailable(f"no replica that this request may use serves '{name}'", retry_after_s=1)

    def _queued_request(self, caller: Caller, model: Model, sub: SubRequest) -> QueuedRequest:
        config, tenant = self._settings.config, caller.tenant
        more_urgent_s = (
            sla.targets(model.info.name, streaming=model.info.streams).first_output_s
            for sla in config.classes.values()
            if sla.priority < caller.sla.priority
            and (
                sla is config.default_class
                or caller.arrived_at - model.class_seen_at.get(sla.name, -math.inf) < _CLASS_MEMORY_S
            )
        )
        has_choice = len(self._fleet.replicas) > 1
        return QueuedRequest(
            tenant.name,
            tenant.weight,
            caller.sla.priority,
            caller.arrived_at,
            sub.prompt_tokens,
            sub.output_tokens,
            sub.rows,
            sub.size_bytes + _QUEUED_OVERHEAD_BYTES,
            streams=sub.streams,
            urgent_target_s=min(more_urgent_s, default=math.inf),
            prefix_keys=sub.generation.prefix_keys(tenant.name) if sub.generation and has_choice else (),
        )
