"""Durations, sizes and shares as people write them. A bad one raises ValueError with the fix."""

import math
import re

from control_plane.errors import brief

_QUANTITY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)(e[+-]?\d{1,2})?\s*([a-zµμ%]*)")
_SECONDS = {
    **dict.fromkeys(("us", "µs", "μs", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86_400.0),
}
_BYTES = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}i{b}": 1024**power for power, prefix in enumerate("kmgt", 1) for b in ("", "b")},
}


def _split(value: object) -> tuple[float, str] | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or not math.isfinite(number := float(match[1] + (match[2] or ""))):
        return None
    return number, match[3]


def parse_duration_s(value: object) -> float:
    quantity = _split(value)
    if quantity and quantity[1] in _SECONDS:
        return round(quantity[0] * _SECONDS[quantity[1]], 12)
    if quantity and not quantity[1]:
        raise ValueError(f"{brief(value)} needs a unit: write {quantity[0]:g}ms or {quantity[0]:g}s")
    raise ValueError(f"{brief(value)} is not a duration: write it like 500ms, 0.5s or 2m")


def parse_size_bytes(value: object) -> int:
    quantity = _split(value)
    if not quantity or quantity[1] not in _BYTES:
        raise ValueError(f"{brief(value)} is not a size: write it like 256MB or 2GiB")
    return int(quantity[0] * _BYTES[quantity[1]])


def parse_share(value: object) -> float:
    quantity = _split(value)
    if not quantity or quantity[1] not in ("", "%"):
        raise ValueError(f"{brief(value)} is not a share: write it like 99% or 0.99")
    number, unit = quantity
    if not unit and 1 < number <= 100:
        raise ValueError(f"{brief(value)} needs a percent sign: write {number:g}%")
    return round(number / 100, 12) if unit else number


def format_amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def format_duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:.0f}s"
    if seconds >= 0.9995:
        return f"{seconds:.3g}s"
    return f"{seconds * 1e3:.3g}ms"
