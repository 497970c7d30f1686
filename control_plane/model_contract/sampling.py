"""Sampling parameters. Names and defaults are vLLM's."""

import contextlib
import json
import math
import re
from dataclasses import dataclass, fields
from typing import Any

from control_plane.errors import BadInput, brief, suggest

# The first leaves room for a schema that is written as a string.
MAX_JSON_BYTES, MAX_SCHEMA_BYTES = 262_144, 100_000
MAX_LOGPROBS, MAX_BIASED_TOKENS = 20, 1024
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
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None  # how many of the likeliest tokens, beside the chosen one
    structured_outputs: str = ""  # the JSON schema that it names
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
    if key == "logit_bias":
        return _biases(value)
    if key == "structured_outputs":
        return _schema(value)
    if key == "ignore_eos":
        if isinstance(value, bool):
            return value
        raise BadInput(f"ignore_eos must be true or false, not {brief(value)}")
    kind, low, high, rule = {
        "max_tokens": (int, 1, 2**31, "a whole number of at least 1"),
        "eos_after": (int, 1, 2**31, "a whole number of at least 1"),
        "temperature": (float, 0, 100, "a number from 0 to 100"),
        "top_p": (float, math.ulp(0), 1, "a number above 0 and at most 1"),
        "min_p": (float, 0, 1, "a number from 0 to 1"),
        "presence_penalty": (float, -2, 2, "a number from -2 to 2"),
        "frequency_penalty": (float, -2, 2, "a number from -2 to 2"),
        "repetition_penalty": (float, 0.01, 100, "a number from 0.01 to 100"),
        "logprobs": (int, 0, MAX_LOGPROBS, f"a whole number from 0 to {MAX_LOGPROBS}"),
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


def _biases(value: Any) -> tuple[tuple[int, float], ...]:
    if not (
        isinstance(value, dict)
        and len(value) <= MAX_BIASED_TOKENS
        and all(re.fullmatch(r"[0-9]{1,9}", token) for token in value)
        and all(type(bias) in (int, float) and abs(bias) <= 100 for bias in value.values())
    ):
        raise BadInput(f"logit_bias must map up to {MAX_BIASED_TOKENS} token ids to numbers from -100 to 100")
    return tuple((int(token), float(bias)) for token, bias in value.items())


def _schema(value: Any) -> str:
    """Triton's vLLM backend takes the object as JSON text, and vLLM the schema within it too."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(value) if isinstance(value, str) else value:
            case {"json_object": True, **rest} if not rest:
                return '{"type": "object"}'
            case {"json": written, **rest} if not rest:
                if isinstance(schema := json.loads(written) if isinstance(written, str) else written, dict):
                    return json.dumps(schema)
    raise BadInput('structured_outputs must be {"json": SCHEMA} or {"json_object": true}')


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
