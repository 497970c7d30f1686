"""Requests for any model: generated from its config, or read from a user's file."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tritonclient.grpc import model_config_pb2, service_pb2

from control_plane.errors import BadInput, brief, suggest
from control_plane.load import tensor_values
from control_plane.load.calls import Call, Message, Metadata, no_request
from control_plane.load.makers import RequestMaker, packed_string
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.sequences import SequenceCall, SequenceRules
from control_plane.load.tensor_values import Fill
from control_plane.spec.input_data import GivenTensor, InputData, is_shape_key, shape_advice
from control_plane.spec.trace import MAX_TOKENS
from control_plane.spec.workload import Workload
from control_plane.triton import ragged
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
        members: Mapping[str, ModelConfig] | None = None,
    ) -> None:
        """`members` are an ensemble's, at any depth. Their configs say how its requests are batched."""
        self.notes: list[str] = []
        self.streams, self.fill = streams, Fill.RANDOM
        self._model, self._configs = model, {**(members or {}), model: config}
        self._sequence_rules = SequenceRules.of(self._configs.values()) if sequences else None
        self._evenly_spaced = workload.arrivals == "constant" and not workload.replay
        self._inputs = {
            tensor.name: _Input(
                model_config_pb2.DataType.Name(tensor.data_type)
                .removeprefix("TYPE_")
                .replace("STRING", "BYTES"),
                tuple(tensor.dims),
                tensor.optional,
                config.max_batch_size > 0 and not tensor.is_shape_tensor,
            )
            for tensor in config.input
        }
        stated = {name: self._stated_shape(name, shape) for name, shape in workload.shapes.items()}
        self._given: dict[int, list[Row]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._sequences: list[list[Message]] = []
        if data:
            rows = self._read(data, stated)
            for row in rows:
                self._given.setdefault(_size(row), []).append(row)
            sizes = tuple(map(_size, rows if len(self._given) > 1 else rows[:1]))
            shapes = {name: {row[name][0] if name in row else None for row in rows} for name in self._inputs}
            varying = {name for name in shapes if len(shapes[name]) > 1}
            self._keep_sequences(rows, data.sequence_lengths)
        else:
            self._choose_shapes(stated, workload.states_lengths)
            varying = {name for name, shape in self._shapes.items() if _LENGTH in shape}
            sizes = () if varying else (1,)
        self.limits = LengthLimits(MAX_TOKENS, generates=False, sizes=sizes)
        self.has_tokens = not sizes
        self._blocking = blocking = ragged.blocking_inputs(self._configs, model, varying)
        batchers = [member for member in blocking if self._configs[member].max_batch_size]
        self.sizes_mix = not batchers
        for member in batchers:
            self.notes.append(
                f"its requests differ in shape, and Triton batches only like with like, since '{member}' "
                f"has no allow_ragged_batch on {', '.join(map(repr, blocking[member]))}"
            )
        self.notes += ragged.misplaced_flag_notes(self._configs)

    def sizes_mix_in(self, member: str) -> bool:
        return member not in self._blocking

    def try_other_values(self) -> bool:
        later = list(Fill)[list(Fill).index(self.fill) + 1 :]
        if self._given or not later:
            return False
        self.fill = later[0]
        return True

    def message(self, size: int, output_tokens: int, random: np.random.Generator) -> Message:
        return self._message(self.row(size, random))

    def call(self, message: Message, metadata: Metadata, class_index: int) -> Call:
        if self._sequence_rules:
            return SequenceCall([message], self._sequence_rules, metadata, class_index)
        return super().call(message, metadata, class_index)

    def calls(
        self, schedule: Schedule, random: np.random.Generator, metadata: Sequence[Metadata] = ((),)
    ) -> list[Call]:
        """A schedule counts steps, so only some of its arrivals start a sequence."""
        if not (self._sequences and self._sequence_rules):
            return super().calls(schedule, random, metadata)
        sequences, left = [], len(schedule)
        while left:
            sequences.append(steps := self._sequences[random.integers(len(self._sequences))][:left])
            left -= len(steps)
        if self._evenly_spaced:
            starts = np.arange(len(sequences)) * len(schedule) // len(sequences)
        else:
            # Every nth arrival would be smoother than the arrivals are. A random few keep their bursts.
            starts = random.choice(len(schedule), len(sequences), replace=False)
        calls: list[Call] = [no_request] * len(schedule)
        for start, steps in zip(starts.tolist(), sequences, strict=True):
            class_index = int(schedule.classes[start])
            calls[start] = SequenceCall(steps, self._sequence_rules, metadata[class_index], class_index)
        return calls

    def row(self, size: int, random: np.random.Generator) -> Row:
        if self._given:
            return self._given[size][random.integers(len(self._given[size]))]
        row = {}
        for name, dims in self._shapes.items():
            shape = tuple(size if dim == _LENGTH else dim for dim in dims)
            raw = tensor_values.generated(name, self._inputs[name].datatype, shape, self.fill, random)
            row[name] = (shape, raw)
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

    def _message(self, row: Row) -> Message:
        return Message(self.request([row]).SerializeToString(), self.streams)

    def _keep_sequences(self, rows: list[Row], lengths: tuple[int, ...]) -> None:
        if not self._sequence_rules or self._sequence_rules.iterative or max(lengths, default=1) == 1:
            return
        messages = map(self._message, rows)
        self._sequences = [list(itertools.islice(messages, length)) for length in lengths]
        self.notes.append(
            f"its sequences have {len(rows) / len(lengths):.3g} steps on average; "
            "each step counts as a request, and is sent when the one before is answered"
        )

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
        return tuple(next(variable) if dim == -1 else dim for dim in dims)

    def _choose_shapes(self, stated: dict[str, tuple[int, ...]], has_lengths: bool) -> None:
        sent = [name for name, spec in self._inputs.items() if name in stated or not spec.optional]
        # Such as a mask beside its token ids.
        by_dims = {self._inputs[name].dims: shape for name, shape in stated.items()}
        for name in sent or self._inputs:
            spec = self._inputs[name]
            shape = stated.get(name) or by_dims.get(spec.dims, spec.dims)
            if -1 in shape and not (has_lengths and shape.count(-1) == 1 and spec.datatype != "BYTES"):
                assumed = 1 if spec.datatype == "BYTES" else ASSUMED_DIMENSION
                shape = tuple(assumed if dim == -1 else dim for dim in shape)
                self.notes.append(
                    f"assumed the shape {list(shape)} for '{name}': set `shapes` in the workload"
                )
            if abs(math.prod(shape)) > MAX_REQUEST_VALUES:
                raise BadInput(
                    f"the input '{name}' would hold more than the limit of {MAX_REQUEST_VALUES:,} values"
                )
            self._shapes[name] = shape

    def _read(self, data: InputData, stated: dict[str, tuple[int, ...]]) -> list[Row]:
        self._refuse_unknown_names(data)
        rows = []
        for number, tensors in enumerate(data.requests, 1):
            where, row = f"{data.source}: request {number}", {}
            for name, tensor in tensors.items():
                try:
                    row[name] = _given_tensor(tensor, self._inputs[name], stated.get(name))
                except _WrongShape as error:
                    stray = f'; the {data.stray_shape_key!r} beside "data" is not read' * bool(
                        data.stray_shape_key
                    )
                    raise BadInput(f"{where}: '{name}': {error}{stray}; {shape_advice(name)}") from None
                except (ValueError, OverflowError) as error:
                    raise BadInput(f"{where}: '{name}': {error}") from None
            if absent := [
                name for name, spec in self._inputs.items() if not spec.optional and name not in row
            ]:
                raise BadInput(f"{where} lacks the input '{absent[0]}' of '{self._model}': add it")
            rows.append(row)
        return rows

    def _refuse_unknown_names(self, data: InputData) -> None:
        """Before any values are judged, since a misplaced key may be the reason that they do not fit."""
        for number, tensors in enumerate(data.requests, 1):
            where = f"{data.source}: request {number}"
            unknown = [name for name in tensors if name not in self._inputs]
            if stray := next(filter(is_shape_key, unknown), None):
                inputs = [name for name in tensors if name in self._inputs] or list(self._inputs)
                variable = {name: self._inputs[name].dims.count(-1) for name in inputs}
                meant = max(inputs, key=lambda name: (name in stray, variable[name]), default="INPUT0")
                raise BadInput(
                    f"{where}: the key {brief(stray)} stands among the inputs, and '{self._model}' has "
                    f"none of that name; {shape_advice(meant)}"
                )
            for name in unknown:
                self._input(name, where)


class _WrongShape(ValueError):
    pass


def _size(row: Row) -> int:
    return max(1, sum(math.prod(shape) for shape, _ in row.values()))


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
    inferred = tuple(count // fixed if dim == -1 else dim for dim in spec.dims)
    written = [tensor.shape, tensor.shape[1:]] if tensor.shape else [stated, inferred]
    for shape in written:
        if shape and _fits(shape, spec.dims) and math.prod(shape) == count:
            return shape, raw
    raise _WrongShape(
        f"its {count} values do not fit {list(tensor.shape or spec.dims)}, and the model takes "
        f"{list(spec.dims)} for one row, without the batch"
    )
