"""Failures that are shown to the user as a line or two. Each knows its exit status."""

import difflib
from collections.abc import Callable, Iterable
from typing import TypeVar

Parsed = TypeVar("Parsed")


class HeadwayError(Exception):
    exit_status = 1


class BadInput(HeadwayError):
    exit_status = 2


class Infeasible(HeadwayError):
    exit_status = 3


class Overloaded(HeadwayError):
    """The same request may succeed later."""


def suggest(unknown: str, known: Iterable[str]) -> str:
    """The fix for a name that is not known: the nearest one, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(unknown[:100].lower(), names, n=1)
    if nearest:
        return f"did you mean '{nearest[0]}'?"
    return f"use one of: {', '.join(names)}" if names else "there are none"


def brief(value: object, limit: int = 60) -> str:
    """A user's value, quoted and short enough for a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a mapping"
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def parse_option(name: str, parse: Callable[[str], Parsed], written: str) -> Parsed:
    try:
        return parse(written)
    except (ValueError, BadInput) as error:
        raise BadInput(f"{name}: {error}") from None
