"""Shows, straight on Triton, that each row gets the same answer beside other rows as it gets alone.

A wrong yes would send one caller another's answer. So whatever shows nothing counts as a no.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from control_plane.load.tensor_maker import Row, TensorMaker
from control_plane.load.tensor_values import as_numbers, elements
from control_plane.triton.connection import Address, model_error
from control_plane.tuning.kinds.batcher.probes import INFER, MAX_BYTES, TIMEOUT_S, RowsProof, shapes_of

# Rows are added, within these counts, until each output has differed between two of them.
_MIN_ROWS, _MAX_ROWS = 4, 16
_DRAWS = 200
_GROWTH = 4
# Kernels differ by batch size, and so does their rounding. Other types must be equal.
_TOLERANCES = {"FP64": 2e-3, "FP32": 2e-3, "FP16": 2e-2, "BF16": 2e-2}


@dataclass(frozen=True)
class _Output:
    """Of one row."""

    datatype: str
    shape: tuple[int, ...]
    raw: bytes

    def agrees_with(self, other: "_Output") -> bool:
        if (self.datatype, self.shape) != (other.datatype, other.shape):
            return False
        if not (tolerance := _TOLERANCES.get(self.datatype)):
            return self.raw == other.raw
        ours, theirs = as_numbers(self.raw, self.datatype), as_numbers(other.raw, other.datatype)
        finite = np.abs(ours[np.isfinite(ours)])
        slack = tolerance * float(finite.mean()) if len(finite) else 0.0
        return bool(np.allclose(theirs, ours, rtol=tolerance, atol=slack, equal_nan=True))


_Answer = dict[str, _Output]
_Ask = Callable[[Sequence[Row]], list[_Answer]]


class _Refused(Exception):
    """A request of that many rows is unsafe, though a smaller one may not be."""


class _NotShown(Exception):
    pass


def prove_independent(
    address: str, maker: TensorMaker, size: int, versions: Sequence[str], limit: int, enough_s: float
) -> RowsProof:
    """On each version, in ever larger requests: up to `limit` rows, while one takes under `enough_s`."""
    random = np.random.default_rng(0)
    rows = _distinct_rows(maker, size, random)
    if len(rows) < 2:
        return RowsProof(0, "its inputs gave no two different rows of one shape to compare")
    row_bytes = max(sum(len(raw) for _, raw in row.values()) for row in rows)
    proof = RowsProof(min(limit, max(2, MAX_BYTES // max(row_bytes, 1))))
    with Address.parse(address).channel(grpc) as channel:
        for version in versions:
            ask = partial(_ask, channel.unary_unary(INFER), maker, version)
            try:
                own = _prove_version(ask, rows, proof.rows, enough_s, random)
            except (_Refused, _NotShown) as reason:
                return RowsProof(0, f"in version {version}, " * (len(versions) > 1) + str(reason))
            proof = RowsProof(own.rows, own.refusal or proof.refusal)
    return proof


def _distinct_rows(maker: TensorMaker, size: int, random: np.random.Generator) -> list[Row]:
    """Rows from a file may differ in shape, and a request cannot."""
    rows = [maker.row(size, random)]
    for _ in range(_DRAWS):
        if (row := maker.row(size, random)) not in rows and shapes_of(row) == shapes_of(rows[0]):
            rows.append(row)
        if len(rows) == _MAX_ROWS:
            break
    return rows


def _prove_version(
    ask: _Ask, rows: list[Row], limit: int, enough_s: float, random: np.random.Generator
) -> RowsProof:
    alone, telling = _answers_alone(ask, rows)

    def compare(order: Sequence[int]) -> None:
        for index, together in zip(order, ask([rows[index] for index in order]), strict=True):
            if (name := _differing(alone[index], together)) is not None:
                is_repeatable = _differing(alone[index], ask([rows[index]])[0]) is None
                fault = "depends on the other rows" if is_repeatable else "is not repeatable"
                raise _NotShown(f"its output '{name}' {fault}")

    for index in telling:
        compare([0, index])
    proven, seconds = 2, 0.0
    while proven < limit and seconds < enough_s:
        count, started_at = min(_GROWTH * proven, limit), time.perf_counter()
        # Without a pattern, which a model that moves rows about might happen to keep.
        order = [*random.permutation(len(alone)), *random.integers(len(alone), size=count)]
        try:
            compare(order[:count])
        except _Refused as refusal:
            return RowsProof(proven, str(refusal))
        proven, seconds = count, time.perf_counter() - started_at
    return RowsProof(proven)


def _answers_alone(ask: _Ask, rows: list[Row]) -> tuple[list[_Answer], list[int]]:
    """Also the rows that, between them, differ from the first in every output."""
    alone: list[_Answer] = []
    telling: dict[str, int] = {}
    for index, row in enumerate(rows):
        alone += ask([row])
        telling = dict.fromkeys(_all_differing(alone[0], alone[-1]), index) | telling
        if len(alone) >= _MIN_ROWS and telling.keys() >= alone[0].keys():
            break
    if constant := alone[0].keys() - telling.keys():
        raise _NotShown(f"its output '{min(constant)}' was the same for {len(alone)} different rows")
    if not telling:
        raise _NotShown("it gave no output")
    return alone, sorted(set(telling.values()))


def _all_differing(one: _Answer, other: _Answer) -> Iterator[str]:
    for name in sorted(one.keys() | other.keys()):
        if not (name in one and name in other and one[name].agrees_with(other[name])):
            yield name


def _differing(one: _Answer, other: _Answer) -> str | None:
    return next(_all_differing(one, other), None)


def _ask(infer: Any, maker: TensorMaker, version: str, rows: Sequence[Row]) -> list[_Answer]:
    request, count = maker.request(list(rows)), len(rows)
    request.model_version = version
    try:
        raw = infer(request.SerializeToString(), timeout=TIMEOUT_S)
    except grpc.RpcError as error:
        raise _Refused(
            f"a request of {count} rows failed: {model_error(error.details() or '')[:200]}"
        ) from None
    response = service_pb2.ModelInferResponse.FromString(raw)
    answers: list[_Answer] = [{} for _ in rows]
    for output, content in zip(response.outputs, response.raw_output_contents, strict=True):
        if output.shape[:1] != [count]:
            raise _Refused(f"its output '{output.name}' has the shape {list(output.shape)} for {count} rows")
        for answer, own in zip(answers, _split(content, output.datatype, count), strict=True):
            answer[output.name] = _Output(output.datatype, tuple(output.shape[1:]), own)
    return answers


def _split(raw: bytes, datatype: str, rows: int) -> list[bytes]:
    if datatype != "BYTES":
        return [raw[row * len(raw) // rows : (row + 1) * len(raw) // rows] for row in range(rows)]
    each = len(strings := elements(raw)) // rows
    return [b"".join(strings[row * each : (row + 1) * each]) for row in range(rows)]
