import ctypes

import psutil
import pytest

from control_plane.engine.runtimes.native.pages import PagePool


def test_a_page_is_freed_with_its_last_reference_and_the_lowest_is_taken_first():
    pool = PagePool(4096, 3, 0)
    pages = [pool.take() for _ in range(3)]
    shared = pages[1]
    with pytest.raises(MemoryError):
        pool.take()
    pages.clear()
    pages += pool.take(), pool.take()
    assert (shared.number, [page.number for page in pages]) == (1, [0, 2])


def test_memory_is_returned_but_for_the_warm_pages_and_neighbours_keep_their_bytes():
    def resident_mb():
        return psutil.Process().memory_info().rss / 1e6

    before, page_bytes = resident_mb(), 10_000_100
    pool = PagePool(page_bytes, 1000, 2)
    pages = [pool.take() for _ in range(20)]
    ctypes.memset(pool.address, 1, 20 * page_bytes)
    assert resident_mb() - before > 180
    pages[:] = [pages[9]]
    assert 20 < resident_mb() - before < 50
    assert set(ctypes.string_at(pool.address + 9 * page_bytes, page_bytes)) == {1}
