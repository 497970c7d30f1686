"""The native KV cache: pages of BLOCK_TOKENS tokens, which requests and the prefix cache share."""

import heapq
import mmap

import numpy as np

from control_plane.engine.runtimes.memory import reserve


class PagePool:
    def __init__(self, page_bytes: int, pages: int, warm_pages: int) -> None:
        """The first `warm_pages` keep their memory when they are free."""
        self._page_bytes, self._pages, self._warm_pages = page_bytes, pages, warm_pages
        self._memory = reserve(pages * page_bytes, huge_pages=True)
        self.address = int(np.frombuffer(self._memory, np.uint8).ctypes.data)
        self._free: list[int] = []
        self._ever_taken = 0

    @property
    def used_pages(self) -> int:
        return self._ever_taken - len(self._free)

    def take(self) -> "Page":
        """The lowest that is free, which keeps the memory in use together."""
        if self._free:
            return Page(self, heapq.heappop(self._free))
        if self._ever_taken == self._pages:
            raise MemoryError("the KV cache has no free page")
        self._ever_taken += 1
        return Page(self, self._ever_taken - 1)

    def give_back(self, number: int) -> None:
        heapq.heappush(self._free, number)
        start, end = number * self._page_bytes, (number + 1) * self._page_bytes
        # Not the parts of the system's pages that it shares with its neighbours.
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if number >= self._warm_pages and start < end:
            self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)


class Page:
    """Goes back to its pool with the last reference to it. Only full ones are shared, so none is copied."""

    __slots__ = ("_pool", "number")

    def __init__(self, pool: PagePool, number: int) -> None:
        self._pool, self.number = pool, number

    def __del__(self) -> None:
        self._pool.give_back(self.number)
