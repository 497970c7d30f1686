"""Finds a trace's header, and which column holds what, going by its name."""

import csv
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from control_plane.errors import BadInput, brief
from control_plane.spec.trace import NO_COLUMN, TraceOptions, counted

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
    "path": "path uri requestpath requesturi xenvoyoriginpath",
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
_MAX_HEADER_CHARACTERS = 20_000
_SEPARATORS = ",;\t|"
_NUMERIC = re.compile(r"\s*[-+]?\d[\d\s.,:/TZ+-]*")


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]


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


def matching(names: Sequence[str], wanted: str) -> list[int]:
    """The columns that a user means by a name."""
    return [index for index, name in enumerate(names) if name.strip() == wanted.strip()] or [
        index for index, name in enumerate(names) if plain(wanted) in (plain(name), plain(_leaf(name)))
    ]


def _candidates(names: Sequence[str], options: TraceOptions) -> dict[str, list[int]]:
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
        if wanted != NO_COLUMN and (matches := matching(names, wanted)):
            found[role] = matches
    if "time" not in found or found.get("date") == found["time"]:
        found.pop("date", None)
    return found


def named_columns(options: TraceOptions) -> dict[str, str]:
    names = (options.time_column, options.prompt_column, options.output_column)
    return {role: name for role, name in zip(MAIN_ROLES, names, strict=True) if name}


def choose(names: Sequence[str], options: TraceOptions, where: str) -> dict[str, int]:
    found = _candidates(names, options)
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


def find_header(lines: dict[int, str], source: str, options: TraceOptions) -> Header:
    """The line that names the most columns, since a line above it may well start with `Date`."""
    separators = _stated_separator(next(iter(lines.values()))) or _SEPARATORS
    headers = [
        Header(number, separator, _split(line, separator))
        for number, line in lines.items()
        for separator in separators
    ]

    def merit(header: Header) -> tuple[int, bool, bool, bool]:
        named = len(_candidates(header.names, options).keys() & MAIN_ROLES)
        has_values = any(map(_NUMERIC.fullmatch, header.names))
        return named, not has_values, not lines[header.line].startswith("#"), len(header.names) > 1

    best = max(headers, key=merit)
    if not merit(best)[0]:
        raise no_known_columns(source, max(headers, key=lambda header: len(header.names)).names, options)
    return best


def title_notes(lines: dict[int, str], header: Header, main: list[int], source: str) -> list[str]:
    """Says what was skipped above the header, and refuses to skip a request. `main`: the columns read."""
    skipped = []
    for number, line in lines.items():
        if number == header.line:
            break
        if _stated_separator(line) or not any(cells := _split(line, header.separator)):
            continue
        read = [cells[index] for index in main if index < len(cells)]
        if len(cells) == len(header.names) and all(map(_NUMERIC.fullmatch, read)):
            raise BadInput(
                f"{source}: line {number} looks like a request, but the header is below it, "
                f"on line {header.line}; move the header to the top"
            )
        skipped.append(line)
    if not skipped:
        return []
    return [f"skipped {counted(len(skipped), 'line')} above the header, from {brief(skipped[0].strip(), 40)}"]


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _stated_separator(line: str) -> str | None:
    stated = re.match(r'"?sep=([^"\w])', line, re.IGNORECASE)
    return stated[1] if stated else None
