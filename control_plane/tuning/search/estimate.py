"""Where the true goodput lies: the simulator's forecast, corrected by the misses seen live."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from control_plane.tuning.search.evidence import Tally
from control_plane.tuning.simulation.costs import Floats

COVERAGE = 0.9
# A promise aims at a third of the allowed misses, which a trial can prove, but gives up no more than this.
MAX_MARGIN = 0.05
_AIMED_MISS_RATIO = 1 / 3
# With tails this heavy, trials that contradict the simulator overrule it.
_DEGREES_OF_FREEDOM = 4
# Factors on the forecast's slope, and their odds. The low ones stand for misses that load does not cause.
_SLOPE_ODDS = {0.05: 0.01, 0.2: 0.03, 0.5: 0.16, 1.0: 0.64, 2.0: 0.16}
# A trial's misses all share the machine's state, so they never count as more than so many events.
_MAX_EVENTS = 8
_OFFSETS = 0.004 * np.sinh(np.linspace(-8.2, 7.6, 801))


@dataclass(frozen=True)
class Forecast:
    goodput_rps: float  # 0 when the targets are missed even by an idle model
    error: float  # the standard error of its logarithm
    capacity_rps: float
    answer_s: float  # what nearly every request takes, start to end, at that rate
    slope: float = 10.0  # the share of misses grows as the rate to this power
    burst: float = 5.0  # how many misses the mean miss has in its burst
    # The share of the allowed misses that it has at that rate. Below 1 when its capacity is the limit.
    miss_ratio: float = 1.0

    @property
    def margin(self) -> float:
        """The share of a goodput that is promised, when it is known exactly."""
        return float(max(_AIMED_MISS_RATIO ** (1 / self.slope), 1 - MAX_MARGIN))


class Estimate:
    def __init__(
        self, forecast: Forecast, trials: Sequence[tuple[float, Tally]], max_rps: float = math.inf
    ) -> None:
        """Each trial is a rate, and the tally of its worst class. No more than `max_rps` is promised."""
        self.forecast, self.max_rps = forecast, max_rps
        slopes = forecast.slope * np.array(list(_SLOPE_ODDS))[:, None]
        freedom = _DEGREES_OF_FREEDOM
        scale = forecast.error * math.sqrt((freedom - 1) / freedom)
        logs = np.log(list(_SLOPE_ODDS.values()))[:, None] + np.log(np.gradient(_OFFSETS))
        logs = logs - (freedom + 1) / 2 * np.log1p((_OFFSETS / scale) ** 2 / freedom)
        for rate_rps, tally in trials if forecast.goodput_rps else ():
            excess = math.log(rate_rps / forecast.goodput_rps) - _OFFSETS
            at_goodput = forecast.miss_ratio * tally.allowed_share
            expected = tally.requests * _miss_share(excess, slopes, at_goodput) + 1e-9
            if forecast.miss_ratio < 1:
                # Few misses say little of a capacity: only that the queue took up whatever lay beyond it.
                unserved = -tally.requests * np.expm1(-excess) - rate_rps * forecast.answer_s
                expected = np.minimum(expected, unserved.clip(min=tally.misses + 1e-9))
            dispersion = forecast.burst + tally.misses / _MAX_EVENTS
            logs = logs + (tally.misses * np.log(expected) - expected) / dispersion
        weights = np.exp(logs - logs.max()).sum(axis=0)
        self._below = (weights.cumsum() - weights / 2) / weights.sum()

    def quantile_rps(self, share: float) -> float:
        return self.forecast.goodput_rps * math.exp(np.interp(share, self._below, _OFFSETS))

    @property
    def goodput_rps(self) -> float:
        return self.quantile_rps(0.5)

    @property
    def low_rps(self) -> float:
        return self.quantile_rps((1 - COVERAGE) / 2)

    @property
    def central_interval_rps(self) -> tuple[float, float]:
        return self.low_rps, self.quantile_rps((1 + COVERAGE) / 2)

    @property
    def promise_rps(self) -> float:
        return min(self.low_rps, self.forecast.margin * self.goodput_rps, self.max_rps)

    def interval_rps(self, rate_rps: float) -> tuple[float, float]:
        """It begins at the promised rate, if that is below the central interval."""
        if rate_rps >= self.low_rps:
            return self.low_rps, max(self.quantile_rps((1 + COVERAGE) / 2), rate_rps)
        below = np.interp(math.log(rate_rps / self.forecast.goodput_rps), _OFFSETS, self._below)
        return rate_rps, self.quantile_rps(float(below) + COVERAGE)

    def miss_ratio(self, rate_rps: float) -> float:
        """The share of the allowed misses that this rate should have."""
        excess = math.log(rate_rps / self.goodput_rps)
        return self.forecast.miss_ratio * math.exp(min(self.forecast.slope * excess, 20))


def _miss_share(excess: Floats, slopes: Floats, at_goodput: float) -> Floats:
    """By the log of rate over goodput: a power law at first, and in an overload what cannot be served."""
    offset = np.log(np.expm1(-math.log1p(-at_goodput) * slopes))
    return np.asarray(-np.expm1(-np.logaddexp(0, offset + slopes * excess) / slopes))
