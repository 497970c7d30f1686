"""What all kinds of settings share: users see and change them by name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

from control_plane.errors import BadInput, brief, suggest
from control_plane.tuning.result import Described


class Settable(Protocol):
    def describe(self) -> Described: ...

    def changed(self, values: Mapping[str, str]) -> Self:
        """Raises BadInput for a name or a value that makes no sense."""

    def __hash__(self) -> int: ...


Settings = TypeVar("Settings", bound=Settable)


@dataclass(frozen=True)
class AsItIs:
    """The settings of a server that is measured and never changed."""

    def describe(self) -> Described:
        return {}

    def changed(self, values: Mapping[str, str]) -> Self:
        if values:
            raise unknown_setting(min(values), ())
        return self


def unknown_setting(name: str, known: Iterable[str]) -> BadInput:
    return BadInput(f"there is no setting {brief(name)}: {suggest(name, known)}")


def in_words(settings: Settable) -> str:
    return ", ".join(f"{key} {value}" for key, value in settings.describe().items())


def in_brackets(settings: Settable) -> str:
    return f" ({words})" if (words := in_words(settings)) else ""
