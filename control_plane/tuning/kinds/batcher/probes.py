"""Live checks, straight on Triton, of what a config may safely say."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from control_plane.load.calls import Outcome
from control_plane.load.tensor_maker import Row, TensorMaker
from control_plane.load.tensor_values import as_numbers
from control_plane.triton.connection import Address, model_error

INFER = "/inference.GRPCInferenceService/ModelInfer"
MAX_BYTES = 64_000_000
TIMEOUT_S = 30
_TOLERANCE = 0.02
# A batcher that stalls sleeps for half a second.
_STALL_S = 0.35


@dataclass(frozen=True)
class RowsProof:
    rows: int  # the most that it took; 0 if it refused even one
    refusal: str = ""  # of the next size tried
    answers_change: bool = False


def prove_rows(
    address: str, maker: TensorMaker, size: int, versions: list[str], limit: int, enough_s: float, wanted: int
) -> RowsProof:
    """Sends each version ever more rows: up to `wanted`, and on while a request takes under `enough_s`."""
    random = np.random.default_rng(0)
    first = maker.row(size, random)
    row_bytes = sum(len(raw) for _, raw in first.values())
    with Address.parse(address).channel(grpc) as channel:
        infer = channel.unary_unary(INFER)

        def answers(rows: list[Row]) -> tuple[list[Any], float]:
            request, responses, started_at = maker.request(rows), [], time.perf_counter()
            for request.model_version in versions:
                raw = infer(request.SerializeToString(), timeout=TIMEOUT_S)
                responses.append(service_pb2.ModelInferResponse.FromString(raw))
            return responses, (time.perf_counter() - started_at) / len(versions)

        proven = 0
        try:
            (alone, _), (again, one_s) = answers([first]), answers([first])
            proven, seconds = 1, one_s
            while proven < limit and (proven < wanted or seconds < max(enough_s, 1.5 * one_s)):
                rows = min(proven * (4 if proven > 1 and seconds < 1.3 * one_s else 2), limit)
                if rows * row_bytes > MAX_BYTES:
                    break
                # Rows from a file may differ in shape, and a request cannot.
                others = (maker.row(size, random) for _ in range(rows - 1))
                alike = [row if shapes_of(row) == shapes_of(first) else first for row in others]
                together, seconds = answers([first, *alike])
                if any(out.shape[:1] != [rows] for response in together for out in response.outputs):
                    return RowsProof(proven, f"its answer to {rows} rows has another number of rows")
                if not all(map(_agree, alone, again, together)):
                    return RowsProof(proven, "a row's answer depends on the other rows", answers_change=True)
                proven = rows
        except grpc.RpcError as error:
            return RowsProof(proven, model_error(error.details() or "")[:200])
    return RowsProof(proven)


def stalls(burst: list[Outcome], batch_s: float) -> bool:
    """Whether answers paused while requests were queued."""
    instants = sorted([burst[0].scheduled_at, *(outcome.last_at for outcome in burst)])
    return any(later - earlier > _STALL_S + 2 * batch_s for earlier, later in itertools.pairwise(instants))


def shapes_of(row: Row) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, (shape, _) in row.items()}


def _agree(alone: Any, again: Any, together: Any) -> bool:
    """Of the outputs that are real numbers and repeatable."""
    one, two, batch = (
        {
            (out.name, *out.shape[1:]): as_numbers(raw, out.datatype)
            for out, raw in zip(response.outputs, response.raw_output_contents, strict=True)
            if "F" in out.datatype
        }
        for response in (alone, again, together)
    )

    def close(expected: Any, actual: Any) -> bool:
        slack = _TOLERANCE * float(np.abs(np.nan_to_num(expected)).max(initial=1e-6))
        return bool(np.allclose(expected, actual[: len(expected)], rtol=0, atol=slack, equal_nan=True))

    return all(
        close(one[key], batch[key])
        for key in one.keys() & two.keys() & batch.keys()
        if close(one[key], two[key])
    )
