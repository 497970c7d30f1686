"""A column of times, as seconds. Numbers are read here, and dates in `trace_dates`."""

import re

import numpy as np

from control_plane.errors import BadInput, brief
from control_plane.spec.trace_columns import Table, plain, unit_in
from control_plane.spec.trace_dates import has_clock, read_dates
from control_plane.spec.trace_numbers import Numbers, ambiguity, first_row, is_number, readings, tidy
from control_plane.spec.trace_options import TraceOptions

_UNIT_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86400.0}
# The years 2000 to 2100, as Unix times and as a spreadsheet's days.
_EPOCH_S = (946_684_800, 4_102_444_800)
_SERIAL_DAYS = (35_064, 73_051)
_MAX_SPAN_S = 10 * 366 * 86400
# The units of published traces, which are known by one of their columns.
_SCHEMA_UNITS = {"inputlength": "ms", "arrivedat": "s", "requesttokens": "s"}
# Its other columns are named as Mooncake's are, but its times are seconds.
_BAILIAN_COLUMN = "parentchatid"
_WITH_UNIT = re.compile(r"(.*\d) ?(s|ms|us|ns)")
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?[eE]\+?(\d{1,3})")


def read_times(table: Table, options: TraceOptions, file_mark: str | None) -> Numbers:
    """`file_mark` is the decimal mark that other columns showed."""
    cells = table.columns["time"].cells
    # One bad cell should be blamed, wherever it is, and not decide how the rest are read.
    sample = [tidy(cell) for cell in cells[:: max(1, len(cells) // 15)]]
    with_unit = [match for text in sample if (match := _WITH_UNIT.fullmatch(text)) and is_number(match[1])]
    if 2 * (sum(map(is_number, sample)) + len(with_unit)) >= len(sample):
        if (
            "date" in table.columns
            and not options.time_column
            and plain(table.columns["time"].name) == "time"
        ):
            names = " and ".join(brief(table.columns[role].name) for role in ("date", "time"))
            raise BadInput(f"{table.source}: both {names} could be the time; choose with --time-column")
        seconds = _read_numbers(table, options, file_mark, with_unit[0][2] if with_unit else "")
    else:
        if options.time_unit:
            table.notes.append("the times are dates, so the time unit was not needed")
        seconds = read_dates(table, options, with_date="date" in table.columns and _clocks_only(sample))
    if np.ptp(seconds) > _MAX_SPAN_S:
        row = int(np.abs(seconds - np.median(seconds)).argmax())
        raise table.refusal("time", row, "is years from the other times; correct it, or give --time-unit")
    return seconds


def _clocks_only(sample: list[str]) -> bool:
    return any(has_clock(text[:5]) for text in sample)


def _read_numbers(table: Table, options: TraceOptions, file_mark: str | None, cell_unit: str) -> Numbers:
    stated = options.time_unit or cell_unit or unit_in(table.columns["time"].name)
    names = [plain(column.name) for column in table.columns.values()]
    usual = next((_SCHEMA_UNITS[name] for name in names if name in _SCHEMA_UNITS), None)
    if _BAILIAN_COLUMN in map(plain, table.unused):
        usual = "s"
    found = readings(table, "time", options.decimal_mark, cell_unit)
    values = _one_reading(table, found, file_mark, stated or usual or "s")
    unit = stated or _epoch_unit(table, values) or _assumed_unit(table, values, usual)
    _refuse_rounded(table, values, unit)
    return np.asarray((values - values.min()) * _UNIT_S[unit])


def _one_reading(table: Table, found: dict[str, Numbers], file_mark: str | None, unit: str) -> Numbers:
    if len(found) == 1 or np.array_equal(found["point"], found["comma"]):
        return next(iter(found.values()))
    if file_mark:
        return found[file_mark]
    # 1.234 is what it seems, unless the separator, a small unit or the rows' order suggests thousands.
    point, comma = found["point"], found["comma"]
    sorts_as_thousands = (np.diff(comma) >= 0).all() and (np.diff(point) < 0).any()
    if point.sum() < comma.sum() and table.separator != ";" and _UNIT_S[unit] >= 1 and not sorts_as_thousands:
        return point
    raise ambiguity(table, "time", found)


def _epoch_unit(table: Table, values: Numbers) -> str | None:
    middle = np.sort(values)[len(values) // 2]
    for unit in ("s", "ms", "us", "ns"):
        earliest, latest = (seconds / _UNIT_S[unit] for seconds in _EPOCH_S)
        if earliest <= middle <= latest:
            if (row := first_row((values < earliest) | (values > latest))) is not None:
                raise table.refusal(
                    "time",
                    row,
                    f"is not a Unix time in {unit}, as others are; correct it, or give --time-unit",
                )
            table.notes.append(f"read the times as Unix times in {unit}")
            return unit
    return None


def _assumed_unit(table: Table, values: Numbers, usual: str | None) -> str:
    if usual is None:
        # A spreadsheet shows a date as days since 1900 or 1904, once its cell loses its format.
        if _SERIAL_DAYS[0] <= values.min() <= _SERIAL_DAYS[1] and np.ptp(values) < 366 and (values % 1).any():
            raise table.refusal(
                "time", 0, "could be seconds, or a spreadsheet's date in days; give --time-unit s or d"
            )
        if values.min() > _EPOCH_S[1]:
            raise table.refusal("time", 0, "is a time in no clear unit; give --time-unit s, ms, us or ns")
    unit = usual or "s"
    reason = ", as is usual with these columns" if usual else ""
    table.notes.append(f"took the times to be in {unit}{reason}; --time-unit changes that")
    return unit


def _refuse_rounded(table: Table, values: Numbers, unit: str) -> None:
    """A spreadsheet saves 1700158546680 as 1.70016E+12, which is hours away."""
    if values.min() < _EPOCH_S[0]:
        return
    for cell in table.columns["time"].cells:
        written = _SCIENTIFIC.fullmatch(tidy(cell))
        if not written or 10.0 ** (int(written[2]) - len(written[1] or "")) * _UNIT_S[unit] <= 1:
            return
    raise table.refusal(
        "time", 0, "has lost its last digits to scientific notation; export the column again as whole numbers"
    )
