"""Traces: how to read and scale one. Reading it needs DuckDB and NumPy, which this module leaves out."""

import re
from datetime import datetime, time, timedelta
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from control_plane.errors import brief
from control_plane.spec.documents import Settings, lower_case, not_a_flag
from control_plane.spec.units import parse_duration_s

MAX_TOKENS = 1_000_000
MAX_TRACE_BYTES = 512_000_000
# In place of a column's name: do not read that column.
NO_COLUMN = "none"


def parse_condition(written: str) -> tuple[str, bool, str]:
    """The column, whether rows with the value are the ones to keep, and the value."""
    if not (match := re.fullmatch(r"(.*?[^\s!=])\s*(!?)==?(.*)", written, re.DOTALL)):
        raise ValueError(f"{brief(written)} should be COLUMN=VALUE, or COLUMN!=VALUE to leave rows out")
    return match[1].strip(), not match[2], match[3].strip()


def parse_bound(written: str) -> float | timedelta | time | datetime:
    """One end of a window: a number of the time column's, a time after the first request, or a moment."""
    try:
        if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", written):
            return float(written)
        if re.match(r"\d\d?:", written):
            return time.fromisoformat(re.sub(r"^\d:", r"0\g<0>", written))
        if re.match(r"\d{4}-", written):
            return datetime.fromisoformat(written)
        return timedelta(seconds=parse_duration_s(written))
    except (ValueError, OverflowError):
        forms = "2024-05-12T09:00, 09:00, or 90m for that long after the first request"
        raise ValueError(f"{brief(written)} is not a time: write it like {forms}") from None


Count = Annotated[int, BeforeValidator(not_a_flag), Field(ge=1, le=MAX_TOKENS)]
Scale = Annotated[float, BeforeValidator(not_a_flag), Field(ge=1e-6, le=1e6)]
ColumnName = Annotated[str, Field(min_length=1, max_length=4096)]


class TraceOptions(Settings):
    time_column: ColumnName | None = None
    prompt_column: ColumnName | None = None
    output_column: ColumnName | None = None
    time_unit: Annotated[Literal["s", "ms", "us", "ns", "d"] | None, BeforeValidator(lower_case)] = None
    date_order: Annotated[Literal["dmy", "mdy", "ymd"] | None, BeforeValidator(lower_case)] = None
    decimal_mark: Annotated[Literal["point", "comma"] | None, BeforeValidator(lower_case)] = None
    where: Annotated[list[ColumnName], Field(max_length=100)] | None = None
    start: str | None = Field(default=None, alias="from")
    end: str | None = Field(default=None, alias="to")
    rate_scale: Scale | None = None
    length_scale: Scale | None = None
    max_prompt_tokens: Count | None = None
    max_output_tokens: Count | None = None

    @field_validator("where", mode="before")
    @classmethod
    def _conditions(cls, written: object) -> list[str]:
        conditions = list(map(str, written if isinstance(written, list) else [written]))
        for condition in conditions:
            parse_condition(condition)
        return conditions

    @field_validator("start", "end", mode="before")
    @classmethod
    def _bound(cls, written: object) -> str:
        # YAML has already made a date or a number of some.
        parse_bound(text := str(written).strip())
        return text

    @property
    def given(self) -> dict[str, object]:
        return self.model_dump(exclude_none=True, by_alias=True)

    @property
    def has_window(self) -> bool:
        return bool(self.start or self.end)


OPTION_KEYS = tuple(field.alias or name for name, field in TraceOptions.model_fields.items())


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
