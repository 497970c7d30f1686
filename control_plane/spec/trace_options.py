"""How to read a trace, where the file does not say, and how to scale it."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from control_plane.spec.documents import Settings, lower_case, not_a_flag

MAX_TOKENS = 1_000_000
MAX_TRACE_BYTES = 512_000_000
# Room for the largest file that the gateway records.
MAX_TRACE_ROWS = 7_000_000
# In place of a column's name: do not read that column.
NO_COLUMN = "none"

Count = Annotated[int, BeforeValidator(not_a_flag), Field(ge=1, le=MAX_TOKENS)]
Scale = Annotated[float, BeforeValidator(not_a_flag), Field(ge=1e-6, le=1e6)]
ColumnName = Annotated[str, Field(min_length=1)]


class TraceOptions(Settings):
    time_column: ColumnName | None = None
    prompt_column: ColumnName | None = None
    output_column: ColumnName | None = None
    time_unit: Annotated[Literal["s", "ms", "us", "ns", "d"] | None, BeforeValidator(lower_case)] = None
    date_order: Annotated[Literal["dmy", "mdy", "ymd"] | None, BeforeValidator(lower_case)] = None
    decimal_mark: Annotated[Literal["point", "comma"] | None, BeforeValidator(lower_case)] = None
    rate_scale: Scale | None = None
    length_scale: Scale | None = None
    max_prompt_tokens: Count | None = None
    max_output_tokens: Count | None = None

    @property
    def given(self) -> dict[str, object]:
        return self.model_dump(exclude_none=True)


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
