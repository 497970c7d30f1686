"""ONNX Runtime's KV cache: a contiguous slot for each request."""

import heapq
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from control_plane.engine.runtimes.memory import reserve
from control_plane.gpus import GpuMemory, cuda, driver, use_gpu
from control_plane.model_contract.manifest import DecoderShape


class KvPool:
    """A tensor [slots, kv_heads, slot_tokens, head_size] for each layer's keys and values.

    Its memory is committed only as it is touched.
    """

    def __init__(self, shape: DecoderShape, slots: int, context_tokens: int) -> None:
        self.dtype = np.dtype(f"f{shape.kv_item_bytes}")
        self.slot_shape = (shape.kv_heads, shape.slot_tokens(context_tokens), shape.head_size)
        self._slot_bytes = math.prod(self.slot_shape) * shape.kv_item_bytes
        self._offsets = [tensor * slots * self._slot_bytes for tensor in range(2 * shape.layers)]
        self._start = self._allocate(len(self._offsets) * slots * self._slot_bytes)
        self._free = list(range(slots))

    def addresses(self, slot: int) -> list[int]:
        start = self._start + slot * self._slot_bytes
        return [start + offset for offset in self._offsets]

    def take(self) -> int:
        """The lowest free slot, which keeps the span of busy slots short."""
        return heapq.heappop(self._free)

    def give_back(self, slot: int, *, keep_pages: bool = False) -> None:
        if not keep_pages:
            self._drop_pages(slot)
        heapq.heappush(self._free, slot)

    def copy(self, slot: int, first_token: int, values: NDArray[Any], *, into_slot: bool) -> None:
        """To or from `values`, which is contiguous, and [tensors, kv_heads, tokens, head_size]."""
        pooled = self._values[:, slot, :, first_token : first_token + values.shape[2]]
        target, source = (pooled, values) if into_slot else (values, pooled)
        target[...] = source

    def _allocate(self, size_bytes: int) -> int:
        # A huge page would commit 2 MB for a head's first token.
        self._memory = reserve(size_bytes, huge_pages=False)
        shape = len(self._offsets), -1, *self.slot_shape
        self._values = np.frombuffer(self._memory, self.dtype).reshape(shape)
        return int(self._values.ctypes.data)

    def _drop_pages(self, slot: int) -> None:
        for offset in self._offsets:
            self._memory.madvise(mmap.MADV_DONTNEED, offset + slot * self._slot_bytes, self._slot_bytes)


class GpuKvPool(KvPool):
    """Every slot is allocated whole from the start."""

    def __init__(self, shape: DecoderShape, slots: int, context_tokens: int, gpu: int) -> None:
        self._gpu, self._slots = gpu, slots
        super().__init__(shape, slots, context_tokens)

    def copy(self, slot: int, first_token: int, values: NDArray[Any], *, into_slot: bool) -> None:
        tensors, heads, tokens, head_size = values.shape
        token_bytes, kinds = head_size * values.itemsize, driver().CUmemorytype
        on_gpu, on_host = ("dst", "src") if into_slot else ("src", "dst")
        fields = {
            "WidthInBytes": tokens * token_bytes,
            "Height": heads,
            "Depth": tensors,
            f"{on_gpu}MemoryType": kinds.CU_MEMORYTYPE_DEVICE,
            f"{on_gpu}Device": self.addresses(slot)[0] + first_token * token_bytes,
            f"{on_gpu}Pitch": self.slot_shape[1] * token_bytes,
            f"{on_gpu}Height": self._slots * heads,
            f"{on_host}MemoryType": kinds.CU_MEMORYTYPE_HOST,
            f"{on_host}Host": values.ctypes.data,
            f"{on_host}Pitch": tokens * token_bytes,
            f"{on_host}Height": heads,
        }
        described = driver().CUDA_MEMCPY3D()
        for name, value in fields.items():
            setattr(described, name, value)
        use_gpu(self._gpu)
        cuda("cuMemcpy3D", described)
        # ONNX Runtime's own stream would not wait for it.
        cuda("cuCtxSynchronize")

    def _allocate(self, size_bytes: int) -> int:
        self._gpu_memory = GpuMemory(self._gpu, size_bytes)
        return self._gpu_memory.address

    def _drop_pages(self, slot: int) -> None:
        return
