"""A Python-based `onnxruntime` backend, for servers that lack Triton's native one."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from control_plane.engine.backend import LoadedModel, error_response
from control_plane.engine.manifest import ONNX_FILE
from control_plane.engine.session import open_session
from control_plane.engine.settings import thread_count
from control_plane.errors import BadInput

Tensors = dict[str, NDArray[Any]]


class OnnxModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        model = LoadedModel.from_arguments(arguments)
        path = model.folder / (model.config.get("default_model_filename") or ONNX_FILE)
        # Triton also takes a folder of that name, which holds the graph and its weights.
        self._session = open_session(
            path / ONNX_FILE if path.is_dir() else path, thread_count(model.parameters)
        )
        self._outputs = [output["name"] for output in model.config["output"]]
        self._batched = model.config["max_batch_size"] > 0
        for role, declared in (
            ("input", self._session.get_inputs()),
            ("output", self._session.get_outputs()),
        ):
            names = [tensor.name for tensor in declared]
            for tensor in model.config[role]:
                if tensor["name"] not in names:
                    raise BadInput(
                        f"the config names the {role} '{tensor['name']}', but the model has {names}"
                    )

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{tensor.name(): _to_onnx(tensor.as_numpy()) for tensor in r.inputs()} for r in requests]
        if self._batched and len(feeds) > 1:
            try:
                return self._run_together(feeds)
            except Exception:
                # Running them apart finds the request at fault, and answers its batch mates.
                return [self._run_alone(feed) for feed in feeds]
        return [self._run_alone(feed) for feed in feeds]

    def _run_together(self, feeds: list[Tensors]) -> list[Any]:
        joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        ends = np.cumsum([len(next(iter(feed.values()))) for feed in feeds])
        parts = [np.split(output, ends[:-1]) for output in self._session.run(self._outputs, joined)]
        return [self._response(list(outputs)) for outputs in zip(*parts, strict=True)]

    def _run_alone(self, feed: Tensors) -> Any:
        try:
            return self._response(self._session.run(self._outputs, feed))
        except Exception as error:
            refused = type(error).__name__ == "InvalidArgument"
            return error_response(BadInput(str(error)) if refused else error)

    def _response(self, outputs: list[NDArray[Any]]) -> Any:
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, value) for name, value in zip(self._outputs, outputs, strict=True)]
        )


def _to_onnx(array: NDArray[Any]) -> NDArray[Any]:
    """Triton's strings are bytes, which ONNX Runtime would read as their `repr`."""
    if array.dtype != object:
        return array
    return np.array([item.decode(errors="replace") for item in array.flat], object).reshape(array.shape)
