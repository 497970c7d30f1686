"""Dates and times of day, however they are spelled. For speed, each distinct date is parsed once."""

import re
from datetime import date, datetime

import numpy as np
from dateutil import parser

from control_plane.spec.trace_columns import Table
from control_plane.spec.trace_numbers import Numbers, first_row, tidy
from control_plane.spec.trace_options import TraceOptions

_DAY_S = 86400
_MAX_DATES = 10_000
_CLOCK = re.compile(
    r"(?<!\d)(\d\d?):([0-5]\d)(?::([0-5]\d|60))?(?!\d)(?:[.,:](\d+))?(?: ?([AaPp])\.?[Mm]\b\.?)?"
)
_NUMERIC_DATE = re.compile(r"(?:[^\W\d]+\.?,? )?(\d{1,4}) ?([-./年 ]) ?(\d\d?) ?[-./月 ] ?(\d{1,4})[.日]?")
_OFFSET = re.compile(r"(?:^| )(?:UTC|GMT)?([-+])(\d\d?):?(\d\d)?(?![\d-])(?: [A-Z]{2,5}\b| ?\(.*\)|\[.*\])?")
_ZONE_NAME = re.compile(r"(?:^| )(Z|z|UTC|[A-Z]{1,4}T|MSK|[A-Z][a-z]+/[\w/]+)\b")
_ZONE_HOURS = {
    **dict.fromkeys(("Z", "z", "UTC", "GMT", "WET"), 0),
    "BST": 1,
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "AEST": 10,
    "AEDT": 11,
    "EST": -5,
    "EDT": -4,
    "CST": -6,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
}
_NOT_A_TIME = "is not a date and time; write it like 2024-01-31 18:15:46.680, or remove that row"
_EXPORT_AGAIN = "export the times again as yyyy-mm-dd hh:mm:ss.000"


def has_clock(text: str) -> bool:
    return bool(_CLOCK.search(text))


def read_dates(table: Table, options: TraceOptions, *, with_date: bool) -> Numbers:
    """`with_date`: the times are times of day, and another column has their dates."""
    texts = list(map(tidy, table.columns["time"].cells))
    if with_date:
        # A spreadsheet gives a bare date a time of midnight.
        dates = {str(cell): cell for cell in table.columns["date"].cells}
        days = {key: re.sub(r"[T ]00?:00(:00)?$", "", tidy(cell)) for key, cell in dates.items()}
        texts = [
            text and f"{days[str(cell)]} {text}"
            for cell, text in zip(table.columns["date"].cells, texts, strict=True)
        ]
    seconds = _iso(texts)
    if seconds is None:
        seconds = _spelled(table, texts, options)
    _refuse_coarse(table, texts, seconds)
    return seconds


def _iso(texts: list[str]) -> Numbers | None:
    """The quick way. It leaves anything odd, such as a zone on some rows only, to the slow one."""
    try:
        start = datetime.fromisoformat(texts[0])
        return np.array([(moment - start).total_seconds() for moment in map(datetime.fromisoformat, texts)])
    except (ValueError, TypeError, OverflowError):
        return None


def _spelled(table: Table, texts: list[str], options: TraceOptions) -> Numbers:
    # What stands before and after the clock, each with the first row that has it.
    first_rows: dict[tuple[str, str], int] = {}
    rows, clocks_s = [], []
    for row, text in enumerate(texts):
        if clock := _CLOCK.search(text):
            around = text[: clock.start()], text[clock.end() :]
            hours, minutes, seconds, fraction, half = clock.groups()
            hour = int(hours)
            if seconds is None and (fraction or not (half or any(around))):
                raise table.refusal(
                    "time", row, f"could be minutes and seconds that have lost their hour; {_EXPORT_AGAIN}"
                )
            if hour > (12 if half else 24 if around[0] else 99):
                raise table.refusal("time", row, _NOT_A_TIME)
            if half:
                hour = hour % 12 + 12 * (half in "Pp")
            clocks_s.append(hour * 3600 + int(minutes) * 60 + float(f"{seconds or 0}.{(fraction or '')[:6]}"))
        elif text:
            around = text, ""
            clocks_s.append(0)
        else:
            raise table.refusal("time", row, _NOT_A_TIME)
        rows.append(first_rows.setdefault(around, row))
        if len(first_rows) > _MAX_DATES:
            raise table.refusal("time", row, _NOT_A_TIME)

    zones, dates = {}, {}
    for (before, after), row in first_rows.items():
        zones[row], rest = _zone(after)
        dates[row] = re.sub(r"(?<=\d)T$| at$", "", f"{before} {rest}".strip(" ,:_@-[]")).strip(" ,")
    starts_s = np.zeros(len(texts))
    days = _days(table, dates, options.date_order)
    for row, offset_s in _offsets_s(table, zones).items():
        starts_s[row] = days[row] * _DAY_S - offset_s
    at_s = starts_s[rows] + clocks_s
    if not dates[0] and (late := first_row(np.diff(at_s) < -_DAY_S / 2)) is not None:
        raise table.refusal("time", late + 1, "could be on the same day or the next; add the dates")
    return np.asarray(at_s)


def _zone(after: str) -> tuple[int | str | None, str]:
    """The zone, as seconds east or as a name that is not known, and the rest of the text."""
    if offset := _OFFSET.search(after):
        east_s = (int(offset[2]) * 3600 + int(offset[3] or 0) * 60) * (-1 if offset[1] == "-" else 1)
        return east_s, after.replace(offset[0], " ")
    if name := _ZONE_NAME.search(after):
        return _ZONE_HOURS[name[1]] * 3600 if name[1] in _ZONE_HOURS else name[1], after.replace(name[0], " ")
    return None, after


def _offsets_s(table: Table, zones: dict[int, int | str | None]) -> dict[int, int]:
    """Only the gaps matter, so any zone will do if every row has the same one."""
    for row, zone in zones.items():
        if zone != zones[0] and not (isinstance(zone, int) and isinstance(zones[0], int)):
            raise table.refusal(
                "time", row, "cannot be compared with the first row; give every time an offset such as +01:00"
            )
    return {row: zone if isinstance(zone, int) else 0 for row, zone in zones.items()}


def _days(table: Table, dates: dict[int, str], order: str | None) -> dict[int, int]:
    """Each date as days after the first, in the one order of day and month that fits them all."""
    if not any(dates.values()):
        return dict.fromkeys(dates, 0)
    orders = [order] if order else ["dmy", "mdy"]
    if not order and re.fullmatch(r"\d\d-\d\d-\d\d", dates[0]):
        orders.append("ymd")
    days: dict[str, dict[int, int]] = {each: {} for each in orders}
    for row, text in dates.items():
        read = {each: _day(text, each) for each in days}
        days = {each: days[each] for each in days if read[each] is not None}
        if not days:
            if any(_day(text, each) for each in ("dmy", "mdy")):
                against = f"--date-order {order}" if order else "the rows above it"
                raise table.refusal("time", row, f"does not agree with {against} on the day and the month")
            if "date" in table.columns and _CLOCK.match(tidy(table.columns["time"].cells[row])):
                raise table.refusal("date", row, "is not a date; write it like 2024-01-31")
            raise table.refusal("time", row, _NOT_A_TIME)
        for each, found in days.items():
            found[row] = read[each] or 0
    for row in dates:
        if len({found[row] - found[0] for found in days.values()}) > 1:
            raise table.refusal(
                "time", row, f"could have its day or its month first; give --date-order {' or '.join(days)}"
            )
    chosen = next(iter(days.values()))
    return {row: day - chosen[0] for row, day in chosen.items()}


def _day(text: str, order: str) -> int | None:
    try:
        # dateutil would swap an impossible month and day without a word, so it gets no date in numbers.
        if numeric := _NUMERIC_DATE.fullmatch(text):
            parts = dict(zip("ymd" if len(numeric[1]) == 4 else order, numeric.group(1, 3, 4), strict=True))
            year = int(parts["y"]) + (2000 if len(parts["y"]) == 2 else 0)
            return date(year, int(parts["m"]), int(parts["d"])).toordinal()
        if len(text) > 60 or not re.search(r"[a-zA-Z]{3}|^\d{8}$", text):
            return None
        # It fills a missing part from the default, so two defaults show whether the date is whole.
        first, second = (parser.parse(text, default=datetime(2000 + n, n, n), ignoretz=True) for n in (1, 3))
    except (ValueError, OverflowError):
        return None
    return first.toordinal() if first == second else None


def _refuse_coarse(table: Table, texts: list[str], seconds: Numbers) -> None:
    """Replaying a whole minute's requests at once would invent bursts."""
    if (seconds % 60).any() or len(np.unique(seconds)) == len(seconds):
        return
    if not any(re.search(r"\d:\d\d:\d\d|T\d{6}", text) for text in texts):
        lost = "seconds" if has_clock(texts[0]) else "time of day"
        raise table.refusal(
            "time", 0, f"has no {lost}, so the arrivals are lost; {_EXPORT_AGAIN}, or give --time-column none"
        )
