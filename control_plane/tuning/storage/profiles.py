"""Finds the LLM profile that a user names: a bundled one, a tuned model's, or a file."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from control_plane.errors import BadInput, brief, suggest
from control_plane.load.schedule import LengthLimits
from control_plane.scheduling.steps.policies import DEFAULT_POLICY
from control_plane.triton.repository import DEFAULT_ROOT, PROFILE_PATH
from control_plane.tuning.kinds.llm.performance import LlmPerformance, StepSettings
from control_plane.tuning.kinds.opening import AnyPerformance
from control_plane.tuning.simulation.costs import Curve, StepCost
from control_plane.tuning.storage.stored import FORMAT, Profile

MAX_BYTES = 16 * 2**20


def _a100_7b() -> LlmPerformance:
    """An estimate for Mistral-7B in 16 bits, by its config, on one A100 SXM 80 GB, by its data sheet."""
    layers, hidden, kv_width, weights = 32, 4096, 1024, 7.11e9  # the weights that a step multiplies by
    memory_bytes, peak_flops, peak_bytes_per_s = 80 * 2**30, 312e12, 2039e9
    # Assumed: the shares of those peaks that kernels reach, and an engine's own time for a step.
    flops, attention_flops, bytes_per_s = 0.65 * peak_flops, 0.5 * peak_flops, 0.75 * peak_bytes_per_s
    overhead_s, context_tokens = 0.002, 32_768

    kv_bytes = 2 * layers * kv_width * 2
    reading_s, token_s = 2 * weights / bytes_per_s, 2 * weights / flops
    # A step takes the longer of reading the weights and multiplying by them.
    knots = (0.0, reading_s / token_s, float(context_tokens))
    curve = Curve(knots, tuple(overhead_s + max(reading_s, tokens * token_s) for tokens in knots))
    cost = StepCost(
        curve, 0.0, kv_bytes / bytes_per_s, 4 * layers * hidden / attention_flops, [1.0], overhead_s
    )
    kv_tokens = int((0.9 * memory_bytes - 2 * weights) / kv_bytes)
    base = StepSettings(DEFAULT_POLICY, 256, 2048)
    return LlmPerformance(
        LengthLimits(context_tokens, generates=True), base, kv_tokens, chunk_lanes=32, cost=cost
    )


BUNDLED_PROFILES: dict[str, Callable[[], LlmPerformance]] = {"a100-7b": _a100_7b}


@dataclass(frozen=True)
class NamedProfile:
    name: str
    model: str  # whose targets and workload apply
    performance: LlmPerformance
    is_estimate: bool


def find_profile(name: str, root: Path | None) -> NamedProfile:
    if bundled := BUNDLED_PROFILES.get(name.lower()):
        return NamedProfile(name.lower(), "chat", bundled(), is_estimate=True)
    tuned = {path.parents[1].name: path for path in (root or DEFAULT_ROOT).glob(f"*/{PROFILE_PATH}")}
    path = tuned.get(name) or Path(name)
    if not path.is_file():
        raise BadInput(
            f"--profile: {brief(name)} is no file, bundled profile or tuned model: "
            f"{suggest(name, [*BUNDLED_PROFILES, *tuned])}\n'headway tune' leaves a model's profile."
        )
    model = (path.match(PROFILE_PATH) and path.resolve().parent.parent.name) or "chat"
    if not isinstance(performance := read_performance(path), LlmPerformance):
        raise BadInput(f"{path} is not an LLM's profile of steps, which policies need: give that of 'chat'")
    return NamedProfile(name, model, performance, is_estimate=False)


def read_performance(path: Path) -> AnyPerformance:
    """It may come from any machine."""
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is larger than a profile's limit of {MAX_BYTES // 2**20} MB")
    try:
        document = json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
        if document["format"] > FORMAT:
            raise BadInput(f"{path} was written by a newer Headway: upgrade")
        performance = TypeAdapter(Profile).validate_python(document["content"]).performance
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(
            f"{path} is not a profile: give a <model>/{PROFILE_PATH} that 'headway tune' wrote"
        ) from None
    if not performance.is_sound:
        raise BadInput(f"{path} is damaged: its costs or limits make no sense; tune the model again")
    return performance


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
