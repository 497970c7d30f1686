"""Runs a TensorRT plan on arrays, as an ONNX Runtime session runs a graph."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from control_plane.errors import BadInput, HeadwayError
from control_plane.gpus import GpuMemory, cuda, use_gpu


class Named(NamedTuple):
    name: str


class PlanSession:
    def __init__(self, path: Path, gpu: int) -> None:
        import tensorrt

        use_gpu(gpu)
        self._gpu, self._tensorrt = gpu, tensorrt
        # Each of these must outlive the next.
        self._logger = tensorrt.Logger(tensorrt.Logger.ERROR)
        self._runtime = tensorrt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if self._engine is None:
            raise HeadwayError(
                f"{path} is for another GPU or TensorRT: run 'headway export --target tensorrt'"
            )
        self._context = self._engine.create_execution_context()
        self._stream = int(cuda("cuStreamCreate", 0))
        self._buffers: dict[str, GpuMemory] = {}
        self._profile = 0
        self._outputs = self.get_outputs()
        bounds = self._engine.get_tensor_profile_shape  # the smallest, usual and largest shape
        # By profile, the elements of its inputs at their usual shapes.
        self._usual_sizes = [
            sum(math.prod(tuple(bounds(name, profile)[1])) for (name,) in self.get_inputs())
            for profile in range(self._engine.num_optimization_profiles)
        ]

    def get_inputs(self) -> list[Named]:
        return self._named("INPUT")

    def get_outputs(self) -> list[Named]:
        return self._named("OUTPUT")

    def run(self, outputs: list[str] | None, feed: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        use_gpu(self._gpu)
        self._choose_profile(feed)
        for name, values in feed.items():
            values = np.ascontiguousarray(values, self._dtype(name))
            if not self._context.set_input_shape(name, values.shape):
                raise BadInput(f"the plan does not take '{name}' of the shape {list(values.shape)}")
            cuda("cuMemcpyHtoD", self._bind(name, values.nbytes), values.ctypes.data, values.nbytes)
        results = {
            name: np.empty(tuple(self._context.get_tensor_shape(name)), self._dtype(name))
            for (name,) in self._outputs
        }
        addresses = {name: self._bind(name, values.nbytes) for name, values in results.items()}
        if not self._context.execute_async_v3(self._stream):
            raise HeadwayError("TensorRT could not run the plan")
        cuda("cuStreamSynchronize", self._stream)
        for name, values in results.items():
            cuda("cuMemcpyDtoH", values.ctypes.data, addresses[name], values.nbytes)
        return [results[name] for name in outputs or results]

    def _choose_profile(self, feed: dict[str, NDArray[Any]]) -> None:
        size = max(1, sum(values.size for values in feed.values()))
        distances = [abs(math.log(usual / size)) for usual in self._usual_sizes]
        if (nearest := distances.index(min(distances))) != self._profile:
            self._context.set_optimization_profile_async(nearest, self._stream)
            self._profile = nearest

    def _bind(self, name: str, size_bytes: int) -> int:
        if name not in self._buffers or self._buffers[name].size_bytes < size_bytes:
            self._buffers[name] = GpuMemory(self._gpu, size_bytes)
        self._context.set_tensor_address(name, self._buffers[name].address)
        return self._buffers[name].address

    def _dtype(self, name: str) -> Any:
        return self._tensorrt.nptype(self._engine.get_tensor_dtype(name))

    def _named(self, mode: str) -> list[Named]:
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        wanted = getattr(self._tensorrt.TensorIOMode, mode)
        return [Named(name) for name in names if self._engine.get_tensor_mode(name) == wanted]
