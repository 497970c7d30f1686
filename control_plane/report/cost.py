"""Replicas and dollars for a volume of traffic. docs/reports.md gives the formulas."""

import math
from dataclasses import dataclass
from typing import Literal

from control_plane.spec.prices import Pricing, TokenPrices

DAYS_PER_MONTH = 30
ASSUMED_DOLLARS_PER_CORE_HOUR = 0.05
ASSUMED_DOLLARS_PER_HOUR = 1.0
ASSUMED_DAILY_REQUESTS = 1_000_000
_SECONDS_PER_DAY = 86_400
_MILLION = 1e6


@dataclass(frozen=True)
class Basis:
    """All that a cost needs of a result. It is stored with it, so that it can be priced again."""

    goodput_rps: float
    unbatched_rps: float | None = None  # None if it was not simulated, and 0 if it misses the SLA
    cores: int | None = None
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    trace_rate_rps: float | None = None
    trace_peak_factor: float | None = None

    @property
    def tokens(self) -> float:
        """In and out, of the mean request."""
        return (self.prompt_tokens or 0) + (self.output_tokens or 0)


@dataclass(frozen=True)
class Term:
    value: float
    source: Literal["given", "trace", "assumed"]


@dataclass(frozen=True)
class Bill:
    """In dollars."""

    per_month: float
    per_million_requests: float
    per_million_tokens: float | None


@dataclass(frozen=True)
class Fleet:
    goodput_rps: float
    simulated: bool
    replicas: int
    # The mean rate's share of what the replicas could carry.
    utilization: float
    bill: Bill
    # What one replica would cost if it ran at its goodput all month.
    at_full_load: Bill


@dataclass(frozen=True)
class HostedApi:
    name: str
    input_per_million_tokens: float
    output_per_million_tokens: float
    bill: Bill | None  # None for a model without tokens


@dataclass(frozen=True)
class Estimate:
    basis: Basis
    price_per_hour: Term
    daily_requests: Term
    peak_factor: Term
    peak_rps: float
    batched: Fleet
    unbatched: Fleet | None
    hosted_dated: str
    hosted: list[HostedApi]


def estimate_cost(basis: Basis, pricing: Pricing) -> Estimate:
    assumed_price = ASSUMED_DOLLARS_PER_CORE_HOUR * basis.cores if basis.cores else ASSUMED_DOLLARS_PER_HOUR
    price = _term(pricing.price_per_hour, None, round(assumed_price, 6))
    traced_volume = basis.trace_rate_rps and basis.trace_rate_rps * _SECONDS_PER_DAY
    volume = _term(pricing.daily_requests, traced_volume, ASSUMED_DAILY_REQUESTS)
    peak = _term(pricing.peak_factor, basis.trace_peak_factor, 1)
    mean_rps = volume.value / _SECONDS_PER_DAY
    peak_rps = mean_rps * peak.value

    def bill(daily_dollars: float, daily_requests: float) -> Bill:
        per_million = daily_dollars / daily_requests * _MILLION
        return Bill(
            daily_dollars * DAYS_PER_MONTH, per_million, per_million / basis.tokens if basis.tokens else None
        )

    def fleet(goodput_rps: float, *, simulated: bool) -> Fleet:
        # Rounded first, so that a peak of exactly two replicas' goodput does not buy a third.
        replicas = max(1, math.ceil(round(peak_rps / goodput_rps, 9)))
        return Fleet(
            goodput_rps,
            simulated,
            replicas,
            utilization=mean_rps / (replicas * goodput_rps),
            bill=bill(replicas * price.value * 24, volume.value),
            at_full_load=bill(price.value * 24, goodput_rps * _SECONDS_PER_DAY),
        )

    def hosted(name: str, prices: TokenPrices) -> HostedApi:
        per_million = (basis.prompt_tokens or 0) * prices.input + (basis.output_tokens or 0) * prices.output
        billed = bill(per_million * volume.value / _MILLION, volume.value) if basis.tokens else None
        return HostedApi(name, prices.input, prices.output, billed)

    return Estimate(
        basis,
        price,
        volume,
        peak,
        peak_rps,
        batched=fleet(basis.goodput_rps, simulated=False),
        unbatched=fleet(basis.unbatched_rps, simulated=True) if basis.unbatched_rps else None,
        hosted_dated=pricing.hosted.dated,
        hosted=[hosted(name, prices) for name, prices in pricing.hosted.models.items()],
    )


def _term(given: float | None, traced: float | None, assumed: float) -> Term:
    if given is not None:
        return Term(given, "given")
    return Term(traced, "trace") if traced else Term(assumed, "assumed")
