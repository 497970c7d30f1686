"""The CPU memory of weights and KV caches."""

import contextlib
import mmap

from control_plane.errors import HeadwayError
from control_plane.machine import available_memory_bytes
from control_plane.model_contract.manifest import DecoderShape
from control_plane.model_contract.parameters import MEMORY_HEADROOM, LlmSettings
from control_plane.scheduling.steps.step import slots_for

# Faulting memory in again costs a short request a tenth of its time. So where no size was set and memory
# is to spare, this much of each request's is kept for the next.
_MAX_WARM_TOKENS = 256
# Linux's value, which Python's mmap module does not name before 3.13.
_MAP_NORESERVE = 0x4000


def reserve(size_bytes: int, *, huge_pages: bool) -> mmap.mmap:
    """It is committed only as it is touched."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    # Some kernels have no huge pages to turn on or off.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return memory


def kv_budget(
    settings: LlmSettings, shape: DecoderShape, context_tokens: int, slot_rounding_bytes: int, instances: int
) -> tuple[int, int]:
    """The tokens of the wanted cache that fit in an instance's share, and those that a slot may keep warm.

    Call it with the weights loaded, so that they are not counted as free.
    """
    slots = slots_for(settings.max_running_requests)
    usable_bytes = available_memory_bytes() // instances * (1 - MEMORY_HEADROOM) - slots * slot_rounding_bytes
    affordable = int(usable_bytes) // shape.kv_bytes_per_token
    kv_tokens = fitting_kv_tokens(settings, shape, context_tokens, affordable)
    spare_tokens = affordable - kv_tokens if settings.kv_cache_size == "auto" else 0
    return kv_tokens, min(_MAX_WARM_TOKENS, spare_tokens // slots)


def fitting_kv_tokens(
    settings: LlmSettings, shape: DecoderShape, context_tokens: int, affordable: int
) -> int:
    if affordable < 2:
        raise HeadwayError(
            "no memory is left for the KV cache: lower max_running_requests or max_context_tokens"
        )
    return min(settings.wanted_kv_tokens(shape, context_tokens), affordable)
