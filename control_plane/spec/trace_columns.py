"""Which column of a trace holds what, going by its name."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from control_plane.errors import BadInput, brief
from control_plane.spec.trace_options import NO_COLUMN, TraceOptions

MAIN_ROLES = ("time", "prompt", "output")
# Names are compared in lower case, with only their letters and digits.
_NAMES = {
    "time": """timestamp ts datetime arrivedat arrival arrivaltime arrivaltimestamp created createdat
        createdtime starttime startedat receivedat requesttimestamp timegenerated eventtime unixtime""",
    "prompt": """contexttokens requesttokens numprefilltokens inputlength prompttokens inputtokens
        prefilltokens numprompttokens numinputtokens promptlength promptlen inputlen tokensin
        prompttokencount inputtokencount""",
    "output": """generatedtokens responsetokens numdecodetokens outputlength completiontokens outputtokens
        decodetokens numoutputtokens numgeneratedtokens completionlength responselength outputlen tokensout
        completiontokencount outputtokencount""",
    "blocks": "hashids",
    "date": "date",
    "model": "model modelname",
    "requests": "nummodelrequests nrequests numrequests requestcount",
    "version": "headwaytrace",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
# Beside a timestamp, these are more likely to be something else, such as a latency.
_VAGUE_TIMES = ("time", "t", "timeofday")
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("us", "μs", "usec", "micros", "microseconds"), "us"),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), "ns"),
    **dict.fromkeys(("min", "mins", "minutes"), "min"),
    **dict.fromkeys(("h", "hours"), "h"),
    "days": "d",
}
_FILLERS = ("utc", "gmt", "iso", "unix", "epoch", "in", "count", "tokens")


@dataclass(frozen=True)
class Column:
    name: str
    # Text, or any value from JSON.
    cells: list[Any]


@dataclass(frozen=True)
class Table:
    """The columns that have a role, before their cells are read."""

    source: str
    columns: dict[str, Column]
    unused: list[str]
    # Where each row is in the file, in lines or in records.
    places: Sequence[int]
    place_unit: str = "line"
    separator: str = ","
    notes: list[str] = field(default_factory=list)

    def refusal(self, role: str, row: int, problem: str) -> BadInput:
        column = self.columns[role]
        cell = column.cells[row]
        where = f"{self.source}: {self.place_unit} {self.places[row]}: {brief(column.name)}"
        if cell is None or not str(cell).strip():
            return BadInput(f"{where} has no value; fill it in, or remove the {self.place_unit}")
        if re.match(r"\W*(grand |sub)?(totals?|sum|average|mean)\b", str(cell), re.IGNORECASE):
            problem = "marks a row of totals, which is not a request; remove it"
        return BadInput(f"{where}: {brief(cell)} {problem}")


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name[:200]))
    return tuple(re.findall(r"[^\W_]+", spaced.casefold()))


def plain(name: str) -> str:
    return "".join(_words(name))


def unit_in(name: str) -> str | None:
    return next((_UNITS[word] for word in reversed(_words(name)[1:]) if word in _UNITS), None)


@lru_cache(maxsize=4096)
def _role(name: str) -> str | None:
    for spelling in (name, re.sub(r"[(\[（].*", "", name[:200])):
        words = list(_words(spelling))
        while words:
            if (joined := "".join(words)) in _ROLES:
                # `prompt_tokens_s` is a speed.
                return _ROLES[joined] if _ROLES[joined] == "time" or not unit_in(name) else None
            if joined in _VAGUE_TIMES:
                return "vague time"
            if (last := words.pop()) not in _UNITS and last not in _FILLERS:
                break
    return None


def names_a_time(name: str) -> bool:
    return _role(name) in ("time", "vague time")


def _leaf(name: str) -> str:
    """`usage.prompt_tokens` is known by its last part."""
    return name.rpartition(".")[2]


def candidates(names: Sequence[str], options: TraceOptions) -> dict[str, list[int]]:
    """For each role, the columns that could have it."""
    found: dict[str, list[int]] = {}
    nested: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if role := _role(name):
            found.setdefault(role, []).append(index)
        elif role := _role(_leaf(name)):
            nested.setdefault(role, []).append(index)
    found = nested | found
    if vague := found.pop("vague time", None):
        found.setdefault("time", vague)
    if "time" not in found and "date" in found:
        found["time"] = found.pop("date")
    for role, wanted in named_columns(options).items():
        found.pop(role, None)
        matches = [index for index, name in enumerate(names) if name.strip() == wanted.strip()] or [
            index for index, name in enumerate(names) if plain(wanted) in (plain(name), plain(_leaf(name)))
        ]
        if matches and wanted != NO_COLUMN:
            found[role] = matches
    if "time" not in found or found.get("date") == found["time"]:
        found.pop("date", None)
    return found


def named_columns(options: TraceOptions) -> dict[str, str]:
    names = (options.time_column, options.prompt_column, options.output_column)
    return {role: name for role, name in zip(MAIN_ROLES, names, strict=True) if name}


def choose(names: Sequence[str], options: TraceOptions, where: str) -> dict[str, int]:
    found = candidates(names, options)
    for role in MAIN_ROLES:
        if len(found.get(role, ())) > 1:
            first, second = (names[index] for index in found[role][:2])
            if first == second:
                raise BadInput(f"{where}: two columns are named {brief(first)}; rename or remove one")
            what = "time" if role == "time" else f"{role}'s length"
            raise BadInput(
                f"{where}: both {brief(first)} and {brief(second)} could be the {what}; "
                f"choose with --{role}-column"
            )
    return {role: indexes[0] for role, indexes in found.items()}


def listed(names: Sequence[str]) -> str:
    return ", ".join(brief(name, 30) for name in names[:8]) + (", …" if len(names) > 8 else "")


def no_known_columns(source: str, names: Sequence[str], options: TraceOptions) -> BadInput:
    wanted = [name for name in named_columns(options).values() if name != NO_COLUMN]
    return BadInput(
        f"{source}: has no column named {listed(wanted)}; it starts with {listed(names)}"
        if wanted
        else f"{source}: found no column of times or token counts in {listed(names)}; add a header such as "
        "timestamp,prompt_tokens,output_tokens, or give --time-column, --prompt-column and --output-column"
    )
