"""Programs that tests need. `make tools` fetches those that are not on the PATH."""

import os
import shutil
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import redis

from control_plane.processes import Child
from control_plane.triton.server.host import reserve_port
from control_plane.triton.server.process import Ports
from tests.support.clients import eventually

_TOOLS = Path(__file__).resolve().parents[2] / ".tools/bin"
_RESERVATIONS = ExitStack()


def program(*names):
    """The path of the first that is found."""
    for name in names:
        if found := shutil.which(name, path=f"{_TOOLS}{os.pathsep}{os.environ['PATH']}"):
            return found
    # CI must not pass by skipping.
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {names[0]}: run `make tools`")


def reserved_port():
    """Until the tests end, it refuses connections, unless a test starts a server on it."""
    return reserve_port(_RESERVATIONS)


def reserved_ports():
    return Ports.reserve(_RESERVATIONS)


@contextmanager
def redis_server():
    port = reserved_port()
    command = [
        program("valkey-server", "redis-server"),
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
        "--save",
        "",
    ]
    with Child(command) as server:
        server.url = f"redis://127.0.0.1:{port}"
        eventually(lambda: _answers(server))
        yield server


def _answers(server):
    assert server.poll() is None, server.ending()
    with suppress(redis.ConnectionError), redis.Redis.from_url(server.url, retry=None) as client:
        return client.ping()
