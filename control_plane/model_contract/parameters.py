"""The `parameters` of a model's config, as the engine reads them."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from control_plane.errors import BadInput, brief, suggest
from control_plane.model_contract.manifest import DecoderShape, Manifest
from control_plane.native_build import KERNELS
from control_plane.scheduling.steps.policies import DEFAULT_POLICY, POLICIES
from control_plane.scheduling.steps.step import StepLimits, slots_for
from control_plane.spec.units import parse_size_bytes

MEMORY_HEADROOM = 0.2
# The prefix cache keeps and finds whole blocks of this many tokens.
BLOCK_TOKENS = 16
_PREFIX_CACHE_CONTEXTS = 2
MAX_AUDIO_BYTES = 25 * 2**20


def whole_number(parameters: dict[str, str], key: str, default: int, low: int, high: int) -> int:
    written = parameters.get(key, str(default)).strip()
    if not written.isdecimal() or not low <= int(written) <= high:
        raise BadInput(
            f"the parameter {key} must be a whole number from {low} to {high}, not {brief(written)}"
        )
    return int(written)


def switch(parameters: dict[str, str], key: str, *, default: bool) -> bool:
    written = parameters.get(key, str(default)).strip().lower()
    if written not in ("true", "false"):
        raise BadInput(f"the parameter {key} must be true or false, not {brief(written)}")
    return written == "true"


def one_of(parameters: dict[str, str], key: str, default: str, choices: Collection[str]) -> str:
    if (written := parameters.get(key, default)) not in choices:
        raise BadInput(f"unknown {key} {brief(written)}: {suggest(written, choices)}")
    return written


def truncates(parameters: dict[str, str]) -> bool:
    return switch(parameters, "truncate", default=False)


def thread_count(parameters: dict[str, str]) -> int:
    """Under the name that Triton's own ONNX Runtime backend gives it. 0 means every core."""
    return whole_number(parameters, "intra_op_thread_count", 0, 0, 1024)


@dataclass(frozen=True)
class LlmSettings:
    policy: str
    max_running_requests: int
    step_token_budget: int
    max_context_tokens: int
    max_waiting_requests: int
    kv_cache_size: str
    prefix_cache_size: str
    preemption: bool
    runtime: str
    kernels: str

    @classmethod
    def read(cls, parameters: dict[str, str]) -> "LlmSettings":
        return cls(
            one_of(parameters, "policy", DEFAULT_POLICY, POLICIES),
            whole_number(parameters, "max_running_requests", 32, 1, 1024),
            whole_number(parameters, "step_token_budget", 512, 1, 16384),
            whole_number(parameters, "max_context_tokens", 4096, 2, 1 << 20),
            whole_number(parameters, "max_waiting_requests", 4096, 1, 1 << 20),
            parameters.get("kv_cache_size", "auto").strip().lower(),
            parameters.get("prefix_cache_size", "auto").strip().lower(),
            switch(parameters, "preemption", default=True),
            one_of(parameters, "runtime", "auto", ("auto", "native", "onnx")),
            one_of(parameters, "kernels", "auto", ("auto", *KERNELS)),
        )

    def context_tokens(self, manifest: Manifest) -> int:
        return min(self.max_context_tokens, manifest.max_tokens)

    def wanted_kv_tokens(self, shape: DecoderShape, context_tokens: int) -> int:
        if self.kv_cache_size == "auto":
            return self.max_running_requests * context_tokens
        tokens = _tokens_in("kv_cache_size", self.kv_cache_size, shape)
        if tokens < 2:
            raise BadInput(
                f"kv_cache_size {brief(self.kv_cache_size)} holds no request, since a token takes "
                f"{shape.kv_bytes_per_token} bytes: write it like 512MB, '4096 tokens' or 'auto'"
            )
        return tokens

    def prefix_cache_tokens(self, shape: DecoderShape, context_tokens: int) -> int:
        if self.prefix_cache_size == "auto":
            return _PREFIX_CACHE_CONTEXTS * context_tokens
        is_off = self.prefix_cache_size in ("0", "off")
        return 0 if is_off else _tokens_in("prefix_cache_size", self.prefix_cache_size, shape)

    def gpu_pool_bytes(self, shape: DecoderShape, context_tokens: int) -> int:
        """On a GPU a slot has its whole context from the start."""
        slot_bytes = shape.slot_tokens(context_tokens) * shape.kv_bytes_per_token
        return slots_for(self.max_running_requests) * slot_bytes

    def within(self, shape: DecoderShape, context_tokens: int, gpu_bytes: int) -> "LlmSettings":
        fitting = gpu_bytes * self.max_running_requests // self.gpu_pool_bytes(shape, context_tokens)
        return replace(self, max_running_requests=min(self.max_running_requests, fitting))

    def step_limits(self, kv_tokens: int, context_tokens: int, max_chunks: int) -> StepLimits:
        running, tokens = self.max_running_requests, self.step_token_budget
        return StepLimits(
            running, tokens, kv_tokens, max_chunks, min(context_tokens, kv_tokens), self.preemption
        )


def _tokens_in(key: str, size: str, shape: DecoderShape) -> int:
    if match := re.fullmatch(r"(\d+)\s*tokens", size):
        return int(match[1])
    try:
        return parse_size_bytes(size) // shape.kv_bytes_per_token
    except ValueError as error:
        raise BadInput(f"{key}: {error}, or as '4096 tokens' or 'auto'") from None
