"""The one rule by which a rate is proven or refuted: a sequential likelihood-ratio test on its misses.

Were the true share of misses just what the SLA allows, the ratio would ever reach 20 in only one run of 20,
however often it is looked at (Ville's inequality). Misses come in bursts, so both they and the requests
are first divided by the size of the burst that a miss finds itself in. That keeps the bound for any
distribution of bursts with that mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from control_plane.load.statistics import CONFIDENCE, Timings
from control_plane.scheduling.sla import is_met
from control_plane.spec.mix import Mix
from control_plane.spec.sla import Targets

# The shares of the allowed misses that the test bets on, in equal parts, for and against a rate.
_FEWER, _MORE = (0.1, 0.35, 0.7), (1.5, 3.0, 10.0)
_THRESHOLD = -math.log(1 - CONFIDENCE)
# Best effort allows any wait, and this share of requests with no answer at all.
_BEST_EFFORT_MISSES = 0.01
_MAX_SAMPLE = 1e9
_DEVIATIONS = 2.0


@dataclass(frozen=True)
class Tally:
    """Of one class."""

    allowed_share: float
    requests: float = 0
    misses: float = 0
    squared_bursts: float = 0  # the sum of each burst's misses, squared

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.allowed_share,
            self.requests + other.requests,
            self.misses + other.misses,
            self.squared_bursts + other.squared_bursts,
        )

    @property
    def miss_ratio(self) -> float:
        """Above 1, the class misses its SLA."""
        return self.misses / (self.allowed_share * self.requests) if self.requests else 0.0

    @property
    def burst(self) -> float:
        """How many misses the mean miss has in its burst."""
        return self.squared_bursts / self.misses if self.misses else 1.0

    def proves(self, burst: float) -> bool:
        return self._log_ratio(_FEWER, max(burst, self.burst)) >= _THRESHOLD

    def refutes(self, burst: float) -> bool:
        """By the bursts of a rate that just holds, since an overload is one long burst."""
        return self._log_ratio(_MORE, burst) >= _THRESHOLD

    def _log_ratio(self, bets: Sequence[float], burst: float) -> float:
        allowed = self.allowed_share
        shares = np.minimum(np.array(bets) * allowed, (1 + allowed) / 2)
        met = self.requests - self.misses
        logs = (self.misses * np.log(shares / allowed) + met * np.log((1 - shares) / (1 - allowed))) / burst
        return float(np.logaddexp.reduce(logs)) - math.log(len(bets))


def allowed_share(targets: Targets) -> float:
    return 1 - targets.attainment if targets.attainment else _BEST_EFFORT_MISSES


def tallies(timings: Timings, mix: Mix, answer_s: float) -> list[Tally]:
    """By class. Misses less than two answers' time apart share a backlog, and so are one burst."""
    found = {own.name: timings for own, timings in timings.by_class(mix)}
    counted = []
    for own in mix.classes:
        tally = Tally(allowed_share(own.targets))
        if (theirs := found.get(own.name)) is not None:
            ratios = theirs.slo_ratio(own.targets)
            missed_at = theirs.at_s[~is_met(ratios) if own.targets.attainment else np.isinf(ratios)]
            starts = np.flatnonzero(np.diff(missed_at, prepend=-np.inf) > 2 * answer_s)
            bursts = np.diff(starts, append=len(missed_at))
            tally = Tally(tally.allowed_share, len(ratios), len(missed_at), float((bursts**2).sum()))
        counted.append(tally)
    return counted


def growing_classes(timings: Timings, mix: Mix) -> set[str]:
    """A queue that starts empty fills for a while, even at a rate that it can carry."""
    return {
        own.name for own, theirs in timings.by_class(mix) if theirs.backlog_grows(own.targets, _DEVIATIONS)
    }


def live_tallies(timings: Timings, mix: Mix, answer_s: float) -> list[Tally]:
    """A backlog that grows would miss in the end, though a trial may be too short to show it."""
    growing, counted = growing_classes(timings, mix), tallies(timings, mix, answer_s)
    for index, (own, tally) in enumerate(zip(mix.classes, counted, strict=True)):
        coming = min(_MORE[1] * tally.allowed_share, 1) * tally.requests - tally.misses
        if own.name in growing and coming > 0:
            counted[index] += Tally(tally.allowed_share, 0, coming, coming)
    return counted


def summed(runs: Sequence[Sequence[Tally]], mix: Mix) -> list[Tally]:
    return [
        sum((run[index] for run in runs), Tally(allowed_share(own.targets)))
        for index, own in enumerate(mix.classes)
    ]


def worst(counted: Sequence[Tally]) -> Tally:
    """Of classes with no misses, the one with the least to show for it."""
    return max(counted, key=lambda tally: (tally.miss_ratio, -tally.allowed_share * tally.requests))


def requests_to_settle(mix: Mix, miss_ratio: float, burst: float) -> float:
    """How many requests would prove or refute a rate with this ratio. Infinite for one right at the edge."""

    def settles(requests: float) -> bool:
        counted = []
        for own in mix.classes:
            share, count = allowed_share(own.targets), requests * own.share
            misses = min(miss_ratio * share, 1) * count
            counted.append(Tally(share, count, misses, misses))
        return all(tally.proves(burst) for tally in counted) or any(tally.refutes(burst) for tally in counted)

    requests = 10.0
    while not settles(requests):
        if (requests := 1.2 * requests) > _MAX_SAMPLE:
            return math.inf
    return requests


def misses_to_refute(mix: Mix, requests: int, burst: float) -> tuple[float, ...]:
    """By class, about how many misses refute a trial of this size, whatever the rest of it does."""
    bet, threshold = _MORE[1], _THRESHOLD + math.log(len(_MORE))
    return tuple(
        ((bet - 1) * allowed_share(own.targets) * own.share * requests + threshold * burst) / math.log(bet)
        for own in mix.classes
    )
