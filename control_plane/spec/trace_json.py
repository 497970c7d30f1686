"""Finds the requests in JSON Lines, or in a JSON array."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from control_plane.errors import BadInput, brief
from control_plane.spec.trace import counted
from control_plane.spec.trace_blocks import packed
from control_plane.spec.trace_columns import MAIN_ROLES, Column, Table, choose, no_known_columns
from control_plane.spec.trace_options import TraceOptions

# Deep enough for `response.body.usage.prompt_tokens`, in the output of OpenAI's batches.
_MAX_NESTING = 3
_MAX_LAYOUTS = 10_000
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\x1e]+|(?:#|//).*)*+")
_START = re.compile(r'\{\s*["}]|\[\s*[{\]]')


def is_json(text: str) -> bool:
    return bool(_START.match(text, _next_record(text, 0)))


def read_json(text: str, source: str, options: TraceOptions) -> Table:
    notes: list[str] = []
    try:
        if (listed := _single_list(text)) is not None:
            return _table(enumerate(listed, 1), "record", source, options, notes)
        return _table(_lines(text, notes), "line", source, options, notes)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{source}: line {error.lineno}: not valid JSON ({error.msg}); mend or remove it"
        ) from None
    except RecursionError:
        raise BadInput(f"{source}: is nested too deeply; write one flat object a line") from None
    except ValueError:
        raise BadInput(f"{source}: holds a number with thousands of digits; remove it") from None


def _next_record(text: str, position: int) -> int:
    between = _BETWEEN_RECORDS.match(text, position)
    return between.end() if between else position


def _single_list(text: str) -> list[Any] | None:
    """The records of a file that is one array, or one object around an array, like `{"data": [...]}`."""
    first, end = json.JSONDecoder().raw_decode(text, _next_record(text, 0))
    if _next_record(text, end) < len(text):
        return None
    if isinstance(first, list):
        return first
    lists = [
        value for value in first.values() if isinstance(value, list) and value and type(value[0]) is dict
    ]
    return lists[0] if len(lists) == 1 and "usage" not in first else None


def _lines(text: str, notes: list[str]) -> Iterator[tuple[int, Any]]:
    """Each value with the line that it starts on. A value may take several lines."""
    decode = json.JSONDecoder().raw_decode
    line, start, end, comments = 1, 0, 0, 0
    while True:
        if text.startswith("\n{", end):
            position = end + 1
        else:
            position = _next_record(text, end)
            comments += len(re.findall(r"(?:#|//).*", text[end:position]))
            if position == len(text):
                break
        line += text.count("\n", start, position)
        start = position
        try:
            record, end = decode(text, position)
        except json.JSONDecodeError as error:
            # A record that was cut short shows only on the next line, which is not the one to mend.
            raise json.JSONDecodeError(error.msg, text, position) from None
        yield line, record
    if comments:
        notes.append(f"skipped {counted(comments, 'comment')}")


def _flattened(record: dict[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    flat = {}
    for key, value in record.items():
        if type(value) is dict and depth < _MAX_NESTING:
            flat.update(_flattened(value, f"{prefix}{key}.", depth + 1))
        else:
            flat[prefix + key] = value
    return flat


def _table(
    records: Iterable[tuple[int, Any]], unit: str, source: str, options: TraceOptions, notes: list[str]
) -> Table:
    columns: dict[str, Column] = {}
    places = array("q")
    # Records may differ in their keys, as those of two APIs in one log do.
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
    first_names: tuple[str, ...] = ()
    for place, record in records:
        if not isinstance(record, dict):
            raise BadInput(
                f"{source}: {unit} {place}: {brief(record)} is not a request; write one object each"
            )
        if dict in map(type, record.values()):
            record = _flattened(record)
        if (keys := layouts.get(names := tuple(record))) is None:
            if len(layouts) == _MAX_LAYOUTS:
                layouts.clear()
            chosen = choose(names, options, f"{source}: {unit} {place}")
            keys = layouts[names] = {role: names[index] for role, index in chosen.items()}
            first_names = first_names or names
            for role in chosen:
                if role not in columns:
                    columns[role] = Column(keys[role], [None] * len(places))
        if "blocks" in keys:
            record[keys["blocks"]] = packed(record[keys["blocks"]])
        for role, column in columns.items():
            column.cells.append(record[keys[role]] if role in keys else None)
        places.append(place)
    if places and not columns.keys() & MAIN_ROLES:
        raise no_known_columns(source, first_names, options)
    used = {column.name for column in columns.values()}
    return Table(
        source, columns, [name for name in first_names if name not in used], places, unit, notes=notes
    )
