"""Numbers and settings as people read them. A number that is missing or not finite is a dash."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TypeGuard

from control_plane.spec.units import format_amount, format_duration

MISSING = "–"
CANNOT_MEET = "cannot meet the SLA"


def known(number: float | None) -> TypeGuard[float]:
    return number is not None and math.isfinite(number)


def amount(number: float | None) -> str:
    if not known(number):
        return MISSING
    return format_amount(number)


def rate(rate_rps: float | None) -> str:
    return f"{amount(rate_rps)} requests/s"


def duration(ms: float | None) -> str:
    return format_duration(ms / 1e3) if known(ms) else MISSING


def dollars(number: float | None) -> str:
    if not known(number):
        return MISSING
    if number >= 100:
        return f"${number:,.0f}"
    if number >= 1 or number == round(number, 2):
        return f"${number:.2f}"
    # Three significant digits, and never an exponent.
    whole, _, decimals = f"{number:.{2 - math.floor(math.log10(number))}f}".partition(".")
    return f"${whole}.{decimals.rstrip('0'):0<2}"


def percent(share: float) -> str:
    """Rounded down, so that a run with a miss never shows 100%, nor one short of its SLA that share."""
    digits = 2 if 0.999 <= share < 1 else 1
    return f"{math.floor(round(share * 10 ** (digits + 2), 6)) / 10**digits:.{digits}f}%"


def ratio(number: float, base: float) -> str:
    return f"{number / base:,.2f}×" if known(number) and known(base) and base > 0 else MISSING


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def latency_name(key: str) -> str:
    return key.replace("_", " ")


def latencies(latencies_ms: Mapping[str, float]) -> str:
    return ", ".join(f"{latency_name(key)} {duration(ms)}" for key, ms in latencies_ms.items()) or MISSING


def settings(described: Mapping[str, object], keys: Sequence[str] | None = None) -> str:
    return ", ".join(f"{key} {value}" for key, value in described.items() if keys is None or key in keys)


def keys_of(mappings: Sequence[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def varying_keys(every: Sequence[Mapping[str, object]]) -> list[str]:
    """The settings that tell these apart."""
    return [key for key in keys_of(every) if any(mapping.get(key) != every[0].get(key) for mapping in every)]


def printable(text: str) -> str:
    """Without what a terminal would obey or UTF-8 cannot hold, such as a file name's stray byte."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)
