"""A model as the gateway serves it: what a request to it costs, and a queue for each pool of replicas."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from control_plane.gateway.errors import Invalid, TooLong, Unavailable
from control_plane.gateway.models.queue import ModelQueue
from control_plane.gateway.models.sequences import Sequences
from control_plane.gateway.models.tokenizer import BYTES_PER_TOKEN, TextCodec
from control_plane.gateway.requests.forwarded import Forwarded
from control_plane.gateway.requests.merging import merge_key
from control_plane.gateway.requests.request import Generation, SequenceStep, SubRequest
from control_plane.gateway.requests.tensors import TensorRequest
from control_plane.gateway.upstreams.upstream import Metadata, ModelInfo
from control_plane.model_contract.sampling import DEFAULT_MAX_TOKENS, parse_sampling
from control_plane.scheduling.admission.queue import Capacity, llm_in_flight
from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.control.feedback import Setting
from control_plane.spec.gateway import GatewayConfig
from control_plane.spec.sla import PRESETS, Sla, Targets

# What is charged in advance for an answer that may run to the end of the context.
_OPEN_ENDED_TOKENS = 256
# A longer prompt is not tokenized by the gateway, only estimated.
_MAX_COUNTED_BYTES = 1_000_000
next_load = itertools.count().__next__
# Bulk work leaves room for a more urgent class that was seen this recently.
_CLASS_MEMORY_S = 300.0
_LAYOUTS_KEPT = 256


class ClassTerms:
    """What a class asks of one model, worked out once."""

    def __init__(self, sla: Sla, info: ModelInfo, config: GatewayConfig) -> None:
        self.sla = sla
        self.targets: Targets = sla.targets(info.name, streaming=info.streams)
        self.first_output_s, self.tpot_s = self.targets.first_output_s, self.targets.tpot_s or math.inf
        self.allowed_misses = None if self.targets.attainment is None else 1 - self.targets.attainment
        # Triton ignores it, but another gateway in its place must know the class.
        self.metadata: Metadata = (("x-headway-sla", sla.name),) if sla.name in PRESETS else ()
        # Each with its target, and whether it is the default class.
        self.more_urgent = [
            (other.name, other.targets(info.name, streaming=info.streams), other is config.default_class)
            for other in config.classes.values()
            if other.priority < sla.priority
        ]


class Backlog(NamedTuple):
    queued: Counter[int]  # by priority
    rows_in_flight: int


class _Layout(NamedTuple):
    """What follows from a request's names, types and shapes."""

    rows: int
    prompt_tokens: int
    is_deterministic: bool
    merge_key: Hashable | None
    size_bytes: int


@dataclass(eq=False)
class Model:
    info: ModelInfo
    codec: TextCodec | None
    context_tokens: int | None
    codec_trouble: str
    sequences: Sequences
    config: GatewayConfig
    queues: dict[int, ModelQueue] = field(default_factory=dict)
    # Changes whenever the model's answers might, and so is part of every cache key.
    load: int = field(default_factory=next_load)
    loaded: bool = True
    # When each class was last seen, by name.
    class_seen_at: dict[str, float] = field(default_factory=dict)
    # What the feedback loop has put in place of the config's values.
    adjusted: dict[Setting, int] = field(default_factory=dict)
    # In a primary, what its workers hold.
    elsewhere: Backlog = field(default_factory=lambda: Backlog(Counter(), 0))
    merges: bool = False
    has_fallback: bool = False
    _layouts: dict[Hashable, _Layout] = field(default_factory=dict)
    _has_failed_to_merge: bool = False
    _terms: dict[str, ClassTerms] = field(default_factory=dict)

    def configure(self, config: GatewayConfig) -> None:
        self.config, self._terms, self._layouts = config, {}, {}
        self.merges = self.merge_rows(self.info) > 1
        self.has_fallback = bool(config.file.model(self.info.name).fallback)

    def merge_rows(self, info: ModelInfo) -> int:
        """The most in a merged call to a replica that has loaded it as `info` says."""
        asked = self.config.file.model(info.name).merge_requests
        if not info.can_merge or asked is False or self._has_failed_to_merge:
            return 0
        return info.max_rows if asked else info.safe_merge_rows

    def stop_merging(self) -> None:
        """Until it is loaded again."""
        self.merges, self._has_failed_to_merge, self._layouts = False, True, {}

    def terms(self, sla: Sla) -> ClassTerms:
        terms = self._terms.get(sla.name)
        if terms is None or (terms.sla is not sla and terms.sla != sla):
            terms = self._terms[sla.name] = ClassTerms(sla, self.info, self.config)
        return terms

    def urgent_targets_s(self, terms: ClassTerms, now: float) -> tuple[float, float]:
        """The tightest first output and TPOT of the more urgent classes that may arrive."""
        first_output_s = tpot_s = math.inf
        for name, targets, is_default in terms.more_urgent:
            if is_default or now - self.class_seen_at.get(name, -math.inf) < _CLASS_MEMORY_S:
                first_output_s = min(first_output_s, targets.first_output_s)
                tpot_s = min(tpot_s, targets.tpot_s or math.inf)
        return first_output_s, tpot_s

    @property
    def required_codec(self) -> TextCodec:
        if self.codec_trouble:
            # The cause names a path, which is for the log and the admin.
            raise Unavailable(f"the tokenizer of '{self.info.name}' cannot be read yet", retry_after_s=2)
        if self.codec is None:
            name = self.info.name
            raise Invalid(
                f"the gateway has no tokenizer for '{name}': set models.{name}.tokenizer", parameter="model"
            )
        return self.codec

    @property
    def queued(self) -> int:
        return self.queued_by_priority().total()

    @property
    def rows_in_flight(self) -> int:
        own = sum(queue.admission.rows_in_flight for queue in self.queues.values())
        return own + self.elsewhere.rows_in_flight

    @property
    def limit_rows(self) -> int:
        return sum(queue.admission.capacity.limit_rows for queue in self.queues.values() if queue.replicas)

    def queued_by_priority(self) -> Counter[int]:
        counts = self.elsewhere.queued.copy()
        for queue in list(self.queues.values()):
            counts.update(queue.admission.queued_by_priority())
        return counts

    def takes_ids_of(self, asked: "Model") -> bool:
        """Token ids are in the vocabulary of the model that was asked for."""
        return self is asked and "input_ids" in self.info.inputs

    def tensor_request(self, tensors: TensorRequest, prompt_tokens: int | None = None) -> SubRequest:
        # A model's callers send few layouts, and checking one takes longer than looking it up.
        signature = tensors.signature()
        if not (layout := self._layouts.get(signature)):
            layout = self._layout_of(tensors)
            if signature:
                self._layouts = self._layouts if len(self._layouts) < _LAYOUTS_KEPT else {}
                self._layouts[signature] = layout
        rows, estimated_tokens, is_deterministic, key, size_bytes = layout
        return SubRequest(
            tensors,
            None,
            rows,
            prompt_tokens or estimated_tokens,
            0,
            self.info.streams,
            is_deterministic,
            self._sequence_step(tensors) if self.info.state_holder else None,
            None,
            key,
            size_bytes + len(tensors.id),
        )

    def _layout_of(self, tensors: TensorRequest) -> _Layout:
        info = self.info
        rows = tokens = info.checked_rows(tensors)
        if info.reads_text:
            text_bytes = sum(len(tensor.data or b"") for tensor in tensors.inputs)
            tokens = max(rows, text_bytes // BYTES_PER_TOKEN - rows)
        return _Layout(
            rows if info.batches or self.merges else 1,
            tokens,
            not (info.streams or info.state_holder or tensors.uses_shared_memory),
            merge_key(tensors, rows) if self.merges else None,
            tensors.size_bytes - len(tensors.id),
        )

    def generation_request(
        self, generation: Generation, prompt_tokens: int, tensors: TensorRequest | None = None, rows: int = 1
    ) -> SubRequest:
        if self.info.has_known_options:
            sampling = parse_sampling(generation.options)
            max_tokens, is_greedy = sampling.max_tokens, sampling.greedy
        else:
            # Another engine's options are its own to judge.
            asked = generation.options.get("max_tokens", DEFAULT_MAX_TOKENS)
            max_tokens = asked if type(asked) is int and asked > 0 else None
            is_greedy = generation.options.get("temperature") in (0, "0")
        too_long = None
        if self.context_tokens and prompt_tokens + (max_tokens or 1) > self.context_tokens:
            answer = f" and max_tokens is {max_tokens}" if max_tokens else ""
            too_long = TooLong(
                f"the prompt has {prompt_tokens} tokens{answer}, but the context of '{self.info.name}' holds "
                f"{self.context_tokens} tokens of prompt and answer together; shorten one of them"
            )
        return SubRequest(
            tensors,
            generation,
            rows if self.info.batches else 1,
            prompt_tokens,
            max_tokens or _OPEN_ENDED_TOKENS,
            generation.streams,
            is_greedy,
            self._sequence_step(tensors) if tensors else None,
            too_long,
            size_bytes=tensors.size_bytes
            if tensors
            else len(generation.prompt) + len(repr(generation.options)),
        )

    def forwarded_request(self, request: Forwarded) -> SubRequest:
        """Its sizes are guesses, until the server's `usage` replaces them."""
        generates = request.generates and self.info.generates
        return SubRequest(
            None,
            None,
            request.choices if generates else 1,
            max(1, request.prompt_bytes // BYTES_PER_TOKEN),
            request.choices * (request.max_tokens or _OPEN_ENDED_TOKENS) if generates else 0,
            request.streams,
            request.is_greedy or not request.generates,
            size_bytes=len(request.fields),
            forwarded=request,
        )

    async def count_prompt(self, text: bytes) -> int:
        estimate = max(1, len(text) // BYTES_PER_TOKEN)
        if len(text) > _MAX_COUNTED_BYTES:
            return estimate
        if self.codec:
            return max(1, (await self.codec.count([text.decode(errors="replace")]))[0])
        # Only a count, or a text far past any context, is reason to refuse.
        return min(estimate, (self.context_tokens or estimate * 2) // 2 + 1)

    def capacity_of(self, info: ModelInfo, max_in_flight: int | None, slots: int | None = None) -> Capacity:
        """Of a replica that has loaded it as `info` says."""
        capacity = info.capacity(max_in_flight, slots)
        limit, parallel = capacity.limit_rows, capacity.parallel_rows
        if self.adjusted and info == self.info:
            limit = self.adjusted.get("max_in_flight", limit)
            if (cap := self.adjusted.get("max_running_requests")) and not max_in_flight:
                limit = llm_in_flight(cap)
            parallel = cap or parallel
        # Without a batcher, its config counts calls, and each may now be a batch.
        if self.merges and not info.batches:
            limit, parallel = max_in_flight or limit * info.batch_rows, parallel * info.batch_rows
        return replace(capacity, limit_rows=limit, parallel_rows=min(parallel, limit))

    def queue_for(self, pools: list[int], request: QueuedRequest) -> ModelQueue:
        """Its own pool while that has no queue, and then whichever it would wait least in."""
        if len(pools) == 1:
            return self.queues[pools[0]]
        every = [self.queues[pool] for pool in pools if pool in self.queues]
        staffed = [queue for queue in every if queue.replicas] or every
        if not staffed[0].admission.queued:
            return staffed[0]
        return min(staffed, key=lambda queue: queue.admission.wait_s(request))

    def _sequence_step(self, tensors: TensorRequest) -> SequenceStep | None:
        given = tensors.parameters
        if not (self.info.state_holder and given.get("sequence_id")):
            return None
        return SequenceStep(
            given["sequence_id"], bool(given.get("sequence_start")), bool(given.get("sequence_end"))
        )
