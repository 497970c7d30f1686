"""Joins requests' rows into one request, and splits its answer between them.

Rows are known only by their place, so every tensor's size is checked on the way in and on the way out.
One request that was a row short would otherwise shift the rows of all behind it.
"""

import itertools
import math
from collections.abc import Hashable, Sequence

from control_plane.gateway.errors import Invalid
from control_plane.gateway.requests.request import ResponseChunk
from control_plane.gateway.requests.tensors import VALUE_BYTES, Tensor, TensorRequest, string_offsets

# Joining more would hold up the event loop, and save next to nothing.
MAX_MERGED_BYTES = 8_000_000
# Walking more strings than this would hold up other requests, and so large a request gains little.
_MAX_STRINGS = 4096


def merge_key(request: TensorRequest, rows: int) -> Hashable | None:
    """Requests with equal keys can be joined. None is for one that must go alone."""
    key: list[object] = [request.version]
    for name, datatype, shape, data, parameters in request.inputs:
        if data is None or parameters or shape[0] != rows:
            return None
        count = math.prod(shape)
        if datatype == "BYTES":
            if count > _MAX_STRINGS:
                return None
            # Even sent alone, it would fail the whole batch that Triton put it in.
            if not string_offsets(data, count):
                raise Invalid(f"the data of the input '{name}' is not the {count} strings of its shape")
        elif len(data) != count * VALUE_BYTES.get(datatype, -1):
            return None
        key += (name, *shape[1:])
    if request.outputs or request.parameters:
        if request.uses_shared_memory:
            return None
        # As text, since 1, 1.0 and True are equal in Python and differ to Triton.
        key.append(repr((request.outputs, request.parameters)))
    return tuple(key) if request.inputs else None


def joined(requests: Sequence[TensorRequest], rows: int) -> TensorRequest:
    first = requests[0]
    inputs = [
        Tensor(name, datatype, [rows, *shape[1:]], b"".join([one.inputs[n].data or b"" for one in requests]))
        for n, (name, datatype, shape, _, _) in enumerate(first.inputs)
    ]
    return TensorRequest(inputs, first.outputs, first.parameters, first.version)


def split(answer: ResponseChunk, rows: Sequence[int]) -> list[ResponseChunk] | None:
    """An answer for each request, which had so many rows. None if some output has other rows."""
    bounds = [0, *itertools.accumulate(rows)]
    columns = []
    for name, datatype, shape, data, parameters in answer.outputs:
        if data is None or not shape or shape[0] != bounds[-1]:
            return None
        rest = shape[1:]
        row_values = math.prod(rest)
        if datatype == "BYTES":
            if not (starts := string_offsets(data, bounds[-1] * row_values)):
                return None
            offsets = [starts[row * row_values] for row in bounds]
        else:
            row_bytes = row_values * VALUE_BYTES.get(datatype, -1)
            if len(data) != bounds[-1] * row_bytes:
                return None
            offsets = [row * row_bytes for row in bounds]
        columns.append(
            [
                Tensor(name, datatype, [count, *rest], data[start:end], parameters)
                for count, start, end in zip(rows, offsets, offsets[1:], strict=False)
            ]
        )
    model, version, parameters = answer.model, answer.version, answer.parameters
    share = answer.size_bytes // bounds[-1]
    return [
        ResponseChunk(model, share * count, version, outputs, parameters)
        for count, outputs in zip(
            rows, zip(*columns, strict=True) if columns else [()] * len(rows), strict=True
        )
    ]
