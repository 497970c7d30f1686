"""The gateway that trials go through, as users' traffic does."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from tritonclient.utils import InferenceServerException

from control_plane.errors import HeadwayError
from control_plane.load.calls import Metadata
from control_plane.machine import dying_with_parent
from control_plane.spec.mix import Mix
from control_plane.triton.connection import Triton
from control_plane.triton.server.process import Ports

# The class of requests that measure cost: as urgent as any, and never refused.
PROBE_METADATA: Metadata = (("x-headway-sla", "probe"),)
_START_TIMEOUT_S = 60


def class_metadata(mix: Mix) -> list[Metadata]:
    """The first class is the default one, which needs no header."""
    return [(("x-headway-sla", f"class{index}"),) if index else () for index in range(len(mix.classes))]


class TrialGateway:
    """In a process of its own, so that it does not share an event loop with the load driver."""

    def __init__(self, triton_address: str, mix: Mix, repository: Path | None, stack: ExitStack) -> None:
        ports = Ports.free()
        self.address = ports.address(ports.grpc)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headway-trial-")))
        files: dict[str, object] = {
            f"class{index}.json": {
                "priority": each.priority,
                "attainment": each.targets.attainment or "best effort",
                **{name: f"{limit_s:.9f}s" for name, limit_s in each.targets.limits_s.items()},
            }
            for index, each in enumerate(mix.classes)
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
            "http-port": ports.http,
            "grpc-port": ports.grpc,
            "metrics-port": ports.metrics,
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value]
        self._log = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._process = stack.enter_context(
            subprocess.Popen(
                dying_with_parent([sys.executable, "-P", "-m", "control_plane", "serve", *flags]),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        )
        stack.callback(self._process.kill)

    def wait_until_serving(self, model: str) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline:
            self.require_running()
            # A new client each time, since one that was refused waits before it connects again.
            with suppress(InferenceServerException), Triton(self.address).connect() as client:
                if client.is_model_ready(model, client_timeout=5):
                    return
            time.sleep(0.05)
        raise HeadwayError(f"the gateway did not start within {_START_TIMEOUT_S}s: {self._last_line()}")

    @property
    def cpu_s(self) -> float:
        """Used so far."""
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def require_running(self) -> None:
        if self._process.poll() is not None:
            raise HeadwayError(
                f"the gateway stopped with status {self._process.returncode}: {self._last_line()}"
            )

    def _last_line(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
