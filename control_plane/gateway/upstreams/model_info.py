"""What the gateway needs to know of a model, read from its config in Triton."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from control_plane.errors import brief, suggest
from control_plane.gateway.errors import Invalid
from control_plane.gateway.tensors import InferRequest
from control_plane.model_contract.parameters import LlmSettings
from control_plane.scheduling.admission.queue import Capacity, batcher_in_flight, llm_in_flight
from control_plane.triton import configs
from control_plane.triton.configs import (
    Engine,
    ModelConfig,
    engine_of,
    has_vllm_wrapper,
    instance_count,
    is_vllm,
    parameter,
    parameters,
)

IN_FLIGHT_PARAMETER = "max_in_flight"
# A decoupled model queues inside itself, where its config says nothing. This is vLLM's default cap.
_DECOUPLED_IN_FLIGHT = 256


@dataclass(frozen=True)
class TensorSpec:
    datatype: str
    dims: tuple[int, ...]  # with the batch dimension, if there is one
    optional: bool
    is_shape_tensor: bool


@dataclass(frozen=True)
class ModelInfo:
    name: str
    config: ModelConfig
    versions: tuple[str, ...]
    members: tuple["ModelInfo", ...] = ()  # of an ensemble

    @cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        batch = (-1,) if self.batched else ()
        return {
            each.name: TensorSpec(
                model_config_pb2.DataType.Name(each.data_type)
                .removeprefix("TYPE_")
                .replace("STRING", "BYTES"),
                (*batch, *each.dims),
                each.optional,
                each.is_shape_tensor,
            )
            for each in self.config.input
        }

    @cached_property
    def fingerprint(self) -> str:
        """The same on every gateway."""
        facts = [self.config.SerializeToString(deterministic=True), self.versions]
        return hashlib.sha256(
            repr([facts, [each.fingerprint for each in self.members]]).encode()
        ).hexdigest()[:16]

    @cached_property
    def batched(self) -> bool:
        return bool(self.config.max_batch_size > 0)

    @cached_property
    def decoupled(self) -> bool:
        return bool(self.config.model_transaction_policy.decoupled) or any(m.decoupled for m in self.members)

    @cached_property
    def stateful(self) -> bool:
        return bool(self.config.HasField("sequence_batching")) or any(m.stateful for m in self.members)

    @cached_property
    def is_llm(self) -> bool:
        """Whether it has the tensors of Triton's vLLM backend."""
        return self.decoupled and {"text_input", "sampling_parameters", "stream"} <= self.inputs.keys()

    @cached_property
    def is_own_decoder(self) -> bool:
        return engine_of(self.config) is Engine.DECODER

    @cached_property
    def takes_priority(self) -> bool:
        """Whether it is vLLM in Headway's wrapper."""
        return self.is_llm and has_vllm_wrapper(self.config) and self.config.backend == "python"

    @cached_property
    def is_embedder(self) -> bool:
        return self._has_tensors({"text"}, "embedding")

    @cached_property
    def is_reranker(self) -> bool:
        return self._has_tensors({"query", "document"}, "score")

    @cached_property
    def is_transcriber(self) -> bool:
        return self._has_tensors({"audio"}, "text")

    @cached_property
    def reads_text(self) -> bool:
        return self.is_llm or self.is_embedder or self.is_reranker

    def _has_tensors(self, inputs: set[str], output: str) -> bool:
        return inputs <= self.inputs.keys() and any(each.name == output for each in self.config.output)

    @cached_property
    def may_stall(self) -> bool:
        return configs.may_stall(self.config)

    @cached_property
    def follows_classes(self) -> bool:
        return configs.follows_classes(self.config)

    @cached_property
    def merges_rows(self) -> bool:
        """Whether Triton joins requests into batches, so that what is in flight counts in rows."""
        batches = self.config.HasField("dynamic_batching") or self.stateful
        return self.batched and (batches or any(member.merges_rows for member in self.members))

    @cached_property
    def needs(self) -> frozenset[str]:
        """The other models that its answers depend on."""
        called = {parameter(self.config, "encoder")} - {""}
        return frozenset(called.union(*({member.name, *member.needs} for member in self.members)))

    @cached_property
    def state_holder(self) -> str:
        """The model that keeps its sequences' state."""
        return next((member.state_holder for member in self.members if member.stateful), self.name)

    @cached_property
    def sequence_idle_s(self) -> float:
        own_s: float = (self.config.sequence_batching.max_sequence_idle_microseconds or 1_000_000) / 1e6
        return max([own_s, *(member.sequence_idle_s for member in self.members)])

    @cached_property
    def _queue_policy(self) -> Any:
        policy = self.config.dynamic_batching.default_queue_policy
        moved = parameter(self.config, configs.MOVED_POLICY_PARAMETER)
        return text_format.Parse(moved, type(policy)()) if moved else policy

    def queue_timeout_s(self, request: InferRequest) -> float | None:
        """The config's timeout applies to the gateway's queue, as it would have to Triton's."""
        policy = self._queue_policy
        timeouts_us = [policy.default_timeout_microseconds]
        if policy.allow_timeout_override and "timeout" in request.parameters:
            timeouts_us.append(request.parameters["timeout"].int64_param)
        timeout_us = min((each for each in timeouts_us if each > 0), default=0)
        return timeout_us / 1e6 if timeout_us and policy.timeout_action == policy.REJECT else None

    def capacity(self, max_in_flight: int | None = None) -> Capacity:
        instances = instance_count(self.config)
        if self.is_own_decoder:
            parallel = instances * LlmSettings.read(parameters(self.config)).max_running_requests
            limit = llm_in_flight(parallel)
        elif is_vllm(self.config) and (sequences := parameter(self.config, "max_num_seqs")).isdecimal():
            parallel = instances * max(int(sequences), 1)
            limit = llm_in_flight(parallel)
        elif self.decoupled:
            parallel = limit = _DECOUPLED_IN_FLIGHT
        else:
            rows = max(self.config.dynamic_batching.preferred_batch_size, default=self.config.max_batch_size)
            parallel = instances * (rows if self.merges_rows else 1)
            parallel = max([parallel, *(member.capacity().parallel_rows for member in self.members)])
            limit = batcher_in_flight(parallel) * max(1, len(self.members))
        tuned = parameter(self.config, IN_FLIGHT_PARAMETER)
        limit = max_in_flight or (int(tuned) if tuned.isdecimal() else 0) or limit
        return Capacity(limit, min(parallel, limit), self.decoupled, self.is_own_decoder)

    def checked_rows(self, request: InferRequest) -> int:
        """Refuses a wrong shape at once, as Triton would only after the wait. Returns the batch's rows."""
        rows = 1
        for tensor in request.inputs:
            if not (spec := self.inputs.get(tensor.name)):
                name = tensor.name
                raise Invalid(
                    f"the model '{self.name}' has no input {brief(name)}: {suggest(name, self.inputs)}"
                )
            if tensor.datatype != spec.datatype:
                raise Invalid(
                    f"the input '{tensor.name}' must be {spec.datatype}, not {brief(tensor.datatype)}"
                )
            if spec.is_shape_tensor:
                continue
            shape = tensor.shape
            if len(shape) != len(spec.dims) or any(
                size < 0 or wanted not in (-1, size) for size, wanted in zip(shape, spec.dims, strict=True)
            ):
                raise Invalid(
                    f"the input '{tensor.name}' must have the shape {list(spec.dims)}, not {shape[:9]}"
                )
            if self.batched:
                rows = shape[0]
        if self.batched and not 0 < rows <= self.config.max_batch_size:
            limit = self.config.max_batch_size
            raise Invalid(f"the batch size must be from 1 to {limit} for '{self.name}', not {rows}")
        return rows
