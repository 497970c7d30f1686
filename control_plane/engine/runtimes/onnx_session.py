"""ONNX Runtime sessions that share their cores politely."""

import os
from pathlib import Path

import onnxruntime

from control_plane.errors import HeadwayError
from control_plane.gpus import CUDA_PROVIDER
from control_plane.machine import usable_cores


def open_session(
    path: Path, threads: int = 0, gpu: int | None = None, *, spins: bool = True
) -> onnxruntime.InferenceSession:
    """`threads` of 0 means every core that the process may use."""
    options = onnxruntime.SessionOptions()
    # ONNX Runtime's own default counts the host's cores, whatever a container is allowed.
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = 3
    # Spinning pays between the operators of a run; after it, Triton needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    # Shapes differ from run to run, so a memory plan for each would only pile up.
    options.enable_mem_pattern = False
    if gpu is None:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    # On Hopper, cuDNN's attention would build a graph for each new shape of a step, which stalls that step.
    os.environ.setdefault("ORT_ENABLE_CUDNN_FLASH_ATTENTION", "0")
    # CUDA's libraries may have come from pip, where the loader does not look.
    onnxruntime.preload_dlls()
    # Its default would search for the best convolution anew at every batch size, and stall each first use.
    provider = CUDA_PROVIDER, {"device_id": gpu, "cudnn_conv_algo_search": "HEURISTIC"}
    session = onnxruntime.InferenceSession(str(path), options, providers=[provider, "CPUExecutionProvider"])
    if CUDA_PROVIDER not in session.get_providers():
        raise HeadwayError(
            "ONNX Runtime could not start on the GPU: install Headway's 'gpu' extra, or use KIND_CPU"
        )
    return session
