"""Triton's priority levels and queue policy, with which its batcher can sleep while work is queued."""

from control_plane.triton.configs import ModelConfig, config_text, copy_of, parameter, set_parameters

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
