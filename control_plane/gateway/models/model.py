"""A model as the gateway serves it: its description, and a queue for each pool of replicas."""

import itertools
from dataclasses import dataclass, field

from control_plane.gateway.errors import Invalid
from control_plane.gateway.models.queue import ModelQueue
from control_plane.gateway.models.sequences import Sequences
from control_plane.gateway.models.tokenizer import TextCodec
from control_plane.gateway.upstreams.model_info import ModelInfo
from control_plane.scheduling.admission.queue import Capacity, llm_in_flight
from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.control.feedback import Setting

next_load = itertools.count().__next__


@dataclass(eq=False)
class Model:
    info: ModelInfo
    codec: TextCodec | None
    context_tokens: int | None
    sequences: Sequences
    turnstiles: dict[int, ModelQueue] = field(default_factory=dict)
    # Changes whenever the model's answers might, and so is part of every cache key.
    load: int = field(default_factory=next_load)
    loaded: bool = True
    # When each class was last seen, by name.
    class_seen_at: dict[str, float] = field(default_factory=dict)
    # What the feedback loop has put in place of the config's values.
    adjusted: dict[Setting, int] = field(default_factory=dict)

    @property
    def required_codec(self) -> TextCodec:
        if self.codec is None:
            name = self.info.name
            raise Invalid(
                f"the gateway has no tokenizer for '{name}': set models.{name}.tokenizer", parameter="model"
            )
        return self.codec

    @property
    def queued(self) -> int:
        return sum(each.gate.queued for each in self.turnstiles.values())

    @property
    def rows_in_flight(self) -> int:
        return sum(each.gate.rows_in_flight for each in self.turnstiles.values())

    @property
    def limit_rows(self) -> int:
        return sum(each.gate.capacity.limit_rows for each in self.turnstiles.values() if each.replicas)

    def capacity_of(self, info: ModelInfo, max_in_flight: int | None) -> Capacity:
        """Of a replica that has loaded it as `info` says."""
        capacity = info.capacity(max_in_flight)
        if info != self.info or not self.adjusted:
            return capacity
        limit = self.adjusted.get("max_in_flight", capacity.limit_rows)
        if (cap := self.adjusted.get("max_running_requests")) and not max_in_flight:
            limit = llm_in_flight(cap)
        return Capacity(limit, min(cap or capacity.parallel_rows, limit), capacity.streams, capacity.preempts)

    def turnstile_for(self, pools: list[int], ticket: QueuedRequest) -> ModelQueue:
        """Its own pool while that has no queue, and then whichever it would wait least in."""
        if len(pools) == 1:
            return self.turnstiles[pools[0]]
        every = [self.turnstiles[pool] for pool in pools if pool in self.turnstiles]
        staffed = [each for each in every if each.replicas] or every
        if not staffed[0].gate.queued:
            return staffed[0]
        return min(staffed, key=lambda each: each.gate.wait_s(ticket))
