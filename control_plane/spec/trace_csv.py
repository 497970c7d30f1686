"""Finds the header of a CSV trace, and the cells under it."""

import csv
import re
from array import array
from dataclasses import dataclass
from itertools import islice

from control_plane.errors import BadInput, brief
from control_plane.spec.trace import counted
from control_plane.spec.trace_columns import (
    MAIN_ROLES,
    Column,
    Table,
    candidates,
    choose,
    no_known_columns,
    plain,
)
from control_plane.spec.trace_options import TraceOptions

MAX_LINE_CHARACTERS = 16_000_000
_HEADER_WITHIN_LINES = 100
_MAX_HEADER_CHARACTERS = 20_000
_SEPARATORS = ",;\t|"
# Nothing, or a rule drawn under a header.
_BLANK = re.compile(r"\s*|\s*[:+]?[-=_]{3}[-=_:+\s]*")
_TOTAL = re.compile(r"\W*(grand )?totals?\W*", re.IGNORECASE)
_NUMERIC = re.compile(r"\s*[-+]?\d[\d\s.,:/TZ+-]*")


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]


def read_csv(text: str, source: str, options: TraceOptions) -> Table:
    lines = text.split("\n")
    if max(map(len, lines)) > MAX_LINE_CHARACTERS:
        raise BadInput(f"{source}: has a line longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    # A log may hold whole prompts, which outgrow the module's own limit.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(lines, source, options)
    chosen = choose(header.names, options, f"{source}: line {header.line}")
    notes = _above_header(lines, header, chosen, source)
    cells, places = _rows(lines, header, list(chosen.values()), source, notes)
    # Under a column that is not read, nothing else would notice the label.
    if (
        places
        and 0 not in chosen.values()
        and _TOTAL.fullmatch(lines[places[-1] - 1].split(header.separator)[0])
    ):
        raise BadInput(f"{source}: line {places[-1]} is a row of totals, which is not a request; remove it")
    columns = {
        role: Column(header.names[index], cells[offset :: len(chosen)])
        for offset, (role, index) in enumerate(chosen.items())
    }
    unused = [name for index, name in enumerate(header.names) if name and index not in chosen.values()]
    return Table(source, columns, unused, places, separator=header.separator, notes=notes)


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _stated_separator(line: str) -> str | None:
    stated = re.match(r'"?sep=([^"\w])', line, re.IGNORECASE)
    return stated[1] if stated else None


def _find_header(lines: list[str], source: str, options: TraceOptions) -> _Header:
    """The line that names the most columns, since a line above it may well start with `Date`."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    first_lines = list(islice(filled, _HEADER_WITHIN_LINES))
    headers = [
        _Header(number, separator, _split(line, separator))
        for number, line in first_lines
        for separator in _stated_separator(first_lines[0][1]) or _SEPARATORS
    ]

    def merit(header: _Header) -> tuple[int, bool, bool, bool]:
        named = len(candidates(header.names, options).keys() & MAIN_ROLES)
        has_values = any(map(_NUMERIC.fullmatch, header.names))
        return named, not has_values, not lines[header.line - 1].startswith("#"), len(header.names) > 1

    best = max(headers, key=merit)
    if not merit(best)[0]:
        raise no_known_columns(source, max(headers, key=lambda header: len(header.names)).names, options)
    return best


def _above_header(lines: list[str], header: _Header, chosen: dict[str, int], source: str) -> list[str]:
    skipped = []
    for number, line in enumerate(lines[: header.line - 1], 1):
        if not line.strip() or _stated_separator(line) or not any(cells := _split(line, header.separator)):
            continue
        read = [cells[chosen[role]] for role in MAIN_ROLES if chosen.get(role, len(cells)) < len(cells)]
        if len(cells) == len(header.names) and all(map(_NUMERIC.fullmatch, read)):
            raise BadInput(
                f"{source}: line {number} looks like a request, but the header is below it, "
                f"on line {header.line}; move the header to the top"
            )
        skipped.append(line)
    if not skipped:
        return []
    return [f"skipped {counted(len(skipped), 'line')} above the header, from {brief(skipped[0].strip(), 40)}"]


def _rows(
    lines: list[str], header: _Header, indexes: list[int], source: str, notes: list[str]
) -> tuple[list[str], "array[int]"]:
    """The wanted cells, row after row, and each row's line."""
    width = max(index for index, name in enumerate(header.names) if name) + 1
    header_names = [plain(name) for name in header.names[:width]]
    full_width, key = len(header.names), indexes[0]
    cells: list[str] = []
    places = array("q")
    short_lines = []
    skipped = {"comment": 0, "repeated header": 0}
    reader = csv.reader(islice(lines, header.line, None), delimiter=header.separator, skipinitialspace=True)
    end = header.line
    for row in reader:
        line, end = end + 1, header.line + reader.line_num
        if end > line:
            _check_quotes(lines[line - 1 : end], header.separator, f"{source}: line {line}")
        # Nearly every row is full and has a number where one belongs, and needs no closer look.
        if not (len(row) == width and row[key][:1].isdigit() and row[0][:1] != "#"):
            if _BLANK.fullmatch("".join(row)):
                continue
            if row[0].startswith("# ") or (row[0].startswith("#") and len(row) != full_width):
                skipped["comment"] += 1
                continue
            if len(row) > key and not row[key][:1].isdigit() and plain(row[key]) == header_names[key]:
                if [plain(cell) for cell in row[:width]] != header_names:
                    raise BadInput(f"{source}: line {line} starts a table with other columns; keep one table")
                skipped["repeated header"] += 1
                continue
            if "".join(row[width:]).strip():
                raise BadInput(
                    f"{source}: line {line} has {len(row)} cells under a header of {width}; "
                    f"put quotes around a value that holds {header.separator!r}"
                )
            if len(row) < width:
                short_lines.append(line)
                row += [""] * (width - len(row))
        cells += [row[index] for index in indexes]
        places.append(line)
    notes += [f"skipped {counted(count, kind)}" for kind, count in skipped.items() if count]
    if short_lines:
        notes.append(
            f"took the last cells to be empty in {counted(len(short_lines), 'short row')}, "
            f"from line {short_lines[0]}"
        )
    return cells, places


def _check_quotes(lines: list[str], separator: str, where: str) -> None:
    """A stray quote would swallow the rows after it, as one long cell."""
    try:
        next(csv.reader(map(str.rstrip, lines), delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise BadInput(f"{where}: a quote is opened and not closed; close or remove it") from None
