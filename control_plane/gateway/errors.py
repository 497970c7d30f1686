"""Why a request was not answered. Each error knows its status in both protocols."""

import logging
import math
import re
import time
import traceback
from typing import Any

import grpc

from control_plane.errors import BadInput

Code = grpc.StatusCode
_REPEAT_S = 10.0
_logged_at: dict[str, float] = {}
_log = logging.getLogger(__name__)


class RequestError(Exception):
    http_status = 500
    grpc_code = Code.INTERNAL
    reason = "failed"
    # A refused request did no work, so it spends no quota.
    refused = True
    # Whether another model might take the request.
    try_fallback = False
    # What an OpenAI-compatible server answered, for a client of the same protocol.
    body: dict[str, Any] | None = None

    def __init__(
        self, message: str, *, retry_after_s: float | None = None, parameter: str | None = None
    ) -> None:
        # A message may quote a client's text, which need not be valid Unicode.
        super().__init__(message.encode(errors="backslashreplace").decode()[:1500])
        self.retry_after = None if retry_after_s is None else str(max(1, math.ceil(retry_after_s)))
        self.parameter = parameter


class Failed(RequestError):
    refused = False


class Invalid(RequestError):
    http_status, grpc_code, reason = 400, Code.INVALID_ARGUMENT, "invalid"


class TooLong(Invalid):
    reason, try_fallback = "context_length_exceeded", True


class Unauthenticated(RequestError):
    http_status, grpc_code, reason = 401, Code.UNAUTHENTICATED, "unauthenticated"


class Forbidden(RequestError):
    http_status, grpc_code, reason = 403, Code.PERMISSION_DENIED, "forbidden"


class NotFound(RequestError):
    http_status, grpc_code, reason = 404, Code.NOT_FOUND, "not_found"


class UploadStalled(RequestError):
    http_status, grpc_code, reason = 408, Code.DEADLINE_EXCEEDED, "upload_stalled"


class TooLarge(RequestError):
    http_status, grpc_code, reason = 413, Code.RESOURCE_EXHAUSTED, "too_large"


class OverQuota(RequestError):
    http_status, grpc_code, reason = 429, Code.RESOURCE_EXHAUSTED, "over_quota"


class Shed(RequestError):
    http_status, grpc_code, reason = 429, Code.RESOURCE_EXHAUSTED, "would_miss"
    try_fallback = True


class QueueFull(Shed):
    reason = "queue_full"


class SlowReader(Failed):
    http_status, grpc_code, reason = 429, Code.RESOURCE_EXHAUSTED, "slow_reader"


class Cancelled(Failed):
    http_status, grpc_code, reason = 499, Code.CANCELLED, "cancelled"


class Unsupported(RequestError):
    http_status, grpc_code, reason = 501, Code.UNIMPLEMENTED, "unsupported"


class Unavailable(RequestError):
    http_status, grpc_code, reason = 503, Code.UNAVAILABLE, "unavailable"
    try_fallback = True


class ModelDied(Unavailable):
    """Triton itself is well."""


class Abandoned(Unavailable):
    """The gateway has stopped waiting for a server that is silent."""


class DeadlinePassed(Failed):
    http_status, grpc_code, reason = 504, Code.DEADLINE_EXCEEDED, "deadline"


TOO_LONG_FOR_VLLM = re.compile("maximum (model|context) length|max_model_len")


def frames_of(error: BaseException) -> str:
    """Its kind and where it was raised. Its message is left out, since that may hold a user's text."""
    frames = traceback.extract_tb(error.__traceback__)
    places = "".join(f"\n  {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames)
    return f"{type(error).__name__}{places}"


def log_unexpected(error: BaseException) -> None:
    """One that every request meets is told only now and then."""
    now, frames = time.monotonic(), frames_of(error)
    if now - _logged_at.get(frames, -math.inf) > _REPEAT_S:
        _logged_at[frames] = now
        _log.error("an unexpected error, which is a bug in Headway: %s", frames)


def drop_frames(error: BaseException) -> None:
    """They hold the request's body, and often the error too, so only a full collection would free them."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, BadInput):
        return Invalid(str(error))
    log_unexpected(error)
    # Only the kind is told: the message could hold another tenant's text.
    return Failed(f"the gateway failed with {type(error).__name__}")
