"""Reads a trace's times, whether they are numbers or dates, and keeps those within `--from` and `--to`."""

from datetime import UTC, datetime, time, timedelta, timezone
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from control_plane.errors import BadInput, brief
from control_plane.spec.trace import counted, parse_bound
from control_plane.spec.trace.columns import plain, unit_in
from control_plane.spec.trace.table import Table, number_readings

_DAY_S = 86400
_UNIT_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86400.0}
# The years 2000 to 2100, as Unix times and as a spreadsheet's days.
_EPOCH_S = (946_684_800, 4_102_444_800)
_SERIAL_DAYS = (35_064, 73_051)
_MAX_SPAN_S = 10 * 366 * _DAY_S
# The units of published traces, which are known by one of their columns.
_SCHEMA_UNITS = {"inputlength": "ms", "arrivedat": "s", "requesttokens": "s"}
# Its other columns are named as Mooncake's are, but its times are seconds.
_BAILIAN_COLUMN = "parentchatid"

_ISO = r"\d{4}-\d\d-\d\d[T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d+)?"
_CLOCK = r"^(.*?\D)??(\d\d?):([0-5]\d)(?::([0-5]\d|60))?(?:[.,:](\d+))?(?: ?([AaPp])\.?[Mm]\b\.?)?(\D.*)?$"
_CLOCK_PARTS = ["before", "hh", "mm", "ss", "fraction", "half", "after"]
_OFFSET = r"(?:^| )(?:UTC|GMT)?([-+])(\d\d?):?(\d\d)?(?: [A-Z]{2,5}\b| ?\(.*\)|\[.*\]|$|[^\d-])"
_ZONE_NAME = r"(?:^| )(Z|z|UTC|[A-Z]{1,4}T|MSK|[A-Z][a-z]+/[\w/]+)\b"
_ZONE_HOURS = {
    "Z": 0,
    "z": 0,
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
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
# Weekdays, in any language before a date in numbers, and fillers go. Months keep their first letters.
_WORDS = (
    r"^\pL+ (\d+ \d+ \d+)(?: at| t)?$|\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\b"
    r"|\b(?:at|on|of|t|st|nd|rd|th|utc|gmt)\b|[年月日]"
    r"|\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)\b"
)
_NAMED_MONTHS = ["%d %b %y", "%b %d %y", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%Y %d %b"]
_ORDERS = {"dmy": ["%d %m %y", "%d %m %Y"], "mdy": ["%m %d %y", "%m %d %Y"], "ymd": ["%y %m %d"]}
_NOT_A_TIME = "is not a date and time; write it like 2024-01-31 18:15:46.680, or remove that row"
_EXPORT_AGAIN = "export the times again as yyyy-mm-dd hh:mm:ss.000"


class Clock(NamedTuple):
    """What the table's column `moment` counts. Dates are microseconds since 1970."""

    unit_s: float = 1e-6
    is_dates: bool = True
    # Of the first row, if it has a zone.
    offset_s: int | None = None


def read_moments(table: Table) -> Clock:
    """Adds the column `moment`."""
    number = " is not null or ".join(number_readings("bare").values()) + " is not null"
    # One bad cell should be blamed, and not decide how the rest are read.
    [(are_numbers, cell_unit, are_clocks)] = table.query(
        rf"""select 2 * countif({number}) >= count(*), max(unit) filter ({number}),
            bool_or(regexp_matches(time, '^\d\d?:\d\d'))
        from (select time, regexp_extract(time, '\d ?(s|ms|us|ns)$', 1) as unit,
            regexp_replace(time, '(\d) ?(s|ms|us|ns)$', '\1') as bare {table.rows} limit 1000)"""
    )
    if not are_numbers:
        if table.options.time_unit:
            table.notes.append("the times are dates, so the time unit was not needed")
        return _read_dates(table, "date" if "date" in table.columns and are_clocks else "time")
    if "date" in table.columns and not table.options.time_column and plain(table.columns["time"]) == "time":
        names = " and ".join(brief(table.columns[role]) for role in ("date", "time"))
        raise BadInput(f"{table.source}: both {names} could be the time; choose with --time-column")
    return _read_numbers(table, cell_unit)


def arrivals_s(table: Table, clock: Clock) -> NDArray[np.float64]:
    moments = table.array("moment::double")
    seconds = (moments - moments.min()) * clock.unit_s
    if seconds.max() > _MAX_SPAN_S:
        outlier = float(moments[np.abs(moments - np.median(moments)).argmax()])
        problem = "is years from the other times; correct it, or give --time-unit"
        table.refuse("time", f"moment::double = {table.bind(outlier)}", problem)
    # Replaying a whole minute's requests at once would invent bursts.
    is_coarse = clock.is_dates and not table.has(r"regexp_matches(time, '\d:\d\d:\d\d|[T ]\d{6}')")
    if is_coarse and len(np.unique(seconds)) < len(seconds):
        lost = "seconds" if table.has("time like '%:%'") else "time of day"
        fix = f"{_EXPORT_AGAIN}, or give --time-column none"
        table.refuse("time", "true", f"has no {lost}, so the arrivals are lost; {fix}")
    return np.asarray(seconds)


def keep_window(table: Table, clock: Clock) -> None:
    first, last, count = table.select("min(moment), max(moment), count(*)")
    zone, epoch = timezone(timedelta(seconds=clock.offset_s or 0)), datetime.fromtimestamp(0, UTC)
    has_dates = _EPOCH_S[0] / 2 <= first * clock.unit_s and last * clock.unit_s <= _EPOCH_S[1]

    def shown(moment: float) -> str:
        if has_dates:
            return f"{datetime.fromtimestamp(moment * clock.unit_s, zone):%Y-%m-%d %H:%M:%S}"
        return str(timedelta(microseconds=moment)) if clock.is_dates else f"{moment:.15g}"

    span = f"its times run from {shown(first)} to {shown(last)}"
    for test, written in ((">=", table.options.start), ("<", table.options.end)):
        bound = parse_bound(written) if written else None
        if isinstance(bound, time) and (has_dates or clock.is_dates):
            day = datetime.fromtimestamp(first * clock.unit_s if has_dates else 0, bound.tzinfo or zone)
            bound = datetime.combine(day, bound)
        elif (isinstance(bound, float) and clock.is_dates) or (
            isinstance(bound, time | datetime) and not has_dates
        ):
            fix = "write a time like those, or one like 90m for that long after the first"
            raise BadInput(f"{table.source}: cannot place {brief(written)}, since {span}; {fix}")
        if isinstance(bound, datetime) and bound.tzinfo and clock.is_dates and clock.offset_s is None:
            table.notes.append("the times have no known zone, and were taken as UTC for --from and --to")
        origin = first if isinstance(bound, timedelta) else 0
        if isinstance(bound, datetime):
            bound = bound.replace(tzinfo=bound.tzinfo or zone) - epoch
        if isinstance(bound, timedelta):
            bound = origin + bound / timedelta(microseconds=1) / round(clock.unit_s * 1e6, 3)
        if bound is not None:
            table.keep(f"moment {test} {table.bind(bound)}")
    table.derive(moment="moment")
    start, end, kept = table.select("min(moment), max(moment), count(*)")
    if not kept:
        raise BadInput(f"{table.source}: has no request within --from and --to; {span}")
    table.notes.append(f"kept {kept:,} of {counted(count, 'request')}, from {shown(start)} to {shown(end)}")


def _read_numbers(table: Table, cell_unit: str) -> Clock:
    unit = table.options.time_unit or cell_unit or unit_in(table.columns["time"])
    usual = next(filter(None, (_SCHEMA_UNITS.get(plain(name)) for name in table.columns.values())), None)
    usual = "s" if _BAILIAN_COLUMN in map(plain, table.names) else usual
    table.derive(moment=_one_reading(table, table.numbers("time", cell_unit), unit or usual or "s"))

    earliest, latest = _EPOCH_S
    scales = {name: _UNIT_S[name] for name in ("s", "ms", "us", "ns")}
    is_epoch = {name: f"moment between {earliest / s:.9e} and {latest / s:.9e}" for name, s in scales.items()}
    shares = table.select(", ".join(f"avg(({test})::int)" for test in is_epoch.values()))
    share, epoch_unit = max(zip(shares, is_epoch, strict=True))
    if unit and unit != epoch_unit and share == 1:
        problem = f"looks like a Unix time in {epoch_unit}, and not a time in {unit}"
        if not table.options.time_unit:
            table.refuse("time", "true", f"{problem}; give --time-unit {epoch_unit} or {unit}")
        table.notes.append(f"every time {problem}; check --time-unit")
    if not unit and share >= 0.5:
        unit, fix = epoch_unit, "correct it, or give --time-unit"
        table.refuse("time", f"not {is_epoch[unit]}", f"is not a Unix time in {unit}, as others are; {fix}")
        table.notes.append(f"read the times as Unix times in {unit}")
    unit = unit or _assumed_unit(table, usual)

    # A spreadsheet saves 1700158546680 as 1.70016E+12, which is hours away.
    parts = r"regexp_extract(time, '^\d(?:[.,](\d+))?[eE]\+?(\d{1,2})$', ['digits', 'power'])"
    step_s = f"pow(10, try_cast({parts}.power as int) - length({parts}.digits)) * {_UNIT_S[unit]}"
    if not table.has(f"moment < {earliest} or coalesce({step_s}, 0) <= 1"):
        fix = "export the column again as whole numbers"
        table.refuse("time", "true", f"has lost its last digits to scientific notation; {fix}")
    return Clock(_UNIT_S[unit], is_dates=False)


def _one_reading(table: Table, found: dict[str, str], unit: str) -> str:
    if len(found) == 1:
        return next(iter(found.values()))
    marks = {table.counts(role)[0] for role in ("prompt", "output") if role in table.columns} - {""}
    if len(marks) == 1:
        return found[marks.pop()]
    # 1.234 is what it seems, unless the separator, a small unit or the rows' order suggests thousands.
    [(is_decimal, sorts_as_thousands)] = table.query(
        f"""select sum(point) < sum(comma), min(comma_gap) >= 0 and min(point_gap) < 0
        from (select {found["point"]} as point, point - lag(point) over () as point_gap,
            {found["comma"]} as comma, comma - lag(comma) over () as comma_gap {table.rows})"""
    )
    if not is_decimal or table.separator == ";" or _UNIT_S[unit] < 1 or sorts_as_thousands:
        table.refuse_ambiguous("time", found)
    return found["point"]


def _assumed_unit(table: Table, usual: str | None) -> str:
    first, last, count = table.select("min(moment), max(moment), count(*)")
    unit, fix = usual or "s", "give --time-unit s, ms, us or ns"
    if usual == "ms":
        problem = "has a fraction, though times beside these columns are usually whole ms"
        table.refuse("time", "moment % 1 != 0", f"{problem}; give --time-unit s or ms")
    # A spreadsheet shows a date as days since 1900 or 1904, once its cell loses its format.
    if not usual and _SERIAL_DAYS[0] <= first <= _SERIAL_DAYS[1] and last - first < 366:
        problem = "could be seconds, or a spreadsheet's date in days; give --time-unit s or d"
        table.refuse("time", "moment % 1 != 0", problem)
    if not usual and first > _EPOCH_S[1]:
        table.refuse("time", "true", f"is a time in no clear unit; {fix}")
    if (last - first) * _UNIT_S[unit] > count * _DAY_S:
        problem = f"would leave over a day between requests, if the times are in {unit}"
        table.refuse("time", f"moment = {table.bind(last)}", f"{problem}; correct it, or {fix}")
    reason = ", as is usual with these columns" if usual else ""
    table.notes.append(f"took the times to be in {unit}{reason}; --time-unit changes that")
    return unit


def _read_dates(table: Table, date_role: str) -> Clock:
    """`date_role` has the dates. If it is not the time column, that one has the times of day."""
    # A spreadsheet gives a bare date a time of midnight.
    text = "time" if date_role == "time" else "regexp_replace(date, '[T ]00?:00(:00)?$', '') || ' ' || time"
    # The forms that programs write need no taking apart, which is much slower.
    for pattern, moment in (
        (_ISO, f"try_cast({text} as timestamp)"),
        (_ISO + r"(Z|[-+][01]\d(:?[0-5]\d)?)", f"try_cast({text} as timestamptz)"),
        (r"\d\d/\w{3}/\d{4}(:\d\d){3} [-+][01]\d[0-5]\d", f"try_strptime({text}, '%d/%b/%Y:%H:%M:%S %z')"),
    ):
        if not table.has(f"not regexp_full_match({text}, '{pattern}') or {moment} is null"):
            table.derive(moment=f"epoch_us({moment})")
            return Clock(offset_s=table.select(_offset_s(r"regexp_extract(time, '(Z|[-+][\d:]+)$')"))[0])

    expanded = rf"regexp_replace({text}, '(\d[T ]\d\d)(\d\d)(\d\d)(\D|$)', '\1:\2:\3\4')"
    zoneless = f"c.before || ' ' || regexp_replace(c.after, '{_OFFSET}|{_ZONE_NAME}', ' ')"
    words = rf"array_to_string(regexp_extract_all(lower(if(c.hh = '', {text}, {zoneless})), '\d+|\pL+'), ' ')"
    table.derive(c=f"regexp_extract({expanded}, '{_CLOCK}', {_CLOCK_PARTS})")
    table.derive(
        hour="('0' || c.hh)::bigint",
        offset_s=_offset_s("c.after"),
        zone=f"regexp_extract(c.after, '{_ZONE_NAME}', 1)",
        words=rf"trim(regexp_replace({words}, '{_WORDS}', '\1\2', 'g'))",
    )
    is_cut = "c.hh != '' and c.ss = '' and (c.fraction != '' or c.half || c.before || c.after = '')"
    table.refuse("time", is_cut, f"could be minutes and seconds that have lost their hour; {_EXPORT_AGAIN}")
    max_hour = "case when c.half != '' then 12 when c.before != '' then 24 else 99 end"
    table.refuse("time", f"time = '' or hour > {max_hour} or abs(offset_s) >= {_DAY_S}", _NOT_A_TIME)
    day_us = _day_us(table, text, date_role) if table.has("words != '' or c.hh = ''") else "0"
    # Only the gaps matter, so any zone will do if every row has the same one.
    offset_s, zone = table.select("offset_s, zone")
    other_zone = f"offset_s is not null or zone != {table.bind(zone)}"
    differs = other_zone if offset_s is None else "offset_s is null"
    fix = "give every time an offset such as +01:00"
    table.refuse("time", differs, f"cannot be compared with the first row; {fix}")
    table.derive(
        moment=f"""{day_us} + rpad(c.fraction, 6, '0')::int + 1000000 * (
            if(c.half = '', hour, hour % 12 + if(c.half ilike 'p', 12, 0)) * 3600
            + ('0' || c.mm)::int * 60 + ('0' || c.ss)::int - coalesce(offset_s, 0))"""
    )
    if day_us == "0":
        table.derive(goes_back=f"lag(moment) over () - moment > {_DAY_S}e6 / 2")
        table.refuse("time", "goes_back", "could be on the same day or the next; add the dates")
    return Clock(offset_s=offset_s)


def _offset_s(text: str) -> str:
    parts = f"regexp_extract({text}, '{_OFFSET}', ['sign', 'hh', 'mm'])"
    east_s = f"try_cast({parts}.hh as int) * 3600 + ('0' || {parts}.mm)::int * 60"
    named_s = f"3600 * (map {_ZONE_HOURS})[regexp_extract({text}, '{_ZONE_NAME}', 1)]"
    return f"coalesce(if({parts}.sign = '-', -1, 1) * ({east_s}), {named_s})"


def _day_us(table: Table, text: str, role: str) -> str:
    """Each row's midnight, in the one order of day and month that fits them all."""
    could_start_with_year = table.select(rf"regexp_matches({text}, '^\d\d-\d\d-\d\d\b')")[0]
    readings = {
        order: rf"""epoch_us(if(regexp_full_match(words, '\d{{4}} +\d+ +\d+|\d{{8}}'),
            try_strptime(words, ['%Y %m %d', '%Y%m%d']), try_strptime(words, {formats + _NAMED_MONTHS})))"""
        for order, formats in _ORDERS.items()
        if order != "ymd" or could_start_with_year or table.options.date_order == order
    }
    problem = _NOT_A_TIME if role == "time" else "is not a date; write it like 2024-01-31"
    days = list((found := table.fitting(role, readings, "date_order", problem)).values())
    # The order need not be asked for if it changes no gap, unless a window depends on the day itself.
    starts = [0] * len(days) if table.options.has_window else table.select(", ".join(days))
    since = ", ".join(f"{day} - ({start})" for day, start in zip(days, starts, strict=True))
    problem = f"could have its day or its month first; give --date-order {' or '.join(found)}"
    table.refuse(role, f"least({since}) != greatest({since})", problem)
    return days[0]
