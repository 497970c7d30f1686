"""Runs the installed `headway` command."""

import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.clients import eventually

HEADWAY = str(Path(sys.executable).with_name("headway"))


def headway(*arguments, **options):
    return subprocess.run(
        [HEADWAY, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def start(*arguments, **options):
    return subprocess.Popen(
        [HEADWAY, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def read_until(process, words):
    seen = ""
    for line in process.stderr:
        seen += line
        if words in line:
            return seen
    raise AssertionError(f"it ended without saying {words!r}:\n{seen}")


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def process_of(server):
    """The `tritonserver` of a server that this process started."""
    return server._child.program()


def wait_until_gone(processes):
    def gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(gone, processes)))


def assert_refused(result, status, *words):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    message = result.stderr[result.stderr.index("headway: ") :]
    assert len(message.splitlines()) <= 2
    for word in words:
        assert word in message
