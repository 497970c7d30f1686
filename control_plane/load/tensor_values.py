"""The bytes of one input tensor, in any of Triton's data types."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import triton_to_np_dtype

from control_plane.errors import brief
from control_plane.load.makers import packed_string
from control_plane.load.texts import TextMaker

# Small enough to index most tables, and to fit every integer type.
_MAX_INTEGER = 100
_WORDS_PER_STRING = 8
_TEXTS = TextMaker(None)


class Fill(enum.Enum):
    """In the order tried: a model that refuses one kind of value may take the next."""

    RANDOM = "random values"
    BITS = "random zeros and ones"
    ONES = "ones"
    ZEROS = "zeros"


def generated(
    name: str, datatype: str, shape: Sequence[int], fill: Fill, random: np.random.Generator
) -> bytes:
    count = math.prod(shape)
    if fill is Fill.RANDOM and datatype == "BYTES":
        return b"".join(packed_string(_TEXTS.make(_WORDS_PER_STRING, random).encode()) for _ in range(count))
    numbers: NDArray[Any]
    if fill is Fill.ZEROS or (fill is not Fill.ONES and ("token_type" in name or "segment" in name)):
        numbers = np.zeros(count, np.int64)
    elif fill is Fill.ONES or "mask" in name:
        numbers = np.ones(count, np.int64)
    elif fill is Fill.BITS or datatype == "BOOL":
        numbers = random.integers(2, size=count)
    elif "INT" in datatype:
        numbers = random.integers(1, _MAX_INTEGER, count)
    else:
        numbers = random.random(count, np.float32)
    return given(numbers.tolist(), datatype) if datatype == "BYTES" else _packed(numbers, datatype)


def given(values: Sequence[Any], datatype: str) -> bytes:
    """Raises ValueError for a value that the type cannot hold."""
    if datatype == "BYTES":
        return b"".join(
            packed_string(value if isinstance(value, bytes) else str(value).encode()) for value in values
        )
    whole = "INT" in datatype or datatype == "BOOL"
    low, high = (0, 1) if datatype == "BOOL" else (-math.inf, math.inf)
    if "INT" in datatype:
        bounds = np.iinfo(triton_to_np_dtype(datatype))
        low, high = bounds.min, bounds.max
    for value in values:
        if not isinstance(value, int | float) or (
            whole and not (low <= value <= high and value == int(value))
        ):
            raise ValueError(f"{brief(value)} is not a valid {datatype}")
    return _packed(np.array(values, triton_to_np_dtype(datatype) if whole else np.float64), datatype)


def element_count(raw: bytes, datatype: str) -> int:
    if datatype != "BYTES":
        count, rest = divmod(
            len(raw), 2 if datatype == "BF16" else np.dtype(triton_to_np_dtype(datatype)).itemsize
        )
        if rest:
            raise ValueError(f"its {len(raw)} bytes are not a whole number of {datatype} values")
        return count
    count = at = 0
    while at < len(raw):
        count, at = count + 1, at + 4 + int.from_bytes(raw[at : at + 4], "little")
    return count if at == len(raw) else 0


def elements(raw: bytes) -> list[bytes]:
    """Of a BYTES tensor, each with the length before it."""
    found, at = [], 0
    while at < len(raw):
        end = at + 4 + int.from_bytes(raw[at : at + 4], "little")
        found.append(raw[at:end])
        at = end
    return found


def as_numbers(raw: bytes, datatype: str) -> NDArray[np.float64]:
    """Of a floating-point type, for comparing answers."""
    if datatype == "BF16":
        return (np.frombuffer(raw, np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return np.frombuffer(raw, triton_to_np_dtype(datatype)).astype(np.float64)


def _packed(numbers: NDArray[Any], datatype: str) -> bytes:
    if datatype == "BF16":
        return (numbers.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return numbers.astype(triton_to_np_dtype(datatype), copy=False).tobytes()
