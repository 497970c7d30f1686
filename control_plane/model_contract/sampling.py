"""Sampling parameters. Names and defaults are vLLM's."""

import json
import math
from dataclasses import dataclass, fields
from typing import Any

from control_plane.errors import BadInput, brief, suggest

MAX_JSON_BYTES = 65_536
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
DEFAULT_MAX_TOKENS = 16
# Below this, dividing by the temperature overflows, and the choice is greedy anyway.
_GREEDY_BELOW = 1e-5
# Triton's own `generate` examples put `stream` among the parameters.
_NOT_SAMPLING = ("stream", "priority", "timeout", "triton_", "headway_", "binary_data")


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = DEFAULT_MAX_TOKENS  # None: as many as the context holds
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    # For load tests, and not vLLM's. Only the stop check may read it, or a scheduler would know the future.
    eos_after: int | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_k == 1


SAMPLING_KEYS = frozenset(field.name for field in fields(Sampling))


def written_sampling(raw: bytes | None, request_parameters: dict[str, Any]) -> dict[str, Any]:
    """From the `sampling_parameters` tensor, or else the request's parameters, which `generate` fills."""
    if raw is None:
        return {key: value for key, value in request_parameters.items() if not key.startswith(_NOT_SAMPLING)}
    if len(raw) > MAX_JSON_BYTES:
        raise BadInput(f"sampling_parameters is longer than the limit of {MAX_JSON_BYTES} bytes")
    try:
        written = json.loads(raw or "{}")
    except (ValueError, RecursionError) as error:
        raise BadInput(f"sampling_parameters is not valid JSON: {error}") from None
    if not isinstance(written, dict):
        raise BadInput('sampling_parameters must be a JSON object, such as {"max_tokens": 32}')
    return written


def parse_sampling(written: dict[str, Any]) -> Sampling:
    given: dict[str, Any] = {}
    for key, value in written.items():
        if key not in SAMPLING_KEYS:
            raise BadInput(f"unknown sampling parameter {brief(key)}: {suggest(key, SAMPLING_KEYS)}")
        if value is not None or key == "max_tokens":
            given[key] = value if value is None else _checked(key, value)
    return Sampling(**given)


def _checked(key: str, value: Any) -> Any:
    if key == "stop":
        return _stop_strings(value)
    if key == "ignore_eos":
        if isinstance(value, bool):
            return value
        raise BadInput(f"ignore_eos must be true or false, not {brief(value)}")
    kind, low, high, rule = {
        "max_tokens": (int, 1, 2**31, "a whole number of at least 1"),
        "eos_after": (int, 1, 2**31, "a whole number of at least 1"),
        "temperature": (float, 0, 100, "a number from 0 to 100"),
        "top_p": (float, math.ulp(0), 1, "a number above 0 and at most 1"),
        "top_k": (int, -1, 2**31, "a whole number of at least 1, or 0 or -1 for no limit"),
        "seed": (int, -(2**63), 2**64 - 1, "a whole number of at most 64 bits"),
    }[key]
    number = value
    if isinstance(value, str):
        # Triton's request parameters hold no fractions in older clients, which send them as text.
        try:
            number = kind(value)
        except ValueError:
            number = None
    if type(number) not in (int, float) or not low <= number <= high or (kind is int and number % 1):
        raise BadInput(f"{key} must be {rule}, not {brief(value)}")
    return kind(number)


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if (
        not isinstance(strings, list)
        or len(strings) > MAX_STOP_STRINGS
        or not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_CHARACTERS for text in strings)
    ):
        raise BadInput(
            f"stop must be a string or a list of at most {MAX_STOP_STRINGS}, "
            f"each of 1 to {MAX_STOP_CHARACTERS} characters"
        )
    return tuple(strings)
