"""A Triton model that holds a device and sleeps for as long as the `cost.json` beside it says."""

import contextlib
import fcntl
import json
import os
import time
from pathlib import Path
from typing import IO, Any

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder = Path(__file__).parent
        self._cost = json.loads((folder / "cost.json").read_text())
        self._devices = [path.open() for path in sorted(folder.glob("device*.lock"))]

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        rows, cost = sum(map(len, inputs)), self._cost
        if rows > cost["row_limits"]:
            error = pb_utils.TritonError(f"out of memory for {rows} rows")
            return [pb_utils.InferenceResponse([], error) for _ in requests]
        cost_ms = cost["batch_ms"] + cost["row_ms"] * rows + cost["cliff_ms"] * (rows > cost["cliff_rows"])
        cost_ms += cost["token_ms"] * sum(tensor.size for tensor in inputs)

        device = self._take_device()
        # The responses are built within the cost, so that the machine's speed adds nothing to it.
        deadline = time.monotonic() + cost_ms / 1000
        responses = [pb_utils.InferenceResponse([pb_utils.Tensor("y", tensor)]) for tensor in inputs]
        time.sleep(max(0.0, deadline - time.monotonic()))
        fcntl.flock(device, fcntl.LOCK_UN)
        return responses

    def _take_device(self) -> IO[str]:
        for device in self._devices:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return device
        device = self._devices[os.getpid() % len(self._devices)]
        fcntl.flock(device, fcntl.LOCK_EX)
        return device
