"""Profiles of hardware that is not at hand. Each is an estimate from published figures, not a measurement."""

from collections.abc import Callable

from control_plane.load.schedule import LengthLimits
from control_plane.scheduling.steps.policies import DEFAULT_POLICY
from control_plane.tuning.kinds.llm.performance import LlmPerformance, StepSettings
from control_plane.tuning.simulation.costs import Curve, StepCost


def _a100_7b() -> LlmPerformance:
    """Mistral-7B in 16 bits, by its config, on one A100 SXM 80 GB, by NVIDIA's data sheet."""
    layers, hidden, kv_width, weights = 32, 4096, 1024, 7.11e9  # the weights that a step multiplies by
    memory_bytes, peak_flops, peak_bytes_a_second = 80 * 2**30, 312e12, 2039e9
    # Assumed: the shares of those peaks that kernels reach, and an engine's own time for a step.
    flops, attention_flops, bytes_a_second = 0.65 * peak_flops, 0.5 * peak_flops, 0.75 * peak_bytes_a_second
    overhead_s, context_tokens = 0.002, 32_768

    kv_bytes = 2 * layers * kv_width * 2
    reading_s, token_s = 2 * weights / bytes_a_second, 2 * weights / flops
    # A step takes the longer of reading the weights and multiplying by them.
    knots = (0.0, reading_s / token_s, float(context_tokens))
    curve = Curve(knots, tuple(overhead_s + max(reading_s, tokens * token_s) for tokens in knots))
    cost = StepCost(
        curve, 0.0, kv_bytes / bytes_a_second, 4 * layers * hidden / attention_flops, [1.0], overhead_s
    )
    kv_tokens = int((0.9 * memory_bytes - 2 * weights) / kv_bytes)
    base = StepSettings(DEFAULT_POLICY, 256, 2048)
    return LlmPerformance(
        LengthLimits(context_tokens, generates=True), base, kv_tokens, chunk_lanes=32, cost=cost
    )


BUNDLED_PROFILES: dict[str, Callable[[], LlmPerformance]] = {"a100-7b": _a100_7b}
