"""Requests for any model: generated from its config, or read from a user's file."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tritonclient.grpc import model_config_pb2, service_pb2

from control_plane.errors import BadInput, brief, suggest
from control_plane.load import tensor_values
from control_plane.load.calls import Message
from control_plane.load.makers import RequestMaker, packed_string
from control_plane.load.schedule import LengthLimits
from control_plane.load.tensor_values import Fill
from control_plane.spec.input_data import GivenTensor, InputData
from control_plane.spec.workload import MAX_TOKENS, Workload
from control_plane.triton.configs import ModelConfig

ASSUMED_DIMENSION = 16
MAX_REQUEST_VALUES = 50_000_000
_LENGTH = -1  # a dimension that takes each request's length

# By input: a row's shape and bytes.
Row = dict[str, tuple[tuple[int, ...], bytes]]


@dataclass(frozen=True)
class _Input:
    datatype: str
    dims: tuple[int, ...]
    optional: bool
    batched: bool


class TensorMaker(RequestMaker):
    def __init__(
        self,
        model: str,
        config: ModelConfig,
        workload: Workload,
        data: InputData | None = None,
        *,
        streams: bool = False,
        sequences: bool = False,
    ) -> None:
        self.notes: list[str] = []
        self.streams, self.fill = streams, Fill.RANDOM
        self._model, self._sequences = model, sequences
        self._inputs = {
            each.name: _Input(
                model_config_pb2.DataType.Name(each.data_type)
                .removeprefix("TYPE_")
                .replace("STRING", "BYTES"),
                tuple(each.dims),
                each.optional,
                config.max_batch_size > 0 and not each.is_shape_tensor,
            )
            for each in config.input
        }
        stated = {name: self._stated_shape(name, shape) for name, shape in workload.shapes.items()}
        self._given: dict[int, list[Row]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        if data:
            sizes = self._read(data, stated)
        else:
            self._choose_shapes(stated, workload.states_lengths)
            sizes = () if any(_LENGTH in shape for shape in self._shapes.values()) else (1,)
        self.limits = LengthLimits(MAX_TOKENS, generates=False, sizes=sizes)
        self.has_tokens = not sizes
        self.sizes_mix = len(set(sizes)) == 1 or any(each.allow_ragged_batch for each in config.input)
        if not self.sizes_mix and config.max_batch_size > 1:
            self.notes.append("its requests differ in shape, and Triton batches only like with like")

    @property
    def generates_values(self) -> bool:
        return not self._given

    def try_other_values(self) -> bool:
        later = list(Fill)[list(Fill).index(self.fill) + 1 :]
        if self._given or not later:
            return False
        self.fill = later[0]
        return True

    def message(self, size: int, output_tokens: int, random: np.random.Generator) -> Message:
        request = self.request([self.row(size, random)])
        if self._sequences:
            request.parameters["sequence_id"].int64_param = int(random.integers(1, 2**31))
            request.parameters["sequence_start"].bool_param = request.parameters[
                "sequence_end"
            ].bool_param = True
        return Message(request.SerializeToString(), self.streams)

    def row(self, size: int, random: np.random.Generator) -> Row:
        if self._given:
            return self._given[size][random.integers(len(self._given[size]))]
        row = {}
        for name, dims in self._shapes.items():
            shape = tuple(size if each == _LENGTH else each for each in dims)
            row[name] = (
                shape,
                tensor_values.generated(name, self._inputs[name].datatype, shape, self.fill, random),
            )
        return row

    def request(self, rows: list[Row]) -> Any:
        """The rows must have one shape."""
        request = service_pb2.ModelInferRequest(model_name=self._model)
        for name, (shape, raw) in rows[0].items():
            spec = self._inputs[name]
            request.inputs.add(
                name=name, datatype=spec.datatype, shape=[len(rows)] * spec.batched + list(shape)
            )
            request.raw_input_contents.append(b"".join(row[name][1] for row in rows) if spec.batched else raw)
        return request

    def _input(self, name: str, where: str) -> _Input:
        if name not in self._inputs:
            raise BadInput(
                f"{where}: '{self._model}' has no input {brief(name)}: {suggest(name, self._inputs)}"
            )
        return self._inputs[name]

    def _stated_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A user may give all the dimensions, or only the variable ones."""
        dims = self._input(name, "the workload's shapes").dims
        if _fits(shape, dims):
            return shape
        if len(shape) != dims.count(-1):
            raise BadInput(
                f"the workload's shapes: {list(shape)} does not fit the input '{name}' of '{self._model}', "
                f"which is {list(dims)} without the batch"
            )
        variable = iter(shape)
        return tuple(next(variable) if each == -1 else each for each in dims)

    def _choose_shapes(self, stated: dict[str, tuple[int, ...]], has_lengths: bool) -> None:
        sent = [name for name, each in self._inputs.items() if name in stated or not each.optional]
        # Such as a mask beside its token ids.
        by_dims = {self._inputs[name].dims: shape for name, shape in stated.items()}
        for name in sent or self._inputs:
            spec = self._inputs[name]
            shape = stated.get(name) or by_dims.get(spec.dims, spec.dims)
            if -1 in shape and not (has_lengths and shape.count(-1) == 1 and spec.datatype != "BYTES"):
                assumed = 1 if spec.datatype == "BYTES" else ASSUMED_DIMENSION
                shape = tuple(assumed if each == -1 else each for each in shape)
                self.notes.append(
                    f"assumed the shape {list(shape)} for '{name}': set `shapes` in the workload"
                )
            if abs(math.prod(shape)) > MAX_REQUEST_VALUES:
                raise BadInput(
                    f"the input '{name}' would hold more than the limit of {MAX_REQUEST_VALUES:,} values"
                )
            self._shapes[name] = shape

    def _read(self, data: InputData, stated: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
        sizes = []
        for number, tensors in enumerate(data.requests, 1):
            where, row = f"{data.source}: request {number}", {}
            for name, tensor in tensors.items():
                try:
                    row[name] = _given_tensor(tensor, self._input(name, where), stated.get(name))
                except (ValueError, OverflowError) as error:
                    raise BadInput(f"{where}: '{name}': {error}") from None
            if absent := [
                name for name, each in self._inputs.items() if not each.optional and name not in row
            ]:
                raise BadInput(f"{where} lacks the input '{absent[0]}' of '{self._model}': add it")
            sizes.append(size := max(1, sum(math.prod(shape) for shape, _ in row.values())))
            self._given.setdefault(size, []).append(row)
        return tuple(sizes) if len(self._given) > 1 else (sizes[0],)


def _fits(shape: tuple[int, ...], dims: tuple[int, ...]) -> bool:
    return len(shape) == len(dims) and all(
        wanted in (-1, size) for size, wanted in zip(shape, dims, strict=True)
    )


def _given_tensor(
    tensor: GivenTensor, spec: _Input, stated: tuple[int, ...] | None
) -> tuple[tuple[int, ...], bytes]:
    raw = tensor_values.given(tensor.values or [], spec.datatype) if tensor.raw is None else tensor.raw
    count = tensor_values.element_count(raw, spec.datatype)
    if not count and tensor.raw:
        # A file, such as an image, that is one string and has no length before it.
        raw, count = packed_string(raw), 1
    fixed = abs(math.prod(spec.dims))
    inferred = tuple(count // fixed if each == -1 else each for each in spec.dims)
    written = [tensor.shape, tensor.shape[1:]] if tensor.shape else [stated, inferred]
    for shape in written:
        if shape and _fits(shape, spec.dims) and math.prod(shape) == count:
            return shape, raw
    raise ValueError(
        f"its {count} values do not fit {list(tensor.shape or spec.dims)}, and the model takes "
        f'{list(spec.dims)} without the batch: give one row, with a "shape" that matches'
    )
