"""Tensors as raw bytes, little-endian and row by row. The gateway reads only the few that it must."""

import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Parameters = dict[str, bool | int | float | str]
# Of tensors and parameters. Reading more would hold up every other request.
MAX_REQUEST_PARTS = 10_000
_MAX_SIGNATURE_PARTS = 1000
_LENGTH = struct.Struct("<I")
VALUE_BYTES = {
    "BOOL": 1,
    "BF16": 2,
    **{f"FP{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"{sign}INT{bits}": bits // 8 for sign in ("", "U") for bits in (8, 16, 32, 64)},
}


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | None  # None if it lies in shared memory
    parameters: Mapping[str, bool | int | float | str] = {}

    @classmethod
    def of_strings(cls, name: str, shape: Sequence[int], strings: Iterable[bytes]) -> "Tensor":
        return cls(name, "BYTES", shape, pack_strings(strings))


@dataclass(slots=True)
class TensorRequest:
    inputs: list[Tensor] = field(default_factory=list)
    # Those that are asked for, each with its parameters. None at all means every one.
    outputs: dict[str, Parameters] = field(default_factory=dict)
    parameters: Parameters = field(default_factory=dict)
    version: str = ""
    id: str = ""

    @property
    def uses_shared_memory(self) -> bool:
        for tensor in self.inputs:
            if tensor.parameters and "shared_memory_region" in tensor.parameters:
                return True
        return bool(self.outputs) and any("shared_memory_region" in own for own in self.outputs.values())

    @property
    def size_bytes(self) -> int:
        size_bytes = len(self.version) + len(self.id)
        for _, _, _, data, parameters in self.inputs:
            size_bytes += len(data or b"") + (len(repr(parameters)) if parameters else 0)
        if self.outputs or self.parameters:
            size_bytes += len(repr((self.outputs, self.parameters)))
        return size_bytes

    def signature(self) -> Hashable | None:
        """Equal for requests that differ only in their values. None for one with strings, or long text."""
        parts: list[object] = [self.version]
        for name, datatype, shape, data, parameters in self.inputs:
            if parameters or data is None or datatype == "BYTES":
                return None
            parts += (name, datatype, len(data), *shape)
        if self.outputs or self.parameters:
            parts.append(text := repr((self.outputs, self.parameters)))
            if len(text) > _MAX_SIGNATURE_PARTS:
                return None
        return tuple(parts) if len(parts) + len(self.version) <= _MAX_SIGNATURE_PARTS else None

    def data(self, name: str) -> bytes | None:
        return next((tensor.data or b"" for tensor in self.inputs if tensor.name == name), None)

    def string(self, name: str) -> bytes | None:
        return None if (data := self.data(name)) is None else first_string(data)

    def flag(self, name: str) -> bool | None:
        return None if (data := self.data(name)) is None else any(data)


def pack_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(string)) + string for string in strings)


def unpack_strings(data: bytes, limit: int | None = None) -> list[bytes]:
    strings: list[bytes] = []
    at = 0
    while at + _LENGTH.size <= len(data) and len(strings) != limit:
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        strings.append(data[start:at])
    return strings


def string_offsets(data: bytes, count: int) -> list[int] | None:
    """Where each string starts, and where the last ends. None unless the data is exactly so many."""
    offsets, at, last = [0], 0, len(data) - _LENGTH.size
    while at <= last and len(offsets) <= count:
        offsets.append(at := at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0])
    return offsets if at == len(data) and len(offsets) == count + 1 else None


def first_string(data: bytes) -> bytes:
    return b"".join(unpack_strings(data, 1))
