"""Tensors as raw bytes, little-endian and row by row. The gateway reads only the few that it must."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Parameters = dict[str, bool | int | float | str]
_LENGTH = struct.Struct("<I")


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
        every = (*(tensor.parameters for tensor in self.inputs), *self.outputs.values())
        return any("shared_memory_region" in parameters for parameters in every)

    @property
    def size_bytes(self) -> int:
        inputs = sum(len(tensor.data or b"") + len(repr(tensor.parameters)) for tensor in self.inputs)
        return inputs + len(repr((self.outputs, self.parameters))) + len(self.version) + len(self.id)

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


def first_string(data: bytes) -> bytes:
    return b"".join(unpack_strings(data, 1))
