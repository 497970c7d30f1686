"""ONNX Runtime sessions that share their cores politely."""

from pathlib import Path

import onnxruntime

from control_plane.machine import usable_cores


def open_session(path: Path, threads: int = 0) -> onnxruntime.InferenceSession:
    """`threads` of 0 means every core that the process may use."""
    options = onnxruntime.SessionOptions()
    # ONNX Runtime's own default counts the host's cores, whatever a container is allowed.
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = 3
    # Spinning pays between the operators of a run; after it, Triton needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Shapes differ from run to run, so a memory plan for each would only pile up.
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
