"""Tensors as KServe's HTTP protocol writes them: in JSON, or as raw bytes behind it."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid
from control_plane.gateway.frontends.json_text import parse_json_object, to_json, utf8
from control_plane.gateway.requests.request import ResponseChunk
from control_plane.gateway.requests.tensors import (
    MAX_REQUEST_PARTS,
    VALUE_BYTES,
    Parameters,
    Tensor,
    TensorRequest,
    pack_strings,
    unpack_strings,
)
from control_plane.gateway.upstreams.upstream import ModelInfo

_MAX_DIMENSIONS, _MAX_TEXT_CHARACTERS = 32, 1000
# Each datatype's letter in `struct`, and the types that its values may have in JSON.
_NUMBERS: dict[str, tuple[str, set[type]]] = {
    "BOOL": ("?", {bool}),
    **{f"FP{bits}": (letter, {int, float}) for bits, letter in ((16, "e"), (32, "f"), (64, "d"))},
    **{f"INT{8 << power}": (letter, {int}) for power, letter in enumerate("bhiq")},
    **{f"UINT{8 << power}": (letter, {int}) for power, letter in enumerate("BHIQ")},
}


@dataclass(slots=True)
class BinaryOutputs:
    """Which outputs the client wants as raw bytes."""

    by_default: bool
    by_name: dict[str, bool]

    def json_bytes(self, chunk: ResponseChunk) -> int:
        """The size of the tensors that must be written as JSON."""
        outputs = (tensor for tensor in chunk.outputs if not self.by_name.get(tensor.name, self.by_default))
        return sum(len(tensor.data or b"") for tensor in outputs)


def json_length(body: bytes, header_length: str | None) -> int:
    if header_length is None:
        return len(body)
    if not (header_length.isdecimal() and len(header_length) < 13 and 0 < int(header_length) <= len(body)):
        raise Invalid(f"Inference-Header-Content-Length must be from 0 to the body's {len(body)} bytes")
    return int(header_length)


def read_raw_request(body: bytes, model: ModelInfo, version: str) -> tuple[TensorRequest, BinaryOutputs]:
    """A body with no JSON at all: one row of the model's only input. Its outputs are all binary."""
    if len(model.inputs) != 1:
        raise Invalid(f"a raw binary request needs a model with one input, not {len(model.inputs)}")
    ((name, spec),) = model.inputs.items()
    shape = [1, *spec.dims[1:]] if model.max_rows else list(spec.dims)
    if spec.datatype == "BYTES":
        tensor = Tensor.of_strings(name, [1] * len(shape), [body])
    else:
        if shape.count(-1) > 1:
            raise Invalid(f"a raw binary request cannot give the shape of '{name}', which has two free sizes")
        steps, rest = divmod(len(body), abs(math.prod(shape)) * VALUE_BYTES[spec.datatype])
        if rest or (steps != 1 and -1 not in shape):
            raise Invalid(
                f"{len(body)} bytes do not fill '{name}', which is {spec.datatype} of shape {shape}"
            )
        tensor = Tensor(name, spec.datatype, [steps if size == -1 else size for size in shape], body)
    return TensorRequest([tensor], version=version), BinaryOutputs(True, {})


def read_request(body: bytes, at: int, version: str) -> tuple[TensorRequest, BinaryOutputs]:
    """`at` is where its JSON ends."""
    written = parse_json_object(body[:at])
    request, binary = TensorRequest([], {}, {}, version), BinaryOutputs(False, {})
    if "parameters" in written:
        parameters = _parameters(written, "the request")
        binary.by_default = parameters.pop("binary_data_output", False) is True
        request.parameters = checked_parameters(parameters)
    if "id" in written:
        request.id = checked_text(written["id"], "id")
    inputs, outputs = written.get("inputs"), written.get("outputs") or []
    if not isinstance(inputs, list):
        raise Invalid("the request needs 'inputs', a list of tensors")
    if not isinstance(outputs, list):
        raise Invalid("'outputs' must be a list")
    if len(inputs) + len(outputs) + len(request.parameters) > MAX_REQUEST_PARTS:
        raise Invalid(f"the request has more than the limit of {MAX_REQUEST_PARTS:,} tensors and parameters")
    for tensor in inputs:
        at = _read_input(tensor, body, at, request)
    if at != len(body):
        raise Invalid(f"the body has {len(body) - at} bytes that no input's binary_data_size accounts for")
    for output in outputs:
        name = _name(output, "output")
        parameters = _parameters(output, f"the output '{name}'")
        binary.by_name[name] = parameters.pop("binary_data", binary.by_default) is True
        request.outputs[name] = checked_parameters(parameters)
    return request, binary


def _read_input(written: Any, body: bytes, at: int, request: TensorRequest) -> int:
    name = _name(written, "input")
    shape, datatype = written.get("shape"), written.get("datatype")
    if type(datatype) is not str or datatype not in VALUE_BYTES:
        datatype = checked_text(datatype, f"the datatype of '{name}'")
    if not (type(shape) is list and len(shape) <= _MAX_DIMENSIONS and _are_sizes(shape)):
        raise Invalid(f"the input '{name}' needs a shape: a list of up to {_MAX_DIMENSIONS} sizes")
    parameters = _parameters(written, f"the input '{name}'") if "parameters" in written else {}
    size_bytes, raw = parameters.pop("binary_data_size", None), None
    if parameters:
        parameters = checked_parameters(parameters)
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


def _are_sizes(shape: list[Any]) -> bool:
    for size in shape:  # noqa: SIM110 - a generator takes three times as long
        if type(size) is not int or not 0 <= size < 2**63:
            return False
    return True


def encode_values(data: Any, datatype: str, name: str) -> tuple[bytes, int]:
    """The raw bytes of a JSON value or of lists of them, and how many values there are."""
    is_flat = type(data) is list and data and type(data[0]) is not list
    values = data if is_flat else _flattened(data, name)
    if datatype == "BYTES":
        if not all(isinstance(value, str) for value in values):
            raise Invalid(f"the input '{name}' takes strings")
        return pack_strings(utf8(value, f"the input '{name}'") for value in values), len(values)
    if datatype not in _NUMBERS:
        raise Invalid(
            f"the input '{name}' cannot be {brief(datatype)} in JSON: check it, or send binary data"
        )
    letter, allowed = _NUMBERS[datatype]
    if not allowed.issuperset(map(type, values)):
        raise Invalid(f"the input '{name}' holds a value that is not {datatype}")
    try:
        return struct.pack(f"<{len(values)}{letter}", *values), len(values)
    except (OverflowError, struct.error):
        raise Invalid(f"the input '{name}' holds a value outside the range of {datatype}") from None


def _flattened(data: Any, name: str, depth: int = 0) -> list[Any]:
    if depth > _MAX_DIMENSIONS:
        raise Invalid(f"the input '{name}' is nested deeper than the limit of {_MAX_DIMENSIONS} levels")
    if type(data) is not list:
        return [data]
    if not data or type(data[0]) is not list:
        return data
    values = []
    for row in data:
        values += _flattened(row, name, depth + 1)
    return values


def decode_values(raw: bytes, datatype: str) -> Sequence[Any]:
    if datatype == "BYTES":
        return [text.decode(errors="replace") for text in unpack_strings(raw)]
    if datatype == "BF16":
        raw, datatype = (np.frombuffer(raw, "<u2").astype("<u4") << 16).tobytes(), "FP32"
    return struct.unpack(f"<{len(raw) // VALUE_BYTES[datatype]}{_NUMBERS[datatype][0]}", raw)


def response_head(chunk: ResponseChunk, request_id: str) -> dict[str, Any]:
    head = {"model_name": chunk.model, "model_version": chunk.version}
    return {"id": request_id, **head} if request_id else head


def write_response(chunk: ResponseChunk, request_id: str, binary: BinaryOutputs) -> tuple[bytes, list[bytes]]:
    """The JSON, and the raw tensors that follow it."""
    written = response_head(chunk, request_id)
    if chunk.parameters:
        written["parameters"] = chunk.parameters
    written["outputs"], attached = [], []
    for name, datatype, shape, raw, parameters in chunk.outputs:
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": shape}
        if not raw and all(shape):
            pass  # it went to shared memory
        elif binary.by_name.get(name, binary.by_default):
            parameters = {**parameters, "binary_data_size": len(raw or b"")}
            attached.append(raw or b"")
        else:
            output["data"] = decode_values(raw or b"", datatype)
        if parameters:
            output["parameters"] = parameters
        written["outputs"].append(output)
    return to_json(written), attached


def _name(written: Any, role: str) -> str:
    if not isinstance(written, dict):
        raise Invalid(f"each {role} must be a JSON object in a list")
    name = written.get("name")
    is_plain = type(name) is str and name.isascii() and len(name) <= _MAX_TEXT_CHARACTERS
    return str(name) if is_plain else checked_text(name, f"an {role}'s name")


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str) or len(value) > _MAX_TEXT_CHARACTERS:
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


def _parameters(written: dict[str, Any], owner: str) -> dict[str, Any]:
    value = written.get("parameters") or {}
    if not isinstance(value, dict):
        raise Invalid(f"the parameters of {owner} must be a JSON object")
    return value
