"""Reads a model's capabilities from its config in Triton."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from control_plane.gateway.upstreams.upstream import ModelInfo, Task, TensorSpec
from control_plane.model_contract.parameters import LlmSettings
from control_plane.scheduling.admission.queue import batcher_in_flight, llm_in_flight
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

# A decoupled model queues inside itself, where its config says nothing. This is vLLM's default cap.
_DECOUPLED_IN_FLIGHT = 256
# An LLM is known by the tensors of Triton's vLLM backend.
_LLM_INPUTS = {"text_input", "sampling_parameters", "stream"}
_TASK_TENSORS = {
    Task.EMBED: ({"text"}, "embedding"),
    Task.RERANK: ({"query", "document"}, "score"),
    Task.TRANSCRIBE: ({"audio"}, "text"),
}


def model_info(
    name: str, config: ModelConfig, versions: tuple[str, ...], members: Sequence[ModelInfo] = ()
) -> ModelInfo:
    """`members` are an ensemble's."""
    streams = config.model_transaction_policy.decoupled or any(member.streams for member in members)
    holders = [member.state_holder for member in members if member.state_holder]
    holders += [name] * config.HasField("sequence_batching")
    has_batcher = config.HasField("dynamic_batching") or holders or any(member.batches for member in members)
    batches = bool(config.max_batch_size and has_batcher)
    preferred_rows = max(config.dynamic_batching.preferred_batch_size, default=config.max_batch_size) or 1
    batch_rows = min([preferred_rows, *(member.batch_rows for member in members if member.batches)])
    can_merge = not (streams or holders) and _takes_plain_rows(config) and all(m.can_merge for m in members)
    inputs, outputs = _inputs(config), {output.name for output in config.output}
    tasks = {task for task, (ins, out) in _TASK_TENSORS.items() if ins <= inputs.keys() and out in outputs}
    tasks |= {Task.GENERATE} if streams and inputs.keys() >= _LLM_INPUTS else set()
    needs = [need for member in members for need in (member.name, *member.needs)]
    facts = (
        [config.SerializeToString(deterministic=True), versions],
        [member.fingerprint for member in members],
    )
    idle_s = (config.sequence_batching.max_sequence_idle_microseconds or 1_000_000) / 1e6
    # The config's timeout applies to the gateway's queue, as it would have to Triton's.
    policy = config.dynamic_batching.default_queue_policy
    if moved := parameter(config, configs.MOVED_POLICY_PARAMETER):
        policy = text_format.Parse(moved, type(policy)())
    rejects = policy.timeout_action == policy.REJECT
    info = ModelInfo(
        name,
        config,
        versions,
        hashlib.sha256(repr(facts).encode()).hexdigest()[:16],
        frozenset(tasks),
        inputs,
        *_parallel_and_limit(config, members, preferred_rows if batches else 1, streams=streams),
        streams=streams,
        batches=batches,
        max_rows=config.max_batch_size,
        batch_rows=batch_rows,
        can_merge=can_merge,
        safe_merge_rows=_safe_merge_rows(config, versions) if batches else 0,
        may_stall=configs.may_stall(config),
        needs=tuple(filter(None, dict.fromkeys([*needs, parameter(config, "encoder")]))),
        encoder=parameter(config, "encoder"),
        state_holder=holders[0] if holders else "",
        sequence_idle_s=max([idle_s, *(member.sequence_idle_s for member in members)]),
        queue_timeout_s=policy.default_timeout_microseconds / 1e6 if rejects else None,
        allows_timeout_override=rejects and policy.allow_timeout_override,
        needs_max_tokens=is_vllm(config),
        hints="priority" if configs.follows_classes(config) else "",
    )
    if engine_of(config) is Engine.DECODER:
        settings = LlmSettings.read(parameters(config))
        return replace(
            info,
            adjustable={
                "step_token_budget": settings.step_token_budget,
                "max_running_requests": settings.max_running_requests,
            },
            max_context_tokens=settings.max_context_tokens,
            preempts=True,
            has_known_options=True,
            marks_last_response=True,
            cancels_by_name=True,
            hints="all",
        )
    if info.generates and has_vllm_wrapper(config) and config.backend == "python":
        info = replace(info, hints="headway_priority")
    if is_vllm(config) and (context_tokens := parameter(config, "max_context_tokens")).isdecimal():
        info = replace(info, max_context_tokens=int(context_tokens))
    return info


def _takes_plain_rows(config: ModelConfig) -> bool:
    """With ragged inputs, and the tensors that describe them, a model sees where each request ends."""
    is_ragged = (
        config.batch_input or config.batch_output or any(one.allow_ragged_batch for one in config.input)
    )
    has_shapes = any(tensor.is_shape_tensor for tensor in (*config.input, *config.output))
    return config.max_batch_size > 1 and not (is_ragged or has_shapes)


def _safe_merge_rows(config: ModelConfig, versions: tuple[str, ...]) -> int:
    # Triton's cache knows a request by all its rows.
    if config.response_cache.enable:
        return 0
    if engine_of(config):
        return int(config.max_batch_size)
    rows, probed = parameter(config, "tuned_merge_rows"), parameter(config, "tuned_merge_versions").split(",")
    return min(int(rows), config.max_batch_size) if rows.isdecimal() and {*versions} <= {*probed} else 0


def _inputs(config: ModelConfig) -> dict[str, TensorSpec]:
    batch = (-1,) if config.max_batch_size else ()
    return {
        tensor.name: TensorSpec(
            model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_").replace("STRING", "BYTES"),
            (*batch, *tensor.dims),
            tensor.is_shape_tensor,
        )
        for tensor in config.input
    }


def _parallel_and_limit(
    config: ModelConfig, members: Sequence[ModelInfo], rows: int, *, streams: bool
) -> tuple[int, int]:
    instances = instance_count(config)
    if engine_of(config) is Engine.DECODER:
        parallel = instances * LlmSettings.read(parameters(config)).max_running_requests
        limit = llm_in_flight(parallel)
    elif is_vllm(config) and (sequences := parameter(config, "max_num_seqs")).isdecimal():
        parallel = instances * max(int(sequences), 1)
        limit = llm_in_flight(parallel)
    elif streams:
        parallel = limit = _DECOUPLED_IN_FLIGHT
    else:
        parallel = max([instances * rows, *(member.capacity().parallel_rows for member in members)])
        limit = batcher_in_flight(parallel) * max(1, len(members))
    tuned = parameter(config, "max_in_flight")
    return parallel, (int(tuned) if tuned.isdecimal() else 0) or limit
