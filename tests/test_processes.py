import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from control_plane.processes import KILLED, Child, Worker, WorkerDied
from tests.support.clients import eventually
from tests.support.commands import descendants, wait_until_gone

PARENT = """
import pathlib, sys
from control_plane.processes import Child
Child(["sh", "-c", "sleep 600 & echo started; wait"], scratch=pathlib.Path(sys.argv[1]), stdout=None).wait()
"""
LOOP = "echo started; while :; do sleep 0.01; done"


def test_a_killed_parent_leaves_no_child_grandchild_or_scratch_folder(tmp_path):
    (scratch := tmp_path / f"headway-test-{os.getpid()}").mkdir()
    with subprocess.Popen([sys.executable, "-c", PARENT, scratch], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = descendants(parent)
        parent.kill()
    assert len(family) == 3
    wait_until_gone(family)
    assert not scratch.exists()


def test_a_child_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor() as pool:
        child = pool.submit(Child, ["cat"], stdin=subprocess.PIPE).result()
    with child:
        child.communicate(b"first\nlast\n")
        assert child.ending() == "stopped with status 0: last"


@pytest.mark.parametrize(
    ("on_sigterm", "grace_s", "stop", "status"),
    [
        ("exit 7", 600, Child.terminate, 7),
        ("", 0.1, Child.terminate, KILLED),
        ("exit 7", 600, Child.kill, KILLED),
    ],
)
def test_a_child_is_asked_to_stop_and_killed_after_its_grace_or_at_once(on_sigterm, grace_s, stop, status):
    with Child(["sh", "-c", f"trap '{on_sigterm}' TERM; {LOOP}"], grace_s) as child:
        eventually(child.output)
        stop(child)
        assert child.wait() == status


def test_a_worker_returns_raises_and_says_how_it_died_and_imports_nothing_from_the_folder(tmp_path):
    async def check(worker):
        assert await worker.call(os.getpid) == worker.program().pid
        with pytest.raises(ZeroDivisionError):
            await worker.call(partial(divmod, 1, 0))
        with pytest.raises(WorkerDied, match="lack of memory"):
            await worker.call(partial(signal.raise_signal, signal.SIGKILL))

    (tmp_path / "psutil.py").write_text("raise SystemExit('shadowed')")
    with Worker(cwd=tmp_path) as worker:
        asyncio.run(check(worker))
    assert not psutil.pid_exists(worker.pid)
