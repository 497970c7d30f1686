"""The JSON of `generate` and `generate_stream`, where a tensor is a key with its values."""

import json
import math
from collections.abc import Mapping
from typing import Any

from control_plane.gateway.errors import Invalid
from control_plane.gateway.frontends.json_text import parse_json_object, to_json
from control_plane.gateway.frontends.kserve import json_tensors
from control_plane.gateway.requests.request import ResponseChunk
from control_plane.gateway.requests.tensors import Tensor, TensorRequest
from control_plane.gateway.upstreams.upstream import TensorSpec


def read_request(
    body: bytes, inputs: Mapping[str, TensorSpec], generates: bool, version: str
) -> TensorRequest:
    """As in Triton, a key that names an input is that input, and any other is a parameter."""
    written, request = parse_json_object(body), TensorRequest(version=version)
    request.id = json_tensors.checked_text(written.pop("id", ""), "id")
    parameters = written.pop("parameters", None) or {}
    if not isinstance(parameters, dict):
        raise Invalid("parameters must be a JSON object")
    fields = parameters | written
    if generates:
        _gather_sampling(fields, inputs)
    for name in [name for name in fields if name in inputs]:
        spec = inputs[name]
        raw, count = json_tensors.encode_values(fields.pop(name), spec.datatype, name)
        request.inputs.append(Tensor(name, spec.datatype, _shape_for(spec.dims, count, name), raw))
    request.parameters = json_tensors.checked_parameters(fields)
    return request


def write_response(chunk: ResponseChunk, request_id: str) -> bytes:
    written = json_tensors.response_head(chunk, request_id)
    written |= {key: value for key, value in chunk.parameters.items() if not key.startswith("triton_")}
    for tensor in chunk.outputs:
        values = json_tensors.decode_values(tensor.data or b"", tensor.datatype)
        written[tensor.name] = values[0] if len(values) == 1 else values
    return to_json(written)


def _gather_sampling(fields: dict[str, Any], inputs: Mapping[str, TensorSpec]) -> None:
    """Sampling parameters may be an object, and `stop` a list, though Triton's parameters take neither."""
    if "sampling_parameters" not in fields and isinstance(fields.get("stop"), list):
        names = [name for name in fields if name not in inputs and name not in ("priority", "timeout")]
        fields["sampling_parameters"] = {name: fields.pop(name) for name in names}
    if isinstance(fields.get("sampling_parameters"), dict):
        fields["sampling_parameters"] = json.dumps(fields["sampling_parameters"])


def _shape_for(dims: tuple[int, ...], count: int, name: str) -> list[int]:
    """The last variable dimension takes up the values."""
    shape = [1 if size < 0 else size for size in dims]
    if -1 in dims:
        shape[len(dims) - 1 - dims[::-1].index(-1)] = count // max(math.prod(shape), 1)
    if math.prod(shape) != count:
        raise Invalid(f"the input '{name}' has {count} values, which do not fill its shape {list(dims)}")
    return shape
