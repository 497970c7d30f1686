"""A GPU's memory and utilization during a run, from Triton's metrics."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from control_plane.triton.metrics import read_page, samples

HEADROOM = 0.2
# Triton itself reads the GPUs every two seconds.
_EVERY_S = 1.0


@dataclass(frozen=True)
class GpuUse:
    """Of the fullest GPU at its fullest, and of the busiest on average."""

    memory_used_bytes: int
    memory_total_bytes: int
    utilization: float

    @property
    def memory_share(self) -> float:
        return self.memory_used_bytes / self.memory_total_bytes

    @property
    def lacks_headroom(self) -> bool:
        return self.memory_share > 1 - HEADROOM


def gpu_use(pages: list[str]) -> GpuUse | None:
    """None for a server without a GPU."""
    seen: dict[str, dict[str, list[float]]] = {}
    for page in pages:
        for sample in samples(page, ("nv_gpu_memory_", "nv_gpu_utilization")):
            gpu = seen.setdefault(sample.labels.get("gpu_uuid", ""), {})
            gpu.setdefault(sample.name, []).append(sample.value)
    memories = [
        (max(gpu.get("nv_gpu_memory_used_bytes", [0])), total)
        for gpu in seen.values()
        if (total := max(gpu.get("nv_gpu_memory_total_bytes", [0])))
    ]
    if not memories:
        return None
    used, total = max(memories, key=lambda pair: pair[0] / pair[1])
    utilization = max(fmean(gpu.get("nv_gpu_utilization", [0])) for gpu in seen.values())
    return GpuUse(int(used), int(total), utilization)


@contextlib.contextmanager
def watching(metrics_url: str | None) -> Iterator[list[str]]:
    """Yields the pages that are read meanwhile. A server without a GPU is asked only once."""
    pages: list[str] = []
    stop = threading.Event()

    def read() -> None:
        with contextlib.suppress(OSError):
            if metrics_url and "nv_gpu_memory_total_bytes{" in read_page(metrics_url):
                while not stop.wait(_EVERY_S):
                    pages.append(read_page(metrics_url))
                pages.append(read_page(metrics_url))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        yield pages
    finally:
        stop.set()
        reader.join()
