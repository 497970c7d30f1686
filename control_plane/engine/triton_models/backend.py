"""What the models share in talking to Triton's Python backend."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from control_plane.errors import BadInput, HeadwayError
from control_plane.model_contract.parameters import parameters_of, whole_number

# Each update of a metric is a call to another process, too slow for every step.
_METRICS_INTERVAL_S = 0.25


@dataclass(frozen=True)
class LoadedModel:
    name: str
    instance: str
    folder: Path  # of the version that is loaded
    config: dict[str, Any]
    gpu: int | None  # that Triton gave this instance

    @classmethod
    def from_arguments(cls, arguments: dict[str, str]) -> "LoadedModel":
        folder = Path(pb_utils.get_model_dir())
        return cls(
            arguments["model_name"],
            arguments["model_instance_name"],
            folder,
            json.loads(arguments["model_config"]),
            int(arguments["model_instance_device_id"]) if arguments["model_instance_kind"] == "GPU" else None,
        )

    @property
    def parameters(self) -> dict[str, str]:
        return parameters_of(self.config)

    def gpu_if(self, can_use_it: bool, fix: str) -> int | None:
        """Triton gives a GPU to any instance group that names no kind."""
        if self.gpu is not None and not can_use_it:
            pb_utils.Logger.log_warn(f"{self.name} runs on the CPU: {fix}")
        return self.gpu if can_use_it else None

    @property
    def instances(self) -> int:
        return sum(group["count"] for group in self.config["instance_group"])


def input_array(request: Any, name: str) -> Any:
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()


def utf8_text(raw: bytes, name: str) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise BadInput(f"{name} is not valid UTF-8 at byte {error.start}: encode it as UTF-8") from None


def error_response(error: Exception) -> Any:
    codes = pb_utils.TritonError
    if isinstance(error, BadInput):
        code = codes.INVALID_ARG
    elif isinstance(error, HeadwayError):
        code = codes.UNAVAILABLE
    else:
        code = codes.INTERNAL
    # A message may quote a client's text, which need not be valid Unicode.
    message = str(error).encode(errors="backslashreplace").decode()
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))


def row_name(noun: str, index: int, rows: int) -> str:
    """What a message calls one row of a request."""
    return f"{noun} {index}" if rows > 1 else f"the {noun}"


class EncoderClient:
    def __init__(self, model: LoadedModel, default_rows: int) -> None:
        self._name = model.parameters["encoder"]
        self.max_rows = whole_number(model.parameters, "encoder_batch_size", default_rows, 1, 65536)
        # Every exported file lies with the encoder's weights, so that one export replaces them at once.
        self.folder = model.folder.parent.parent / self._name / model.folder.name

    def run(self, inputs: dict[str, NDArray[Any]], output: str) -> NDArray[np.float32]:
        response = pb_utils.InferenceRequest(
            model_name=self._name,
            inputs=[pb_utils.Tensor(name, values) for name, values in inputs.items()],
            requested_output_names=[output],
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return np.array(pb_utils.get_output_tensor_by_name(response, output).as_numpy())


class Metrics:
    """A model's own readings on Triton's metrics page. Those that end in `_total` are counters."""

    def __init__(
        self, model: LoadedModel, prefix: str, described: dict[str, str], read: Callable[[], dict[str, float]]
    ) -> None:
        family = pb_utils.MetricFamily
        # A family must outlive its metrics.
        self._families = {
            name: family(prefix + name, text, family.COUNTER if name.endswith("_total") else family.GAUGE)
            for name, text in described.items()
        }
        labels = {"model": model.name, "model_instance": model.instance}
        self._metrics = {name: family.Metric(labels=labels) for name, family in self._families.items()}
        self._read, self._published = read, dict.fromkeys(described, 0.0)
        self._due_at = 0.0

    def publish(self, *, at_once: bool) -> None:
        if time.monotonic() < self._due_at and not at_once:
            return
        self._due_at = time.monotonic() + _METRICS_INTERVAL_S
        for name, value in self._read().items():
            if value == self._published[name]:
                continue
            if name.endswith("_total"):
                self._metrics[name].increment(value - self._published[name])
            else:
                self._metrics[name].set(value)
            self._published[name] = value

    def close(self) -> None:
        self._metrics.clear()
