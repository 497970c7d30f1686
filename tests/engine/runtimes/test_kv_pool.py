import ctypes

import psutil

from control_plane.engine.runtimes.kv_pool import KvPool
from control_plane.model_contract.manifest import DecoderShape


def test_pool_memory_is_committed_as_touched_and_returned():
    def resident_mb():
        return psutil.Process().memory_info().rss / 1e6

    before = resident_mb()
    pool = KvPool(DecoderShape(4, 8, 128, 10, 1, []), slots=64, context_tokens=4096)  # 8.6 GB in all
    slot = pool.take()
    assert resident_mb() - before < 20
    for address in pool.addresses(slot):
        ctypes.memset(address, 1, 8 * 4096 * 128 * 4)
    assert resident_mb() - before > 120
    pool.give_back(slot)
    assert resident_mb() - before < 20
