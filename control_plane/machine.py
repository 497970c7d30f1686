"""What this process may really use, with cgroup limits applied."""

import math
import os
import platform
import re
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from control_plane.gpus import gpus

# Limit, usage and reclaimable cache, as cgroup v2 and v1 name them.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_memory_bytes(root: Path = Path("/")) -> int:
    available = _field(_read(root / "proc/meminfo"), "MemAvailable") * 1024
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, cache_field in _MEMORY_FILES:
            limit, usage = _read(group / limit_file), _read(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                reclaimable = _field(_read(group / "memory.stat"), cache_field)
                available = min(available, int(limit) - int(usage) + reclaimable)
    return max(available, 0)


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def describe_hardware() -> str:
    name = re.search(r"^model name\s*:\s*(.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    cards = [f"{count} × {card}" for card, count in Counter(gpu.name for gpu in gpus()).items()]
    return ", ".join([name[1] if name else platform.machine(), f"{usable_cores()} cores", *cards])


def interrupt_on_sigterm() -> None:
    """Makes SIGTERM act as Ctrl-C does, which an event loop turns into an orderly cancellation."""

    def interrupt(_: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    signal.signal(signal.SIGTERM, interrupt)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For clean-up that a second Ctrl-C must not leave half done. It must be bounded in time."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors: a limit on any of them applies."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = Path(path.lstrip("/"))
        yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def runnable_s() -> float:
    """For which this thread has run, or waited for a core where the kernel counts that."""
    counts = _read(Path("/proc/thread-self/schedstat")).split()
    waited_ns = int(counts[1]) if counts else 0
    return time.thread_time() + waited_ns / 1e9
