"""What a server has done, by its own statistics. The difference of two readings covers the time between."""

import time
from collections import Counter
from dataclasses import dataclass

from control_plane.triton.connection import Triton


@dataclass(frozen=True)
class Activity:
    """Of one model, over all its versions."""

    batches: Counter[int]  # by size
    busy_ns: Counter[int]  # by size
    requests: int
    queue_ns: int
    compute_ns: int

    @classmethod
    def read(cls, triton: Triton, model: str) -> "Activity":
        batches: Counter[int] = Counter()
        busy_ns: Counter[int] = Counter()
        requests = queue_ns = compute_ns = 0
        for version in triton.statistics(model):
            for each in version.batch_stats:
                batches[each.batch_size] += each.compute_infer.count
                busy_ns[each.batch_size] += (
                    each.compute_input.ns + each.compute_infer.ns + each.compute_output.ns
                )
            totals = version.inference_stats
            requests += totals.success.count
            queue_ns += totals.queue.ns
            compute_ns += totals.compute_input.ns + totals.compute_infer.ns + totals.compute_output.ns
        return cls(batches, busy_ns, requests, queue_ns, compute_ns)

    def __sub__(self, earlier: "Activity") -> "Activity":
        return Activity(
            self.batches - earlier.batches,
            self.busy_ns - earlier.busy_ns,
            self.requests - earlier.requests,
            self.queue_ns - earlier.queue_ns,
            self.compute_ns - earlier.compute_ns,
        )

    @property
    def busy_s(self) -> float:
        return self.busy_ns.total() / 1e9


def is_taking_traffic(address: str, watch_s: float = 0.5) -> bool:
    before = inference_count(address)
    time.sleep(watch_s)
    return inference_count(address) != before


def inference_count(address: str) -> int:
    """Of all the server's models."""
    triton = Triton(address)
    with triton.connect():
        return sum(
            each.inference_stats.success.count + each.inference_stats.fail.count
            for each in triton.statistics()
        )
