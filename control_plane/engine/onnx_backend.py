"""A Python-based `onnxruntime` backend, for servers that lack Triton's native one."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.triton_models.backend import LoadedModel, error_response
from control_plane.errors import BadInput
from control_plane.gpus import has_cuda
from control_plane.model_contract.manifest import ONNX_FILE
from control_plane.model_contract.parameters import thread_count

Tensors = dict[str, NDArray[Any]]
# What Triton's own backend gives a model that can batch, and whose config does not say.
_DEFAULT_MAX_BATCH_SIZE = 4
_TYPES = {"float": "FP32", "double": "FP64", "float16": "FP16", "bfloat16": "BF16"}


class OnnxModel:
    @staticmethod
    def auto_complete_config(completion: Any) -> Any:
        """Reads from the graph the tensors that the config leaves out."""
        config = completion.as_dict()
        if config["input"] and config["output"]:
            return completion
        session = open_session(_graph_path(Path(pb_utils.get_model_dir()), config), threads=1)
        declared = {"input": session.get_inputs(), "output": session.get_outputs()}
        shapes = [_dims(tensor) for tensors in declared.values() for tensor in tensors]
        can_batch = all(len(shape) > 1 and shape[0] == -1 for shape in shapes)
        batched = config["max_batch_size"] > 0
        if can_batch and not (batched or config["input"] or config["output"]):
            batched = True
            completion.set_max_batch_size(_DEFAULT_MAX_BATCH_SIZE)
            if "sequence_batching" not in config:
                completion.set_dynamic_batching()
        for role, add in (("input", completion.add_input), ("output", completion.add_output)):
            for tensor in () if config[role] else declared[role]:
                element = tensor.type.removeprefix("tensor(").removesuffix(")")
                data_type = f"TYPE_{_TYPES.get(element, element.upper())}"
                if not (dims := _dims(tensor)[batched:]):
                    raise BadInput(
                        f"the {role} '{tensor.name}' is a scalar: list it in config.pbtxt, with a reshape"
                    )
                add({"name": tensor.name, "data_type": data_type, "dims": dims})
        return completion

    def open(self, model: LoadedModel) -> Any:
        gpu = model.gpu_if(has_cuda(), "install onnxruntime-gpu")
        return open_session(_graph_path(model.folder, model.config), thread_count(model.parameters), gpu)

    def initialize(self, arguments: dict[str, str]) -> None:
        model = LoadedModel(arguments)
        self._session = session = self.open(model)
        self._outputs = [output["name"] for output in model.config["output"]]
        self._batched = model.config["max_batch_size"] > 0
        for role, declared in (("input", session.get_inputs()), ("output", session.get_outputs())):
            names = [tensor.name for tensor in declared]
            for tensor in model.config[role]:
                if tensor["name"] not in names:
                    raise BadInput(
                        f"the config names the {role} '{tensor['name']}', but the model has {names}"
                    )

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{tensor.name(): _to_onnx(tensor.as_numpy()) for tensor in r.inputs()} for r in requests]
        if self._batched and len(feeds) > 1:
            # If this fails, running them apart finds the request at fault, and answers its batch mates.
            with contextlib.suppress(Exception):
                return self._run_together(feeds)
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


def _graph_path(folder: Path, config: dict[str, Any]) -> Path:
    path = folder / str(config.get("default_model_filename") or ONNX_FILE)
    # Triton also takes a folder of that name, which holds the graph and its weights.
    return path / ONNX_FILE if path.is_dir() else path


def _dims(tensor: Any) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in tensor.shape]


def _to_onnx(array: NDArray[Any]) -> NDArray[Any]:
    """Triton's strings are bytes, which ONNX Runtime would read as their `repr`."""
    if array.dtype != object:
        return array
    return np.array([item.decode(errors="replace") for item in array.flat], object).reshape(array.shape)
