"""The NVIDIA GPUs that this process may use, and their memory, through the CUDA driver."""

import ctypes
import functools
import weakref
from dataclasses import dataclass
from typing import Any

from control_plane.errors import HeadwayError

CUDA_PROVIDER = "CUDAExecutionProvider"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    try:
        # Most machines have no driver, and need not pay for importing its bindings.
        ctypes.CDLL("libcuda.so.1")
        cuda("cuInit", 0)
        return tuple(_describe(cuda("cuDeviceGet", index)) for index in range(cuda("cuDeviceGetCount")))
    except (OSError, ImportError, RuntimeError, HeadwayError):
        return ()


def has_cuda() -> bool:
    """Whether this build of ONNX Runtime can use a GPU."""
    import onnxruntime

    return CUDA_PROVIDER in onnxruntime.get_available_providers()


def driver() -> Any:
    from cuda.bindings import driver

    return driver


def cuda(function: str, *arguments: Any) -> Any:
    """Calls the driver, and returns what follows the status."""
    status, *results = getattr(driver(), function)(*arguments)
    if status:
        raise HeadwayError(f"the GPU's driver failed in {function}: {status.name}")
    return results[0] if len(results) == 1 else results


def use_gpu(index: int) -> None:
    """For this thread. ONNX Runtime and TensorRT share the same context."""
    cuda("cuCtxSetCurrent", _context(index))


def affordable_gpu_bytes(index: int, headroom: float) -> int:
    """What can be taken, and leave this share of the whole free."""
    use_gpu(index)
    free, total = cuda("cuMemGetInfo")
    return max(0, int(free - headroom * total))


class GpuMemory:
    """Zeroed, and freed with this object."""

    def __init__(self, gpu: int, size_bytes: int) -> None:
        use_gpu(gpu)
        self.size_bytes = size_bytes
        self.address = int(cuda("cuMemAlloc", max(size_bytes, 1)))
        weakref.finalize(self, _free, gpu, self.address).atexit = False
        cuda("cuMemsetD8", self.address, 0, size_bytes)
        cuda("cuCtxSynchronize")


def _free(gpu: int, address: int) -> None:
    use_gpu(gpu)
    cuda("cuMemFree", address)


@functools.cache
def _context(index: int) -> Any:
    cuda("cuInit", 0)
    return cuda("cuDevicePrimaryCtxRetain", cuda("cuDeviceGet", index))


def _describe(device: Any) -> Gpu:
    attributes = driver().CUdevice_attribute
    major, minor = (
        cuda(
            "cuDeviceGetAttribute",
            getattr(attributes, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"),
            device,
        )
        for part in ("MAJOR", "MINOR")
    )
    return Gpu(cuda("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(), f"{major}.{minor}")
