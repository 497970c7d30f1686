"""A Triton with the gateway in front of it, as users run them, for one set of configs."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from control_plane.errors import HeadwayError
from control_plane.machine import die_with_parent
from control_plane.spec.sla import Targets
from control_plane.triton.configs import ModelConfig
from control_plane.triton.server import Ports, TritonServer

# The class of requests that measure cost: as urgent as any, and never refused.
PROBE_METADATA = (("x-headway-sla", "probe"),)


class Deployment:
    def __init__(
        self, repository: Path, configs: dict[str, ModelConfig], targets: Targets, binary: Path | None
    ) -> None:
        self.configs = configs
        self.triton = TritonServer(repository, binary=binary)
        self._repository = repository
        self._targets = targets

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.triton.start()
            # Nothing in it is worth an orderly stop, which takes seconds.
            stack.callback(self.triton.stop, at_once=True)
            pool = ThreadPoolExecutor()
            stack.callback(pool.shutdown, wait=False)
            list(pool.map(self.triton.load, self.configs, self.configs.values()))
            self._start_gateway(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def require_running(self) -> None:
        self.triton.require_running()
        if not self.triton.healthy:
            raise HeadwayError("a model's process in Triton has died, perhaps for lack of memory")
        if self._gateway.poll() is not None:
            raise HeadwayError(f"the gateway stopped with status {self._gateway.returncode}")

    def _start_gateway(self, stack: ExitStack) -> None:
        """In a process of its own, so that it does not share an event loop with the load driver."""
        ports = Ports.free()
        self.address = ports.address(ports.grpc)
        attainment = "best effort" if self._targets.attainment is None else self._targets.attainment
        limits = {name: f"{limit_s:.9f}s" for name, limit_s in self._targets.limits_s.items()}
        files = {
            "tuned.json": {"attainment": attainment, **limits},
            "probe.json": {"attainment": "best effort", "latency": "1h"},
            "gateway.json": {"slas": ["probe.json"]},
        }
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_text(json.dumps(content))
            options = {
                "sla": Path(folder, "tuned.json"),
                "config": Path(folder, "gateway.json"),
                "repository": self._repository,
                "triton": self.triton.grpc_address,
                "http-port": ports.http,
                "grpc-port": ports.grpc,
                "metrics-port": ports.metrics,
            }
            self._gateway = stack.enter_context(
                subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        "control_plane",
                        "serve",
                        *(f"--{k}={v}" for k, v in options.items()),
                    ],
                    stdin=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    text=True,
                    start_new_session=True,
                    preexec_fn=die_with_parent,
                )
            )
            stack.callback(self._gateway.kill)
            line = ""
            for line in self._gateway.stderr or ():
                if " on http://" in line:
                    return
        raise HeadwayError(f"the gateway did not start: {line.strip()}")
