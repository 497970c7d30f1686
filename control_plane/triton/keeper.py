"""Keeps Triton from outliving Headway: `python -m control_plane.triton.keeper SCRATCH COMMAND...`.

It runs the command until its own standard input closes, which the kernel sees to however Headway ends.
Then it stops the whole process group, and removes the scratch folder and the shared memory named after it.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from control_plane.machine import die_with_parent

# After a stub has crashed, Triton ignores SIGTERM for half a minute.
GRACE_S = 4
AT_ONCE = b"!"


def _told_to_stop(wait_s: float) -> bool:
    return bool(select.select([sys.stdin], [], [], wait_s)[0])


def clean_up(scratch: Path) -> None:
    for region in Path("/dev/shm").glob(f"{scratch.name}*"):
        region.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


def main(scratch: str, *command: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, preexec_fn=die_with_parent)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            while server.poll() is None and not _told_to_stop(0.1):
                pass
        if server.poll() is None and not (_told_to_stop(0) and os.read(0, 1) == AT_ONCE):
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(GRACE_S)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        status = server.wait()
        clean_up(Path(scratch))
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
