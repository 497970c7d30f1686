"""Tells whether a Python model's process, its stub, has died. Triton does not notice: its calls just hang.

A stub also ends when its model is unloaded or replaced, and a newer Triton leaves no zombie of a dead one. So
the stubs that live are counted against those that the loaded models must have.
"""

import contextlib
from typing import Any

import psutil
from tritonclient.utils import InferenceServerException

from control_plane.triton.configs import instance_count

_TIMEOUT_S = 2


class StubCounter:
    def __init__(self, server: psutil.Process, client: Any) -> None:
        self._server, self._client = server, client
        self._when_complete: set[int] | None = None

    def is_one_missing(self) -> bool:
        if self._alive() == self._when_complete:
            return False
        # A server that does not answer is its probes' to find, and is asked again next time.
        with contextlib.suppress(InferenceServerException):
            # Triton starts a stub before it lists its model, and ends it only after it has stopped doing so.
            before, alive, after = self._wanted(), self._alive(), self._wanted()
            if before == after:
                if len(alive) < sum(after.values()):
                    return True
                self._when_complete = alive
        return False

    def _alive(self) -> set[int]:
        alive = set()
        for stub in self._server.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if stub.status() != psutil.STATUS_ZOMBIE:
                    alive.add(stub.pid)
        return alive

    def _wanted(self) -> dict[tuple[str, str], int]:
        wanted, client = {}, self._client
        for entry in client.get_model_repository_index(client_timeout=_TIMEOUT_S).models:
            if entry.state == "READY":
                config = client.get_model_config(entry.name, entry.version, client_timeout=_TIMEOUT_S).config
                if config.backend == "python" or config.runtime.endswith(".py"):
                    wanted[entry.name, entry.version] = instance_count(config)
        return wanted
