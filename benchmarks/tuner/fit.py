"""Where the share of misses crosses what the SLA allows, from runs at rates on both sides of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.tuner.models import ATTAINMENT

_RESAMPLES = 1000
_STEEPNESS_BOUNDS = (1.0, 100.0)


@dataclass(frozen=True)
class Block:
    """A stretch of a run that is much longer than a burst of misses, and so nearly independent."""

    rate_rps: float
    requests: int
    misses: int


def blocks_of(rate_rps: float, requests: int, missed: Sequence[int], seconds: float) -> list[Block]:
    """`missed` holds indices of requests."""
    count = max(1, round(requests / rate_rps / seconds))
    edges = np.linspace(0, requests, count + 1).round()
    sizes, misses = np.diff(edges), np.histogram(missed, edges)[0]
    return [Block(rate_rps, int(size), int(miss)) for size, miss in zip(sizes, misses, strict=True)]


def crossing_rps(blocks: Sequence[Block], steepness: float | None = None) -> float:
    """By Poisson regression, with the share of misses as a power of the rate. The power may be given."""
    return _crossing_rps(_table(blocks), steepness)


def interval_rps(blocks: Sequence[Block]) -> tuple[float, float]:
    """At 90%. Whole blocks are resampled, since misses come in bursts."""
    table, random = _table(blocks), np.random.default_rng(0)
    crossings = [_crossing_rps(random.choice(table, len(table)), None) for _ in range(_RESAMPLES)]
    low, high = np.percentile(crossings, (5, 95))
    return float(low), float(high)


def _table(blocks: Sequence[Block]) -> np.ndarray:
    return np.array([(math.log(block.rate_rps), block.requests, block.misses) for block in blocks])


def _crossing_rps(table: np.ndarray, steepness: float | None) -> float:
    log_rates, requests, misses = table.T
    centre = log_rates.mean()
    offsets = log_rates - centre
    # Half a miss keeps a sample without any from giving an infinite rate.
    total = max(misses.sum(), 0.5)
    power = steepness or _likeliest_power(offsets, requests, misses @ offsets / total)
    share_at_centre = total / (requests @ np.exp(power * offsets))
    return math.exp(centre + math.log((1 - ATTAINMENT) / share_at_centre) / power)


def _likeliest_power(offsets: np.ndarray, requests: np.ndarray, mean_missed_offset: float) -> float:
    """The one at which the fitted misses have the same mean log rate as the real ones."""
    low, high = _STEEPNESS_BOUNDS
    for _ in range(20):
        middle = (low + high) / 2
        too_flat = np.average(offsets, weights=requests * np.exp(middle * offsets)) < mean_missed_offset
        low, high = (middle, high) if too_flat else (low, middle)
    return (low + high) / 2
