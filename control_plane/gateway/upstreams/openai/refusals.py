"""Turns a server's error into the gateway's, which keeps the server's status and body."""

import contextlib
import json
import re
import time
from email.utils import parsedate_to_datetime
from typing import Any

from control_plane.gateway import errors
from control_plane.gateway.errors import RequestError

_BY_STATUS: dict[int, type[RequestError]] = {
    404: errors.NotFound,
    413: errors.TooLarge,
    429: errors.QueueFull,
    501: errors.Unsupported,
    502: errors.Unavailable,
    503: errors.Unavailable,
    504: errors.Unavailable,
}
# As OpenAI, llama.cpp and SGLang put it.
_TOO_LONG = re.compile("context_length_exceeded|exceed_context_size|model's context length")
_MAX_RETRY_AFTER_S = 86_400


class KeyRefused(errors.Unavailable):
    """The server does not take the gateway's key, which is no fault of the client's."""


def refusal(server: str, status: int, text: str, retry_after: str = "") -> RequestError:
    if status in (401, 403):
        # Its body may quote part of the key.
        return KeyRefused(f"{server} refuses the gateway's key", retry_after_s=1)
    if not 400 <= status < 600:
        return errors.Unavailable(f"{server} answered with status {status}", retry_after_s=1)
    kind = _BY_STATUS.get(status, errors.Invalid if status < 500 else errors.Failed)
    if kind is errors.Invalid and (_TOO_LONG.search(text) or errors.TOO_LONG_FOR_VLLM.search(text)):
        kind = errors.TooLong
    wait_s = _seconds(retry_after)
    if wait_s is None and kind in (errors.QueueFull, errors.Unavailable):
        wait_s = 1
    error = kind(f"{server} answered with status {status}: {text[:1000]}", retry_after_s=wait_s)
    error.http_status = status
    with contextlib.suppress(ValueError, RecursionError):
        error.body = body if isinstance(body := json.loads(text), dict) else None
    return error


def status_in(event: dict[str, Any]) -> int:
    """Of an error that came in a stream, whose own status was 200."""
    code = event["error"].get("code") if isinstance(event["error"], dict) else None
    return code if type(code) is int else 400 if code == errors.TooLong.reason else 500


def _seconds(retry_after: str) -> float | None:
    """The header is a number of seconds, or a date."""
    try:
        is_number = re.fullmatch(r"\d+(\.\d+)?", retry_after)
        wait_s = (
            float(retry_after) if is_number else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    except ValueError:
        return None
    return min(wait_s, _MAX_RETRY_AFTER_S)
