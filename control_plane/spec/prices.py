"""What a replica costs, how much traffic there is, and what hosted APIs charge for the same."""

import datetime
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from control_plane.errors import BadInput, brief
from control_plane.spec.documents import Settings, not_a_flag, read_mapping

BUNDLED_PRICES = Path(__file__).with_name("hosted_prices.yaml")
MAX_HOSTED_MODELS = 200
MAX_DOLLARS = 1_000_000
MAX_DAILY_REQUESTS = 10**15
# A whole day's traffic within one second.
MAX_PEAK_FACTOR = 86_400

_DOLLARS = re.compile(r"(?:us\$|\$|usd)?\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(?:\$|usd)?")
_COUNT = re.compile(r"(\d{1,3}(?:[,_ ]\d{3})+|(?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*([kmb]?)")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def parse_dollars(written: object) -> float:
    match = isinstance(written, str | int | float) and _DOLLARS.fullmatch(str(written).strip().lower())
    if not match:
        raise ValueError(
            f"{brief(written)} is not a price in dollars: write it like 3 or 0.15, with no comma"
        )
    return float(match[1])


def parse_daily_requests(written: str) -> float:
    text = written.strip().lower()
    if re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise ValueError(f"{brief(written)} could be thousands or a fraction: write it with no point")
    if not (match := _COUNT.fullmatch(text)):
        raise ValueError(f"{brief(written)} is not a count: write it like 2000000, 2,000,000, 2e6 or 2M")
    return round(float(re.sub("[,_ ]", "", match[1])) * _MULTIPLES[match[2]], 6)


def _date(written: object) -> str:
    if isinstance(written, float):
        # YAML has already read 2025.10 as 2025.1.
        raise ValueError("reads as a number: put it in quotes")
    if not isinstance(not_a_flag(written), str | int | datetime.date) or not str(written).strip():
        raise ValueError("should say when the prices held, such as 2025-03-01 or 'March 2025'")
    return str(written).strip()


Dollars = Annotated[float, BeforeValidator(parse_dollars), Field(le=MAX_DOLLARS)]


class TokenPrices(Settings):
    """In dollars per million tokens."""

    input: Dollars
    output: Dollars


class PriceList(Settings):
    dated: Annotated[str, BeforeValidator(_date), Field(max_length=100)]
    models: dict[str, TokenPrices]

    @field_validator("models")
    @classmethod
    def _of_a_usable_length(cls, models: dict[str, TokenPrices]) -> dict[str, TokenPrices]:
        if not 0 < len(models) <= MAX_HOSTED_MODELS:
            raise ValueError(f"should list from 1 to {MAX_HOSTED_MODELS} models, not {len(models)}")
        return models


def load_price_list(path: Path) -> PriceList:
    return PriceList.from_mapping(read_mapping(path), path)


@functools.cache
def _bundled_price_list() -> PriceList:
    return load_price_list(BUNDLED_PRICES)


@dataclass(frozen=True)
class Pricing:
    """What the user said. A number left out comes from the trace, or is assumed."""

    price_per_hour: float | None = None
    daily_requests: float | None = None
    peak_factor: float | None = None
    hosted: PriceList = field(default_factory=_bundled_price_list)

    def __post_init__(self) -> None:
        for flag, number, low, high, meaning in (
            ("--price-per-hour", self.price_per_hour, 0, MAX_DOLLARS, "one replica's price in dollars"),
            ("--daily-requests", self.daily_requests, 1, MAX_DAILY_REQUESTS, "the requests in a day"),
            ("--peak-factor", self.peak_factor, 1, MAX_PEAK_FACTOR, "the busiest rate over the mean"),
        ):
            if number is not None and not low <= number <= high:
                raise BadInput(f"{flag}: {number:g} is out of range: give {meaning}, from {low} to {high:,}")
