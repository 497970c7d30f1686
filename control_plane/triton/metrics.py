"""What a server reports of itself: its metrics page, and its statistics over gRPC."""

import re
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from control_plane.triton.connection import Triton

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_MAX_PAGE_BYTES = 64 * 2**20
_LINE = re.compile(
    r"(#.*|[a-zA-Z_:][\w:]*(\{.*\})? [-+]?([\d.]+(e[-+]?\d+)?|inf|nan)( -?\d+)?)?", re.IGNORECASE
)


def read_page(url: str, timeout_s: float = 5) -> str:
    """Raises an `OSError` for anything but a whole page."""
    try:
        with _DIRECT.open(url, timeout=timeout_s) as response:
            content, lacking = response.read(_MAX_PAGE_BYTES + 1), response.length
        page = str(content.decode())
    except (HTTPException, ValueError) as error:
        raise OSError(f"the page is broken: {type(error).__name__}") from None
    if len(content) > _MAX_PAGE_BYTES:
        raise OSError(f"the page is larger than the limit of {_MAX_PAGE_BYTES >> 20} MB")
    if lacking or (page and not page.endswith("\n")):
        raise OSError("the page is cut short")
    if not all(map(_LINE.fullmatch, page.split("\n"))):
        raise OSError("the page is not in Prometheus's format")
    return page


def samples(page: str, prefix: str | tuple[str, ...]) -> Iterator[Sample]:
    """Parsing is slow, so only the lines that begin so are read."""
    lines = "\n".join(line for line in page.splitlines() if line.startswith(prefix))
    return (sample for family in text_string_to_metric_families(lines) for sample in family.samples)


def model_metrics(url: str, model: str) -> dict[str, float]:
    """Each metric of a model, summed over its other labels."""
    totals: dict[str, float] = {}
    for sample in samples(read_page(url), ("nv_", "headway_")):
        if sample.labels.get("model") == model:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def free_memory_bytes(page: str, gpu_headroom: float = 0) -> dict[str, int]:
    """By "cpu" and "gpu", where the page says. Of several GPUs, the fullest, less that share of its whole."""
    values = {
        (sample.name, sample.labels.get("gpu_uuid")): sample.value
        for sample in samples(page, ("nv_cpu_memory", "nv_gpu_memory"))
    }
    free: dict[str, int] = {}
    for (name, gpu), total in values.items():
        if name.endswith("_total_bytes") and total:
            usable = total * (1 - gpu_headroom) if name.startswith("nv_gpu") else total
            left = max(0, int(usable - values.get((name.replace("total", "used"), gpu), 0)))
            free[name[3:6]] = min(left, free.get(name[3:6], left))
    return free


def merged_pages(pages: dict[str, str]) -> str:
    """One page from each replica's, with a label that says whose each sample is."""
    families: dict[str, dict[str, None]] = {}
    for replica, page in pages.items():
        lines: dict[str, None] = {}
        for line in page.splitlines():
            if heading := re.match(r"# (?:HELP|TYPE) (\S+)", line):
                lines = families.setdefault(heading[1], {})
                lines[line] = None
            elif sample := re.fullmatch(r"([\w:]+)(?:\{(.*)\})? (\S+)", line):
                labels = ",".join(filter(None, [f'replica="{replica}"', sample[2]]))
                lines[f"{sample[1]}{{{labels}}} {sample[3]}"] = None
    return "".join(f"{line}\n" for lines in families.values() for line in lines)


@dataclass(frozen=True)
class Activity:
    """Of one model, over all its versions. The difference of two readings covers the time between."""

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
            for stats in version.batch_stats:
                batches[stats.batch_size] += stats.compute_infer.count
                busy_ns[stats.batch_size] += _compute_ns(stats)
            totals = version.inference_stats
            requests += totals.success.count
            queue_ns += totals.queue.ns
            compute_ns += _compute_ns(totals)
        return cls(batches, busy_ns, requests, queue_ns, compute_ns)

    def __sub__(self, earlier: "Activity") -> "Activity":
        return Activity(**{name: now - getattr(earlier, name) for name, now in vars(self).items()})

    @property
    def busy_s(self) -> float:
        return self.busy_ns.total() / 1e9


def _compute_ns(stats: Any) -> int:
    return int(stats.compute_input.ns + stats.compute_infer.ns + stats.compute_output.ns)


def is_taking_traffic(address: str, watch_s: float = 0.5) -> bool:
    def answers() -> int:
        totals = (version.inference_stats for version in triton.statistics())
        return sum(total.success.count + total.fail.count for total in totals)

    with (triton := Triton(address)).connect():
        before = answers()
        time.sleep(watch_s)
        return answers() != before
