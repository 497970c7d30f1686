"""Serves a case, and runs jobs side by side."""

import json
import multiprocessing
import resource
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.rig import ANY_PORTS, HEADWAY, Row, Started, started
from benchmarks.tuner.models import Case
from control_plane.files import write_atomically
from control_plane.triton.history import History

# A start takes a core for a few seconds, which would disturb the others if many came at once.
_STAGGER_S = 6
T = TypeVar("T")


def case_options(case: Case, folder: Path) -> list[str]:
    return [f"--repository={folder / 'repo'}", f"--model={case.name}", f"--sla={folder / 'sla.yaml'}"]


@contextmanager
def served(case: Case, folder: Path, *options: str) -> Iterator[Started]:
    """`headway serve` as a user runs it, on a Triton of its own."""
    shutil.rmtree(folder / "state", ignore_errors=True)
    command = [HEADWAY, "serve", *case_options(case, folder), f"--state={folder / 'state'}", *options]
    # Linux shares the cores out by session, so in its own a server does not wait behind its neighbours.
    with (folder / "serve.log").open("w") as log, started([*command, *ANY_PORTS], stderr=log) as server:
        yield server


def feedback_changes(folder: Path) -> list[str]:
    """What the gateway's feedback loop did during the last `served`."""
    history = History(folder / "state")
    return [entry.summary for entry in history.entries if entry.kind == "feedback"]


def tree_cpu_s(root: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in (root, *root.children(recursive=True)))


def ended_children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def side_by_side(jobs: Iterable[Callable[[], T]], at_once: int, stagger_s: float = _STAGGER_S) -> Iterator[T]:
    """Each job has a process, so that no two drivers share an interpreter. Results come as they end."""
    waiting, next_start_at = deque(jobs), 0.0
    running: set[Future[T]] = set()
    with ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn")) as pool:
        while waiting or running:
            if waiting and len(running) < at_once and (not running or time.monotonic() >= next_start_at):
                running.add(pool.submit(waiting.popleft()))
                next_start_at = time.monotonic() + stagger_s
            ended, running = wait(running, timeout=0.5, return_when=FIRST_COMPLETED)
            for job in ended:
                yield job.result()


def save(path: Path, document: Row) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(document, indent=1) + "\n")


def load(path: Path) -> Row | None:
    return json.loads(path.read_text()) if path.exists() else None
