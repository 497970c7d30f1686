"""Tensors as KServe's HTTP protocol writes them: in JSON, or as raw bytes behind it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from tritonclient.utils import triton_to_np_dtype

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid
from control_plane.gateway.frontends.exchange import parse_json_object, to_json, utf8
from control_plane.gateway.requests.request import ResponseChunk
from control_plane.gateway.requests.tensors import (
    Parameters,
    Tensor,
    TensorRequest,
    pack_strings,
    unpack_strings,
)

_MAX_DIMENSIONS = 32


class BinaryOutputs:
    """Which outputs the client wants as raw bytes."""

    def __init__(self) -> None:
        self.by_default = False
        self.by_name: dict[str, bool] = {}


def read_request(body: bytes, header_length: str | None, request: TensorRequest) -> BinaryOutputs:
    if header_length is not None and not (
        header_length.isdecimal() and 0 < int(header_length[:12]) <= len(body)
    ):
        raise Invalid(f"Inference-Header-Content-Length must be from 1 to the body's {len(body)} bytes")
    at = len(body) if header_length is None else int(header_length)
    written = parse_json_object(body[:at])
    binary = BinaryOutputs()
    parameters = _mapping(written, "parameters", "the request")
    binary.by_default = parameters.pop("binary_data_output", False) is True
    request.parameters = checked_parameters(parameters)
    request.id = checked_text(written.get("id", ""), "id")
    if not isinstance(written.get("inputs"), list):
        raise Invalid("the request needs 'inputs', a list of tensors")
    for tensor in written["inputs"]:
        at = _read_input(tensor, body, at, request)
    if at != len(body):
        raise Invalid(f"the body has {len(body) - at} bytes that no input's binary_data_size accounts for")
    outputs = written.get("outputs") or []
    if not isinstance(outputs, list):
        raise Invalid("'outputs' must be a list")
    for output in outputs:
        name = _name(output, "output")
        parameters = _mapping(output, "parameters", f"the output '{name}'")
        binary.by_name[name] = parameters.pop("binary_data", binary.by_default) is True
        request.outputs[name] = checked_parameters(parameters)
    return binary


def _read_input(written: Any, body: bytes, at: int, request: TensorRequest) -> int:
    name = _name(written, "input")
    shape, datatype = written.get("shape"), checked_text(written.get("datatype"), f"the datatype of '{name}'")
    if (
        not isinstance(shape, list)
        or len(shape) > _MAX_DIMENSIONS
        or not all(type(size) is int and 0 <= size < 2**63 for size in shape)
    ):
        raise Invalid(f"the input '{name}' needs a shape: a list of up to {_MAX_DIMENSIONS} sizes")
    parameters = _mapping(written, "parameters", f"the input '{name}'")
    size_bytes = parameters.pop("binary_data_size", None)
    parameters, raw = checked_parameters(parameters), None
    if size_bytes is not None:
        if type(size_bytes) is not int or not 0 <= size_bytes <= len(body) - at:
            raise Invalid(
                f"the binary_data_size of '{name}' must be from 0 to the {len(body) - at} bytes left"
            )
        raw = body[at : at + size_bytes]
    elif "shared_memory_region" not in parameters:
        if "data" not in written:
            raise Invalid(f"the input '{name}' has neither data nor a binary_data_size")
        raw, count = encode_values(written["data"], datatype, name)
        if count != math.prod(shape):
            raise Invalid(
                f"the input '{name}' has {count} values, but its shape {shape} needs {math.prod(shape)}"
            )
    request.inputs.append(Tensor(name, datatype, shape, raw, parameters))
    return at + (size_bytes or 0)


def encode_values(data: Any, datatype: str, name: str) -> tuple[bytes, int]:
    """The raw bytes of a JSON value or of lists of them, and how many values there are."""
    if datatype == "BYTES":
        values = list(_flatten(data, name))
        if not all(isinstance(value, str) for value in values):
            raise Invalid(f"the input '{name}' takes strings")
        return pack_strings(utf8(value, f"the input '{name}'") for value in values), len(values)
    if datatype == "BF16" or not triton_to_np_dtype(datatype):
        raise Invalid(
            f"the input '{name}' cannot be {brief(datatype)} in JSON: check it, or send binary data"
        )
    dtype = np.dtype(triton_to_np_dtype(datatype))
    values = list(_flatten(data, name))
    allowed: set[type] = {bool} if dtype.kind == "b" else {int, float} if dtype.kind == "f" else {int}
    if not set(map(type, values)) <= allowed:
        raise Invalid(f"the input '{name}' holds a value that is not {datatype}")
    in_range = (
        dtype.kind not in "iu"
        or not values
        or np.iinfo(dtype).min <= min(values) <= max(values) <= np.iinfo(dtype).max
    )
    try:
        if in_range:
            with np.errstate(over="raise"):
                return np.array(values, dtype).tobytes(), len(values)
    except (OverflowError, FloatingPointError):
        pass
    raise Invalid(f"the input '{name}' holds a value outside the range of {datatype}")


def _flatten(data: Any, name: str, depth: int = 0) -> Iterator[Any]:
    if depth > _MAX_DIMENSIONS:
        raise Invalid(f"the input '{name}' is nested deeper than the limit of {_MAX_DIMENSIONS} levels")
    if not isinstance(data, list):
        yield data
    elif data and isinstance(data[0], list):
        for row in data:
            yield from _flatten(row, name, depth + 1)
    else:
        yield from data


def decode_values(raw: bytes, datatype: str) -> list[Any]:
    if datatype == "BYTES":
        return [text.decode(errors="replace") for text in unpack_strings(raw)]
    if datatype == "BF16":
        raw, datatype = (np.frombuffer(raw, "<u2").astype("<u4") << 16).tobytes(), "FP32"
    return list(np.frombuffer(raw, triton_to_np_dtype(datatype)).tolist())


def response_head(chunk: ResponseChunk, request_id: str) -> dict[str, Any]:
    head = {"id": request_id} if request_id else {}
    return head | {"model_name": chunk.model, "model_version": chunk.version}


def write_response(chunk: ResponseChunk, request_id: str, binary: BinaryOutputs) -> tuple[bytes, list[bytes]]:
    """The JSON, and the raw tensors that follow it."""
    written = response_head(chunk, request_id)
    if chunk.parameters:
        written["parameters"] = chunk.parameters
    written["outputs"], attached = [], []
    for tensor in chunk.outputs:
        raw, parameters = tensor.data or b"", dict(tensor.parameters)
        output: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if not raw and all(tensor.shape):
            pass  # it went to shared memory
        elif binary.by_name.get(tensor.name, binary.by_default):
            parameters["binary_data_size"] = len(raw)
            attached.append(raw)
        else:
            output["data"] = decode_values(raw, tensor.datatype)
        written["outputs"].append(output | ({"parameters": parameters} if parameters else {}))
    return to_json(written), attached


def _name(written: Any, role: str) -> str:
    if not isinstance(written, dict):
        raise Invalid(f"each {role} must be a JSON object in a list")
    return checked_text(written.get("name"), f"an {role}'s name")


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str) or len(value) > 1000:
        raise Invalid(f"{what} must be a string of at most 1,000 characters")
    utf8(value, what)
    return value


def checked_parameters(written: dict[str, Any]) -> Parameters:
    for key, value in written.items():
        if not isinstance(value, str | float | int) or (
            isinstance(value, int) and not -(2**63) <= value < 2**64
        ):
            raise Invalid(f"the parameter {brief(key)} must be a string, a 64-bit number or a boolean")
        utf8(f"{key}{value}", f"the parameter {brief(key)}")
    return dict(sorted(written.items()))


def _mapping(written: dict[str, Any], key: str, owner: str) -> dict[str, Any]:
    value = written.get(key) or {}
    if not isinstance(value, dict):
        raise Invalid(f"the {key} of {owner} must be a JSON object")
    return value
