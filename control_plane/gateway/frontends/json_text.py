"""JSON in and out, within limits. It imports little, since the processes that take large JSON load it."""

import json
from typing import Any

import pydantic_core

from control_plane.gateway.errors import Invalid, TooLarge

MAX_JSON_VALUES = 3_000_000
MAX_JSON_CONTAINERS = 300_000
# So much JSON takes a few milliseconds. More is read or written off the event loop.
INLINE_JSON_BYTES = 256 * 1024
# A tensor grows about fivefold as JSON.
INLINE_TENSOR_BYTES = 64 * 1024


def to_json(value: object) -> bytes:
    return pydantic_core.to_json(value, ensure_ascii=True)


def utf8(text: str, name: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise Invalid(f"{name} holds a lone surrogate, which is not valid Unicode") from None


def parse_json_object(raw: bytes) -> dict[str, Any]:
    # Time and memory go with the values more than the bytes.
    if len(raw) > MAX_JSON_CONTAINERS and (
        raw.count(b"[") + raw.count(b"{") > MAX_JSON_CONTAINERS or raw.count(b",") > MAX_JSON_VALUES
    ):
        raise TooLarge(
            f"the JSON has more than the limit of {MAX_JSON_VALUES:,} values or {MAX_JSON_CONTAINERS:,} "
            "lists and objects: send tensors as binary data"
        )
    try:
        value = pydantic_core.from_json(raw)
    except ValueError:
        value = _parse_slowly(raw)
    if not isinstance(value, dict):
        raise Invalid("the body must be a JSON object")
    return value


def _parse_slowly(raw: bytes) -> Any:
    """Python's own parser takes five times as long, but also reads a byte-order mark and UTF-16."""
    try:
        return json.loads(raw)
    except RecursionError:
        raise Invalid("the JSON is nested too deeply: the limit is about 1,000 levels") from None
    except ValueError as error:
        raise Invalid(f"the body is not valid JSON: {str(error)[:200]}") from None
