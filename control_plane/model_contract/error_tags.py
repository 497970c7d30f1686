"""Tags that tell a program why a request was refused. On a stream, Triton carries only an error's text."""

import enum


class ErrorTag(enum.StrEnum):
    QUEUE_FULL = "queue_full"
    WOULD_MISS = "would_miss"
    TOO_LONG = "context_length_exceeded"
    # These say no more than a status code, so they are used only on streams.
    INVALID = "invalid"
    UNAVAILABLE = "unavailable"


def tagged(message: str, tag: ErrorTag) -> str:
    return f"{message} [{tag}]"


def split_tag(message: str) -> tuple[str, ErrorTag | None]:
    """Only a tag at the very end counts, so that a user's quoted text cannot forge one."""
    for tag in ErrorTag:
        if message.endswith(suffix := tagged("", tag)):
            return message.removesuffix(suffix), tag
    return message, None
