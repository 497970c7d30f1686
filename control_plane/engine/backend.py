"""What the models share in talking to Triton's Python backend."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from control_plane.errors import BadInput, HeadwayError
from control_plane.model_contract.parameters import parameters_of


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
