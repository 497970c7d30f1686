"""The gateway that trials go through, as users' traffic does."""

import json
import os
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil
from tritonclient.utils import InferenceServerException

from control_plane.errors import HeadwayError
from control_plane.load.calls import Metadata
from control_plane.processes import PYTHON, Child
from control_plane.spec.mix import Mix
from control_plane.triton.connection import Triton

# The class of requests that measure cost: as urgent as any, and never refused.
PROBE_METADATA: Metadata = (("x-headway-sla", "probe"),)
_START_TIMEOUT_S = 60
_KEY_VARIABLE = "HEADWAY_TRIAL_KEY"


def class_metadata(mix: Mix) -> list[Metadata]:
    """The first class is the default one, which needs no header."""
    return [(("x-headway-sla", f"class{index}"),) if index else () for index in range(len(mix.classes))]


class UrlBackend(NamedTuple):
    url: str
    key: str
    model: str
    max_in_flight: int  # or 0, for the gateway to find


class TrialGateway:
    """In a process of its own, so that it does not share an event loop with the load driver."""

    def __init__(
        self, backend: str | UrlBackend, mix: Mix, repository: Path | None, workers: int, stack: ExitStack
    ) -> None:
        """`backend` is a Triton's address, or an OpenAI-compatible server."""
        folder = Path(tempfile.mkdtemp(prefix="headway-trial-"))
        self._ready_file, self._cpu_s = folder / "ready.json", 0.0
        files: dict[str, object] = {
            f"class{index}.json": {
                "priority": sla_class.priority,
                "attainment": sla_class.targets.attainment or "best effort",
                **{name: f"{limit_s:.9f}s" for name, limit_s in sla_class.targets.limits_s.items()},
            }
            for index, sla_class in enumerate(mix.classes)
        }
        files["probe.json"] = {"priority": mix.priorities[0], "attainment": "best effort", "latency": "1h"}
        settings: dict[str, object] = {
            "slas": list(files),
            "limits": {"max_body": "2GB", "queue_size": "2GB"},
            "feedback": False,
        }
        files["gateway.json"], environment = settings, None
        if isinstance(backend, UrlBackend):
            environment = {**os.environ, _KEY_VARIABLE: backend.key}
            settings["upstreams"] = [
                {"url": backend.url, "key": f"env:{_KEY_VARIABLE}" if backend.key else None}
            ]
            settings["models"] = {backend.model: {"max_in_flight": backend.max_in_flight or None}}
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        options = {
            "sla": folder / "class0.json",
            "config": folder / "gateway.json",
            "repository": repository,
            # Or it would load whatever was last applied in place of the config under trial.
            "state": folder,
            "triton": backend if isinstance(backend, str) else None,
            "workers": workers if workers > 1 else None,
            "ready-file": self._ready_file,
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value]
        command = [*PYTHON, "-m", "control_plane", "serve", "--http-port=0", "--grpc-port=0", *flags]
        self._child = stack.enter_context(Child(command, scratch=folder, env=environment))

    @cached_property
    def addresses(self) -> dict[str, str]:
        """By "grpc" and "http". Known once it serves."""
        return dict(json.loads(self._ready_file.read_text()))

    def wait_until_serving(self, model: str) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline:
            self.require_running()
            with (
                suppress(FileNotFoundError, InferenceServerException),
                Triton(self.addresses["grpc"]).connect() as client,
            ):
                if client.is_model_ready(model, client_timeout=5):
                    return
            time.sleep(0.05)
        raise HeadwayError(f"the gateway did not start within {_START_TIMEOUT_S}s: {self._child.last_line()}")

    @property
    def cpu_s(self) -> float:
        """Used so far, by all its workers."""
        with suppress(psutil.Error):
            family = [serve := self._child.program(), *serve.children(recursive=True)]
            self._cpu_s = sum(sum(process.cpu_times()[:4]) for process in family)
        return self._cpu_s

    def require_running(self) -> None:
        if self._child.poll() is not None:
            raise HeadwayError(f"the gateway {self._child.ending()}")
