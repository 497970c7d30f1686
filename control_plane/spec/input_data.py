"""Requests' inputs, in the JSON format of perf_analyzer's `--input-data`."""

import base64
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from control_plane.errors import BadInput, brief, suggest
from control_plane.spec.text import decode_text, read_bytes

MAX_INPUT_BYTES = 256_000_000
MAX_DIMENSIONS = 16
_EXAMPLE = '{"data": [{"INPUT0": [1, 2, 3]}]}'
_TENSOR_KEYS = ("content", "shape", "b64")


@dataclass(frozen=True)
class GivenTensor:
    """One request's input, without the batch dimension. Exactly one of `values` and `raw` is set."""

    # In row-major order: numbers, bools, str, or bytes for an element that was given as base64.
    values: list[Any] | None = None
    # Little-endian, and each string after its 4-byte length.
    raw: bytes | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class InputData:
    source: str
    requests: tuple[dict[str, GivenTensor], ...]
    # How many of the requests, in order, are the steps of each sequence.
    sequence_lengths: tuple[int, ...] = ()
    # A key beside "data" that was probably meant as a shape. It matters only if one turns out to be needed.
    stray_shape_key: str | None = None


def is_shape_key(key: str) -> bool:
    return bool(re.search(r"(^|[\W_])(shapes?|dims)($|[\W_])", key, re.IGNORECASE))


def shape_advice(name: str = "INPUT0") -> str:
    key = json.dumps(name, ensure_ascii=False)
    return f'a shape goes inside its input: {key}: {{"content": [...], "shape": [...]}}'


def load_input_data(path: Path) -> InputData:
    if path.is_dir():
        raise BadInput(f"{path}: is a folder; give a JSON file such as {_EXAMPLE}")
    return parse_input_data(read_bytes(path, MAX_INPUT_BYTES), str(path))


def parse_input_data(content: bytes, source: str) -> InputData:
    if len(content) > MAX_INPUT_BYTES:
        raise BadInput(f"{source}: is larger than the limit of 256 MB for input data; keep fewer requests")
    try:
        document = json.loads(decode_text(content), object_pairs_hook=_without_repeats)
        sequences = _sequences(document)
        steps = (step for sequence in sequences for step in sequence)
        return InputData(
            source,
            tuple(_request(step, number) for number, step in enumerate(steps, 1)),
            tuple(map(len, sequences)),
            next((key[:60] for key in document if is_shape_key(key)), None),
        )
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{source}: line {error.lineno}: not valid JSON ({error.msg}); write it like {_EXAMPLE}"
        ) from None
    except RecursionError:
        raise BadInput(f"{source}: is nested too deeply; write each tensor as a flat list") from None
    except ValueError as error:
        raise BadInput(f"{source}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{brief(key)} is set twice in one object; keep one")
        mapping[key] = value
    return mapping


def _sequences(document: object) -> list[list[Any]]:
    if not isinstance(document, dict) or not isinstance(document.get("data"), list):
        raise ValueError(f'has no "data" list; write it like {_EXAMPLE}')
    # As perf_analyzer reads it: each list in the list is a sequence, and with none, the whole is one.
    entries = document["data"]
    streams = entries if any(isinstance(entry, list) for entry in entries) else [entries]
    sequences = [entry if isinstance(entry, list) else [entry] for entry in streams if entry != []]
    if not sequences:
        raise ValueError(f'"data" holds no request; write it like {_EXAMPLE}')
    return sequences


def _request(step: object, number: int) -> dict[str, GivenTensor]:
    if not isinstance(step, dict):
        raise ValueError(
            f'request {number} should map inputs\' names to values, like {{"INPUT0": [1, 2, 3]}}'
        )
    request = {}
    for name, written in step.items():
        try:
            request[name] = _tensor(written)
        except ValueError as error:
            advice = f"; if that is no input, {shape_advice()}" if is_shape_key(name) else ""
            raise ValueError(f"request {number}, input {brief(name)}: {error}{advice}") from None
    return request


def _tensor(written: object) -> GivenTensor:
    shape = None
    if isinstance(written, dict):
        for key in written:
            if key not in _TENSOR_KEYS:
                raise ValueError(f"unknown key {brief(key)}: {suggest(key, _TENSOR_KEYS)}")
        if ("content" in written) == ("b64" in written):
            raise ValueError('needs either "content" or "b64"')
        shape = _shape(written["shape"]) if "shape" in written else None
        written = written.get("content", written)
    if isinstance(written, dict) and "b64" in written:
        return GivenTensor(raw=_decoded(written["b64"]), shape=shape)
    values, nesting = _flattened(written if isinstance(written, list) else [written])
    if shape is not None and math.prod(shape) != len(values):
        raise ValueError(
            f"has {len(values):,} values, but its shape {list(shape)} needs {math.prod(shape):,}"
        )
    return GivenTensor(values=values, shape=nesting if shape is None and len(nesting) > 1 else shape)


def _shape(written: object) -> tuple[int, ...]:
    if not isinstance(written, list) or not all(type(size) is int and 0 <= size < 2**63 for size in written):
        raise ValueError('"shape" should list whole numbers, none negative, like [3, 224, 224]')
    if len(written) > MAX_DIMENSIONS:
        raise ValueError(f'"shape" has more than the limit of {MAX_DIMENSIONS} dimensions')
    return tuple(written)


def _flattened(values: list[Any]) -> tuple[list[Any], tuple[int, ...]]:
    nesting = [len(values)]
    while list in (kinds := set(map(type, values))):
        if len(kinds) > 1 or len(set(map(len, values))) > 1:
            raise ValueError(
                'its nested lists differ in length or depth; write a flat "content" and a "shape"'
            )
        if len(nesting) == MAX_DIMENSIONS:
            raise ValueError(f"is nested deeper than the limit of {MAX_DIMENSIONS} dimensions")
        nesting.append(len(values[0]))
        values = [value for row in values for value in row]
    if type(None) in kinds:
        raise ValueError("holds null; give a value, or leave out an optional input")
    if dict in kinds:
        values = [_element(value) if isinstance(value, dict) else value for value in values]
    return values, tuple(nesting)


def _element(written: dict[str, Any]) -> bytes | str:
    """Any object but base64 can only be meant as JSON text, such as an LLM's sampling parameters."""
    return _decoded(written["b64"]) if written.keys() == {"b64"} else json.dumps(written, ensure_ascii=False)


def _decoded(written: object) -> bytes:
    if isinstance(written, str):
        # The `base64` command wraps its lines, and some encoders leave the padding out.
        digits = "".join(written.split()).rstrip("=")
        try:
            return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        except ValueError:
            pass
    raise ValueError(f'"b64" should be base64 text, not {brief(written, 30)}')
