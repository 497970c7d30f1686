"""Workloads: how requests arrive and how long they are."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from control_plane.spec.documents import Settings, not_a_flag, read_mapping

MAX_TOKENS = 1_000_000

Arrivals = Literal["poisson", "constant", "bursty"]
Count = Annotated[int, BeforeValidator(not_a_flag), Field(ge=1, le=MAX_TOKENS)]


class Lengths(Settings):
    """A log-normal distribution of token counts; one fixed count when the two are equal."""

    median: Count
    p95: Count

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.p95 < self.median:
            raise ValueError(f"p95 ({self.p95}) is below the median ({self.median}); swap them or raise p95")
        return self


def _lengths(written: object) -> object:
    if isinstance(written, dict | Lengths):
        return written
    if isinstance(written, float) and written.is_integer():
        written = int(written)
    if not str(written).strip().isdecimal() or not 1 <= int(str(written)) <= MAX_TOKENS:
        raise ValueError(
            f"should be a whole number from 1 to {MAX_TOKENS:,}, or a spread such as {{median: 48, p95: 128}}"
        )
    return {"median": written, "p95": written}


def _lower_case(written: object) -> object:
    return written.strip().lower() if isinstance(written, str) else written


TokenLengths = Annotated[Lengths, BeforeValidator(_lengths)]


class Workload(Settings):
    """The defaults are short chat turns, which a two-core CPU can answer within the `chat` preset."""

    arrivals: Annotated[Arrivals, BeforeValidator(_lower_case)] = "poisson"
    prompt_tokens: TokenLengths = Lengths(median=32, p95=64)
    output_tokens: TokenLengths = Lengths(median=24, p95=64)
    shapes: dict[str, tuple[Count, ...]] = Field(default_factory=dict)


def load_workload(path: Path) -> Workload:
    return Workload.from_mapping(read_mapping(path), path)
