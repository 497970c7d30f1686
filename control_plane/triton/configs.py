"""Reads and writes Triton's model configs."""

import enum
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from control_plane.errors import BadInput

# The generated class carries no type information.
ModelConfig = Any
CONFIG_FILE = "config.pbtxt"
MAX_CONFIG_BYTES = 1_000_000


class Engine(enum.Enum):
    """Which of Headway's engines runs a model, as its `engine` parameter says."""

    DECODER = "decoder"
    EMBEDDER = "embedder"
    RERANKER = "reranker"
    TRANSCRIBER = "transcriber"
    IMAGE_CLASSIFIER = "image_classifier"


# These are Python models that call the plain ONNX model named by their `encoder` parameter.
ENCODER_CALLERS = frozenset((Engine.EMBEDDER, Engine.RERANKER, Engine.TRANSCRIBER))


def parse_config(text: str, source: object) -> ModelConfig:
    try:
        return text_format.Parse(text, model_config_pb2.ModelConfig())
    except text_format.ParseError as error:
        raise BadInput(f"{source}: not a valid model config: {str(error)[:300]}") from None


def read_config(path: Path) -> ModelConfig:
    return parse_config(path.read_text(encoding="utf-8-sig", errors="replace"), path)


def copy_of(config: ModelConfig) -> ModelConfig:
    copy = type(config)()
    copy.CopyFrom(config)
    return copy


def uncached(config: ModelConfig) -> ModelConfig:
    """For measuring: inputs may repeat, and a cache hit would flatter the model."""
    if not config.response_cache.enable:
        return config
    copy = copy_of(config)
    copy.ClearField("response_cache")
    return copy


def config_text(config: ModelConfig) -> str:
    return text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)


def config_json(config: ModelConfig) -> str:
    return json_format.MessageToJson(config, preserving_proto_field_name=True)


def parameters(config: ModelConfig) -> dict[str, str]:
    return {key: value.string_value for key, value in config.parameters.items()}


def parameter(config: ModelConfig, key: str) -> str:
    # Indexing a protobuf map would add the key.
    return str(config.parameters[key].string_value) if key in config.parameters else ""


def set_parameters(config: ModelConfig, **values: object) -> None:
    for key, value in values.items():
        config.parameters[key].string_value = str(value)


def engine_of(config: ModelConfig) -> Engine | None:
    return next((engine for engine in Engine if engine.value == parameter(config, "engine")), None)


def is_vllm(config: ModelConfig) -> bool:
    return bool(config.backend == "vllm") or has_vllm_wrapper(config)


def has_vllm_wrapper(config: ModelConfig) -> bool:
    return parameter(config, "wrapper") == "vllm"


def use_vllm_wrapper(config: ModelConfig) -> None:
    """Triton runs a model's own model.py only under the Python backend."""
    config.backend = "python"
    config.ClearField("runtime")


def instance_count(config: ModelConfig) -> int:
    """A group has its count on each of its GPUs, which Triton lists in a config that it has loaded."""
    return sum((group.count or 1) * (len(group.gpus) or 1) for group in config.instance_group) or 1


def set_instance_count(config: ModelConfig, count: int) -> None:
    if not config.instance_group:
        config.instance_group.add(kind=model_config_pb2.ModelInstanceGroup.KIND_CPU)
    del config.instance_group[1:]
    config.instance_group[0].count = count


# With priority levels or a queue policy, Triton's batcher can sleep while work is queued.
MOVED_POLICY_PARAMETER = "gateway_queue_policy"
# The tuner sets it where it emits priority levels, which it does only after a burst test.
BURST_SAFE_PARAMETER = "tuned_burst_safe"


def follows_classes(config: ModelConfig) -> bool:
    """Whether a class's priority is to be passed on as Triton's."""
    return bool(parameter(config, BURST_SAFE_PARAMETER))


def allows_priority_levels(config: ModelConfig) -> bool:
    """Beside `preserve_ordering`, Triton refuses a second level, and a timeout whose action is DELAY."""
    return not config.dynamic_batching.preserve_ordering


def may_stall(config: ModelConfig) -> bool:
    batching = config.dynamic_batching
    policy = batching.default_queue_policy
    return not follows_classes(config) and bool(
        batching.priority_levels
        or policy.max_queue_size
        or policy.default_timeout_microseconds
        or policy.allow_timeout_override
    )


def moved_to_gateway(config: ModelConfig) -> ModelConfig:
    """A config that cannot stall, and that tells the gateway which policy to apply in Triton's place."""
    if not may_stall(config):
        return config
    moved = copy_of(config)
    set_parameters(
        moved, **{MOVED_POLICY_PARAMETER: config_text(config.dynamic_batching.default_queue_policy)}
    )
    for field in (
        "priority_levels",
        "default_priority_level",
        "default_queue_policy",
        "priority_queue_policy",
    ):
        moved.dynamic_batching.ClearField(field)
    return moved
