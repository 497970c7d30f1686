"""What the models share in talking to Triton's Python backend."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from control_plane.errors import BadInput, HeadwayError
from control_plane.model_contract.error_tags import ErrorTag, split_tag, tagged
from control_plane.model_contract.metrics import LLM_METRIC_PREFIX, LLM_METRICS
from control_plane.model_contract.parameters import whole_number

# Each update of a metric is a call to another process, too slow for every step.
_METRICS_INTERVAL_S = 0.25


class LoadedModel:
    def __init__(self, arguments: dict[str, str]) -> None:
        """From what Triton hands to `initialize`."""
        self.name, self.instance = arguments["model_name"], arguments["model_instance_name"]
        self.folder = Path(pb_utils.get_model_dir())  # of the version that is loaded
        self.config: dict[str, Any] = json.loads(arguments["model_config"])
        written = self.config.get("parameters", {})
        self.parameters: dict[str, str] = {key: value["string_value"] for key, value in written.items()}
        self.instances: int = sum(group["count"] for group in self.config["instance_group"])
        has_gpu = arguments["model_instance_kind"] == "GPU"
        self.gpu = int(arguments["model_instance_device_id"]) if has_gpu else None

    def gpu_if(self, can_use_it: bool, fix: str) -> int | None:
        """Triton gives a GPU to any instance group that names no kind."""
        if self.gpu is not None and not can_use_it:
            pb_utils.Logger.log_warn(f"{self.name} runs on the CPU: {fix}")
        return self.gpu if can_use_it else None


def input_array(request: Any, name: str) -> Any:
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()


def input_scalar(request: Any, name: str, default: Any = None) -> Any:
    values = input_array(request, name)
    return default if values is None else values.item(0)


def utf8_text(raw: bytes, name: str) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise BadInput(f"{name} is not valid UTF-8 at byte {error.start}: encode it as UTF-8") from None


def error_response(error: Exception, *, on_stream: bool = False) -> Any:
    codes = pb_utils.TritonError
    if isinstance(error, BadInput):
        code, tag = codes.INVALID_ARG, ErrorTag.INVALID
    elif isinstance(error, HeadwayError):
        code, tag = codes.UNAVAILABLE, ErrorTag.UNAVAILABLE
    else:
        code, tag = codes.INTERNAL, None
    # A message may quote a client's text, which need not be valid Unicode.
    message = str(error).encode(errors="backslashreplace").decode()
    if on_stream and tag and not split_tag(message)[1]:
        message = tagged(message, tag)
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))


def row_name(noun: str, index: int, rows: int) -> str:
    """What a message calls one row of a request."""
    return f"{noun} {index}" if rows > 1 else f"the {noun}"


class EncoderClient:
    """Calls the plain ONNX model that stands behind a text or audio model."""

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


class LlmMetrics:
    def __init__(self, model: LoadedModel, read: Callable[[], dict[str, float]]) -> None:
        # A family must outlive its metrics.
        self._families = {}
        for name, text in LLM_METRICS.items():
            kind = pb_utils.MetricFamily.COUNTER if name.endswith("_total") else pb_utils.MetricFamily.GAUGE
            self._families[name] = pb_utils.MetricFamily(LLM_METRIC_PREFIX + name, text, kind)
        labels = {"model": model.name, "model_instance": model.instance}
        self._metrics = {name: family.Metric(labels=labels) for name, family in self._families.items()}
        self._read, self._published = read, dict.fromkeys(LLM_METRICS, 0.0)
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
