"""The KV cache: a slot for each request, in memory that is committed only as it is touched."""

import contextlib
import heapq
import mmap

import numpy as np
from numpy.typing import NDArray

from control_plane.engine.manifest import DecoderShape

# Linux's value, which Python's mmap module does not name before 3.13.
_MAP_NORESERVE = 0x4000


class KvPool:
    """A float32 tensor [slots, kv_heads, slot_tokens, head_size] for each layer's keys and values."""

    def __init__(self, shape: DecoderShape, slots: int, context_tokens: int) -> None:
        # Whole pages to a head, so that a slot can be handed back without touching its neighbours.
        # One token is spare, because an idle lane must have room for its padding.
        alignment = mmap.PAGESIZE // int(np.gcd(mmap.PAGESIZE, shape.head_size * 4))
        slot_tokens = -(-(context_tokens + 1) // alignment) * alignment
        self.slot_shape = (shape.kv_heads, slot_tokens, shape.head_size)
        self._slot_bytes = shape.kv_heads * slot_tokens * shape.head_size * 4
        self._offsets = [tensor * slots * self._slot_bytes for tensor in range(2 * shape.layers)]
        self._memory = self._map(len(self._offsets) * slots * self._slot_bytes)
        self._values = np.frombuffer(self._memory, np.float32).reshape(-1, slots, *self.slot_shape)
        self._free = list(range(slots))

    @staticmethod
    def rounding_bytes_per_slot(shape: DecoderShape) -> int:
        """What a slot can hold beyond its tokens: the rest of each head's last page."""
        return 2 * shape.layers * shape.kv_heads * mmap.PAGESIZE

    @staticmethod
    def _map(size_bytes: int) -> mmap.mmap:
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        # A huge page would commit 2 MB for a head's first token. Some kernels have none to turn off.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return memory

    def addresses(self, slot: int) -> list[int]:
        start = self._values.ctypes.data + slot * self._slot_bytes
        return [start + offset for offset in self._offsets]

    def view(self, slot: int) -> NDArray[np.float32]:
        return self._values[:, slot]

    def take(self) -> int:
        """The lowest free slot, which keeps the span of busy slots short."""
        return heapq.heappop(self._free)

    def give_back(self, slot: int, *, keep_pages: bool = False) -> None:
        for offset in () if keep_pages else self._offsets:
            self._memory.madvise(mmap.MADV_DONTNEED, offset + slot * self._slot_bytes, self._slot_bytes)
        heapq.heappush(self._free, slot)
