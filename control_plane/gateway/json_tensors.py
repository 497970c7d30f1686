"""Tensors as KServe's HTTP protocol writes them: in JSON, or as raw bytes behind it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from tritonclient.utils import triton_to_np_dtype

from control_plane.errors import brief
from control_plane.gateway import tensors
from control_plane.gateway.errors import Invalid
from control_plane.gateway.frontends.exchange import parse_json_object, to_json
from control_plane.gateway.tensors import InferRequest, InferResponse

_MAX_DIMENSIONS = 32


class Wishes:
    """Which outputs the client wants as raw bytes."""

    def __init__(self) -> None:
        self.by_default = False
        self.by_name: dict[str, bool] = {}


def read_request(body: bytes, header_length: str | None, request: InferRequest) -> Wishes:
    if header_length is not None and not (
        header_length.isdecimal() and 0 < int(header_length[:12]) <= len(body)
    ):
        raise Invalid(f"Inference-Header-Content-Length must be from 1 to the body's {len(body)} bytes")
    at = len(body) if header_length is None else int(header_length)
    written = parse_json_object(body[:at])
    wishes = Wishes()
    parameters = _mapping(written, "parameters", "the request")
    wishes.by_default = parameters.pop("binary_data_output", False) is True
    tensors.set_parameter_values(request.parameters, parameters)
    request.id = checked_text(written.get("id", ""), "id")
    if not isinstance(written.get("inputs"), list):
        raise Invalid("the request needs 'inputs', a list of tensors")
    for each in written["inputs"]:
        at = _read_input(each, body, at, request)
    if at != len(body):
        raise Invalid(f"the body has {len(body) - at} bytes that no input's binary_data_size accounts for")
    outputs = written.get("outputs") or []
    if not isinstance(outputs, list):
        raise Invalid("'outputs' must be a list")
    for each in outputs:
        name = _name(each, "output")
        parameters = _mapping(each, "parameters", f"the output '{name}'")
        wishes.by_name[name] = parameters.pop("binary_data", wishes.by_default) is True
        tensors.set_parameter_values(request.outputs.add(name=name).parameters, parameters)
    return wishes


def _read_input(written: Any, body: bytes, at: int, request: InferRequest) -> int:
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
    tensors.set_parameter_values(
        request.inputs.add(name=name, datatype=datatype, shape=shape).parameters, parameters
    )
    if size_bytes is not None:
        if type(size_bytes) is not int or not 0 <= size_bytes <= len(body) - at:
            raise Invalid(
                f"the binary_data_size of '{name}' must be from 0 to the {len(body) - at} bytes left"
            )
        request.raw_input_contents.append(body[at : at + size_bytes])
        return at + size_bytes
    if "shared_memory_region" not in parameters:
        if "data" not in written:
            raise Invalid(f"the input '{name}' has neither data nor a binary_data_size")
        raw, count = encode_values(written["data"], datatype, name)
        if count != math.prod(shape):
            raise Invalid(
                f"the input '{name}' has {count} values, but its shape {shape} needs {math.prod(shape)}"
            )
        request.raw_input_contents.append(raw)
    return at


def encode_values(data: Any, datatype: str, name: str) -> tuple[bytes, int]:
    """The raw bytes of a JSON value or of lists of them, and how many values there are."""
    if datatype == "BYTES":
        values = list(_flatten(data, name))
        if not all(isinstance(value, str) for value in values):
            raise Invalid(f"the input '{name}' takes strings")
        return tensors.pack_strings(tensors.utf8(value, f"the input '{name}'") for value in values), len(
            values
        )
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
        return [each.decode(errors="replace") for each in tensors.unpack_strings(raw)]
    if datatype == "BF16":
        raw, datatype = (np.frombuffer(raw, "<u2").astype("<u4") << 16).tobytes(), "FP32"
    return list(np.frombuffer(raw, triton_to_np_dtype(datatype)).tolist())


def response_head(response: InferResponse) -> dict[str, Any]:
    head = {"id": response.id} if response.id else {}
    return head | {"model_name": response.model_name, "model_version": response.model_version}


def write_response(response: InferResponse, wishes: Wishes) -> tuple[bytes, list[bytes]]:
    """The JSON, and the raw tensors that follow it."""
    written = response_head(response)
    if response.parameters:
        written["parameters"] = tensors.parameter_values(response.parameters)
    written["outputs"], attached = [], []
    contents = iter(response.raw_output_contents)
    for tensor in response.outputs:
        raw = next(contents, b"")
        output: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": list(tensor.shape),
        }
        parameters = tensors.parameter_values(tensor.parameters)
        if not raw and math.prod(tensor.shape):
            pass  # it went to shared memory
        elif wishes.by_name.get(tensor.name, wishes.by_default):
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
    tensors.utf8(value, what)
    return value


def _mapping(written: dict[str, Any], key: str, owner: str) -> dict[str, Any]:
    value = written.get(key) or {}
    if not isinstance(value, dict):
        raise Invalid(f"the {key} of {owner} must be a JSON object")
    return value


def as_float32(raw: bytes, datatype: str) -> bytes:
    return raw if datatype == "FP32" else np.array(decode_values(raw, datatype), "<f4").tobytes()
