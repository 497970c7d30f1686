"""Lets commands share a whole group of options, which typer would have each of them list again."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def with_groups(**groups: Callable[..., Any]) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Each named parameter gives way to the parameters of its function, and is passed that one's result."""

    def decorate(command: Callable[..., Result]) -> Callable[..., Result]:
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}
        parameters = [
            each.replace(kind=each.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for each in members.get(name, {name: own}).values()
        ]

        @functools.wraps(command)
        def grouped(**values: Any) -> Result:
            for name, group in groups.items():
                values[name] = group(**{member: values.pop(member) for member in members[name]})
            return command(**values)

        grouped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        grouped.__annotations__ = {each.name: each.annotation for each in parameters}
        return grouped

    return decorate
