"""The KV cache: a slot for each request, in memory that is committed only as it is touched."""

import contextlib
import heapq
import math
import mmap
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from control_plane.gpus import GpuMemory, cuda, driver, use_gpu
from control_plane.model_contract.manifest import DecoderShape

# Linux's value, which Python's mmap module does not name before 3.13.
_MAP_NORESERVE = 0x4000


class Cache(Protocol):
    """One slot, as [tensors, kv_heads, tokens, head_size]. Only a range of tokens is ever picked."""

    def __getitem__(self, where: tuple[slice, slice, slice], /) -> NDArray[Any]: ...

    def __setitem__(self, where: tuple[slice, slice, slice], values: NDArray[Any], /) -> None: ...


class KvPool:
    """A tensor [slots, kv_heads, slot_tokens, head_size] for each layer's keys and values."""

    def __init__(self, shape: DecoderShape, slots: int, context_tokens: int) -> None:
        self.dtype = np.dtype(f"f{shape.kv_item_bytes}")
        self.tensors = 2 * shape.layers
        self.slot_shape = (shape.kv_heads, shape.slot_tokens(context_tokens), shape.head_size)
        self._slot_bytes = math.prod(self.slot_shape) * shape.kv_item_bytes
        self._offsets = [tensor * slots * self._slot_bytes for tensor in range(self.tensors)]
        self._start = self._allocate(self.tensors * slots * self._slot_bytes)
        self._free = list(range(slots))

    def addresses(self, slot: int) -> list[int]:
        start = self._start + slot * self._slot_bytes
        return [start + offset for offset in self._offsets]

    def view(self, slot: int) -> Cache:
        return self._values[:, slot]

    def take(self) -> int:
        """The lowest free slot, which keeps the span of busy slots short."""
        return heapq.heappop(self._free)

    def give_back(self, slot: int, *, keep_pages: bool = False) -> None:
        if not keep_pages:
            self._drop_pages(slot)
        heapq.heappush(self._free, slot)

    def _allocate(self, size_bytes: int) -> int:
        self._memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        # A huge page would commit 2 MB for a head's first token. Some kernels have none to turn off.
        with contextlib.suppress(OSError):
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._values = np.frombuffer(self._memory, self.dtype).reshape(self.tensors, -1, *self.slot_shape)
        return int(self._values.ctypes.data)

    def _drop_pages(self, slot: int) -> None:
        for offset in self._offsets:
            self._memory.madvise(mmap.MADV_DONTNEED, offset + slot * self._slot_bytes, self._slot_bytes)


class GpuKvPool(KvPool):
    def __init__(self, shape: DecoderShape, slots: int, context_tokens: int, gpu: int) -> None:
        self._gpu, self._slots = gpu, slots
        super().__init__(shape, slots, context_tokens)

    def _allocate(self, size_bytes: int) -> int:
        self._gpu_memory = GpuMemory(self._gpu, size_bytes)
        return self._gpu_memory.address

    def _drop_pages(self, slot: int) -> None:
        return

    def view(self, slot: int) -> Cache:
        return _Slot(self, slot)

    def copy(self, slot: int, first_token: int, values: NDArray[Any], *, to_gpu: bool) -> None:
        """`values` is contiguous, and [tensors, kv_heads, tokens, head_size]."""
        tensors, heads, tokens, head_size = values.shape
        token_bytes, kinds = head_size * values.itemsize, driver().CUmemorytype
        on_gpu, on_host = ("dst", "src") if to_gpu else ("src", "dst")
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


class _Slot:
    def __init__(self, pool: GpuKvPool, slot: int) -> None:
        self._pool, self._slot = pool, slot

    def __getitem__(self, where: tuple[slice, slice, slice]) -> NDArray[Any]:
        (heads, _, head_size), tokens = self._pool.slot_shape, where[2]
        values = np.empty(
            (self._pool.tensors, heads, tokens.stop - tokens.start, head_size), self._pool.dtype
        )
        self._pool.copy(self._slot, tokens.start, values, to_gpu=False)
        return values

    def __setitem__(self, where: tuple[slice, slice, slice], values: NDArray[Any]) -> None:
        self._pool.copy(self._slot, where[2].start, values, to_gpu=True)
