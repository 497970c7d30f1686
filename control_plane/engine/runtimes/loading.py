"""Chooses an LLM's runtime."""

from collections.abc import Callable
from pathlib import Path

from control_plane.engine.runtimes.protocol import LoadedRuntime
from control_plane.errors import BadInput
from control_plane.model_contract.manifest import Manifest
from control_plane.model_contract.parameters import LlmSettings
from control_plane.native_build import HOW_TO_BUILD, NOT_BUILT, is_built


def load_runtime(
    folder: Path,
    manifest: Manifest,
    settings: LlmSettings,
    threads: int,
    instances: int,
    gpu: int | None,
    warn: Callable[[str], None],
) -> LoadedRuntime:
    """Each is imported only if it is used, since its libraries take memory."""
    if gpu is None and settings.runtime != "onnx":
        problem = f"{NOT_BUILT}: {HOW_TO_BUILD}"
        if is_built():
            from control_plane.engine.runtimes.native.runtime import load_native_runtime
            from control_plane.engine.runtimes.native.weights import UnknownGraph

            try:
                return load_native_runtime(folder, manifest, settings, threads, instances)
            except UnknownGraph as error:
                problem = f"{error}, so only ONNX Runtime can run it"
        if settings.runtime == "native":
            raise BadInput(f"the parameter runtime is 'native', but {problem}")
        warn(problem)
    elif settings.runtime == "native":
        raise BadInput(
            "the native runtime is for a CPU: set runtime to auto, or the instance's kind to KIND_CPU"
        )

    from control_plane.engine.runtimes.onnx import load_onnx_runtime

    return load_onnx_runtime(folder, manifest, settings, threads, instances, gpu)
