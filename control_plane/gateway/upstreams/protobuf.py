"""KServe's gRPC messages for inference, to and from the gateway's own types."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2
from tritonclient.utils import triton_to_np_dtype

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid
from control_plane.gateway.requests.request import ResponseChunk
from control_plane.gateway.requests.tensors import (
    MAX_REQUEST_PARTS,
    Parameters,
    Tensor,
    TensorRequest,
    pack_strings,
)

SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
FINAL_PARAMETER = "triton_final_response"
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_CONTENTS_FIELDS = {
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
    **{f"{sign}INT{bits}": f"{sign.lower()}int_contents" for sign in ("", "U") for bits in (8, 16, 32)},
}


def parse_request(raw: bytes) -> Any:
    try:
        return service_pb2.ModelInferRequest.FromString(raw)
    except DecodeError:
        raise Invalid("the request is not a valid ModelInferRequest") from None


def read_request(message: Any) -> tuple[str, TensorRequest]:
    """With the name of its model."""
    tensors, asked = message.inputs, message.outputs
    _require_few(parts := len(tensors) + len(asked) + len(message.parameters))
    inputs, raw_contents = [], iter(message.raw_input_contents)
    for tensor in tensors:
        parameters, data = {}, None
        if given := tensor.parameters:
            _require_few(parts := parts + len(given))
            parameters = read_parameters(given)
        if tensor.HasField("contents"):
            if message.raw_input_contents:
                raise Invalid(f"the input {brief(tensor.name)} has contents, beside raw_input_contents")
            data = _typed_data(tensor)
        elif "shared_memory_region" not in parameters:
            data = next(raw_contents, b"")
        inputs.append(Tensor(tensor.name, tensor.datatype, tensor.shape[:], data, parameters))
    outputs = {}
    for output in asked:
        _require_few(parts := parts + len(output.parameters))
        outputs[output.name] = read_parameters(output.parameters)
    parameters = read_parameters(message.parameters)
    return message.model_name, TensorRequest(inputs, outputs, parameters, message.model_version, message.id)


def _require_few(parts: int) -> None:
    if parts > MAX_REQUEST_PARTS:
        raise Invalid(f"the request has more than the limit of {MAX_REQUEST_PARTS:,} tensors and parameters")


def write_request(model: str, request: TensorRequest) -> bytes:
    message = service_pb2.ModelInferRequest(model_name=model, model_version=request.version, id=request.id)
    _write_parameters(message, request.parameters)
    for name, datatype, shape, data, parameters in request.inputs:
        _write_parameters(message.inputs.add(name=name, datatype=datatype, shape=shape), parameters)
        if data is not None:
            message.raw_input_contents.append(data)
    for name, parameters in request.outputs.items():
        _write_parameters(message.outputs.add(name=name), parameters)
    return bytes(message.SerializeToString())


def read_response(message: Any, size_bytes: int) -> ResponseChunk:
    # An output that went to shared memory has empty contents.
    contents = itertools.chain(message.raw_output_contents, itertools.repeat(b""))
    outputs = [
        Tensor(tensor.name, tensor.datatype, tensor.shape[:], data, read_parameters(tensor.parameters))
        for tensor, data in zip(message.outputs, contents, strict=False)
    ]
    parameters = read_parameters(message.parameters)
    return ResponseChunk(message.model_name, size_bytes, message.model_version, outputs, parameters)


def write_response(message: Any, chunk: ResponseChunk, request_id: str) -> None:
    message.model_name, message.model_version, message.id = chunk.model, chunk.version, request_id
    _write_parameters(message, chunk.parameters)
    for name, datatype, shape, data, parameters in chunk.outputs:
        _write_parameters(message.outputs.add(name=name, datatype=datatype, shape=shape), parameters)
        message.raw_output_contents.append(data)


def read_parameters(parameters: Any) -> Parameters:
    if not parameters:
        return {}
    # A map's order differs from one message to the next, and a cache key must not.
    kinds = ((key, parameters[key].WhichOneof("parameter_choice")) for key in sorted(parameters))
    return {key: getattr(parameters[key], kind) for key, kind in kinds if kind}


def _write_parameters(message: Any, parameters: Mapping[str, Any]) -> None:
    for key, value in parameters.items():
        is_unsigned = type(value) is int and value >= 2**63
        setattr(
            message.parameters[key], "uint64_param" if is_unsigned else _PARAMETER_FIELDS[type(value)], value
        )


def _typed_data(tensor: Any) -> bytes:
    contents, datatype = tensor.contents, tensor.datatype
    wanted = _CONTENTS_FIELDS.get(datatype)
    if wanted is None or any(field.name != wanted for field, _ in contents.ListFields()):
        place = wanted or "raw_input_contents"
        raise Invalid(f"the input {brief(tensor.name)} is {brief(datatype)}, so its values belong in {place}")
    values = getattr(contents, wanted)
    if datatype == "BYTES":
        return pack_strings(values)
    dtype = np.dtype(triton_to_np_dtype(datatype))
    if dtype.kind == "f":
        # On the wire they are raw already, and reading an image's values one by one takes 50 times as long.
        contents.DiscardUnknownFields()
        wire: bytes = contents.SerializeToString()
        return wire[len(wire) - len(values) * dtype.itemsize :]
    return np.array(values[:], "u8" if dtype.kind == "u" else "i8").astype(dtype).tobytes()
