"""Stands between Headway and each of its children: `keeper.py LIFELINE LOG GRACE_S SCRATCH COMMAND...`.

It runs the command until the pipe LIFELINE closes, which the kernel sees to however Headway ends. Then it
stops the command's whole process group, and removes the scratch folder and the shared memory named after it.
Meanwhile it frees the older part of the open file LOG. It runs without site-packages, to start quickly.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

AT_ONCE = b"!"
KEPT_LOG_BYTES = 4 * 2**20
_PR_SET_PDEATHSIG = 1
_PUNCH_HOLE_KEEP_SIZE = 3


def die_with_parent() -> None:
    """Has the kernel kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def clean_up(scratch: Path) -> None:
    for region in Path("/dev/shm").glob(f"{scratch.name}*"):
        region.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


def trim(log: int) -> None:
    """A hole takes no space, and keeps the positions of whoever is reading."""
    status = os.fstat(log)
    if status.st_blocks * 512 > 4 * KEPT_LOG_BYTES:
        # With room to spare for a read that has begun.
        length = ctypes.c_int64(status.st_size - 2 * KEPT_LOG_BYTES)
        ctypes.CDLL(None).fallocate(log, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(0), length)


def main(lifeline: int, log: int, grace_s: float, scratch: str, command: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    child = subprocess.Popen(command, process_group=0, preexec_fn=die_with_parent)
    try:
        at_once = False
        with contextlib.suppress(KeyboardInterrupt):
            while child.poll() is None:
                trim(log)
                if select.select([lifeline], [], [], 0.1)[0]:
                    at_once = os.read(lifeline, 1) == AT_ONCE
                    break
        if not at_once:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(grace_s)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        status = child.wait()
        if scratch:
            clean_up(Path(scratch))
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4], sys.argv[5:]))
