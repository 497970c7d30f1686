"""The gateway that trials go through, as users' traffic does."""

import json
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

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


def class_metadata(mix: Mix) -> list[Metadata]:
    """The first class is the default one, which needs no header."""
    return [(("x-headway-sla", f"class{index}"),) if index else () for index in range(len(mix.classes))]


class TrialGateway:
    """In a process of its own, so that it does not share an event loop with the load driver."""

    def __init__(
        self, triton_address: str, mix: Mix, repository: Path | None, workers: int, stack: ExitStack
    ) -> None:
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
        files["gateway.json"] = {
            "slas": list(files),
            "limits": {"max_body": "2GB", "queue_size": "2GB"},
            "feedback": False,
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        options = {
            "sla": folder / "class0.json",
            "config": folder / "gateway.json",
            "repository": repository,
            # Or it would load whatever was last applied in place of the config under trial.
            "state": folder,
            "triton": triton_address,
            "workers": workers if workers > 1 else None,
            "ready-file": self._ready_file,
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value]
        command = [*PYTHON, "-m", "control_plane", "serve", "--http-port=0", "--grpc-port=0", *flags]
        self._child = stack.enter_context(Child(command, scratch=folder))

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
