"""The KV cache on a GPU, where every slot is allocated whole from the start."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from control_plane.engine.kv_pool import Cache, KvPool
from control_plane.gpus import GpuMemory, cuda, driver, use_gpu
from control_plane.model_contract.manifest import DecoderShape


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
