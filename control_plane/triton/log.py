"""Reads Triton's log."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

_FOLLOW_S = 0.5
# Without a GPU, Triton always complains of these.
_USUAL = re.compile("CUDA|NVML|pinned|DCGM")


def cause_in(log: str) -> str:
    lines = _of_note(log)
    errors = [line for line in lines if re.match(r"E\d{4} |error", line)]
    return re.sub(r"^\w\d{4} [^\]]*\] ", "", (errors or lines or ["it printed nothing"])[-1])[:400]


def poll_failure_in(log: str, model: str) -> str | None:
    """Why Triton could not read a model's folder or config, which it leaves out of its answer to a load."""
    causes = re.findall(rf"Poll failed for model directory '{re.escape(model)}': (.*)", log)
    return re.sub(r"\\([\"'])", r"\1", causes[-1].removesuffix('"'))[:400] if causes else None


@contextmanager
def following(log: IO[bytes], echo: Callable[[str], None]) -> Iterator[None]:
    ended = threading.Event()

    def follow() -> None:
        position, is_last = 0, False
        while not is_last:
            is_last = ended.wait(_FOLLOW_S)
            new = os.pread(log.fileno(), os.fstat(log.fileno()).st_size - position, position)
            whole = new if is_last else new[: new.rfind(b"\n") + 1]
            position += len(whole)
            for line in _of_note(whole.decode(errors="replace")):
                echo(line)

    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _of_note(log: str) -> list[str]:
    return [
        line
        for line in log.splitlines()
        if line.strip() and ("out of memory" in line or not _USUAL.search(line))
    ]
