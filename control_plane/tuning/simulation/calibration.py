"""Finds how fast the machine ran during a live trial, by replaying the trial's own arrivals."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings, quantile
from control_plane.tuning.simulation.costs import Floats
from control_plane.tuning.simulation.speed import Speed

# The first three are always replayed, and the others only when some spell lies beyond those.
_SLOWDOWNS = (0.35, 0.55, 0.75, 0.9, 1.0, 1.11, 1.3, 1.7, 2.5, 4.0, 8.0)
_MIN_SPELL_S, _MIN_SPELL_REQUESTS = 2.0, 12
# A spell must outlast the requests in it, or it would be blamed for the backlog of the one before.
_LATENCIES_IN_A_SPELL = 6
# Where latency hardly depends on speed, as in an overload, the measured costs stand.
_RIDGE = 0.02
_BLOCKS = 4


def replay(schedule: Schedule, live: Timings, simulate: Callable[[Speed], Timings]) -> Speed | None:
    """Spell by spell, the slowdown at which the simulated requests take as long as the live ones did."""
    live_s = live.whole_s(schedule.output_tokens)
    if not len(answered_s := live_s[np.isfinite(live_s)]):
        return None
    spell_s = max(_MIN_SPELL_S, _LATENCIES_IN_A_SPELL * quantile(answered_s, 0.5))
    count = max(1, min(int(schedule.duration_s / spell_s), len(schedule) // _MIN_SPELL_REQUESTS))
    spells = np.arange(len(schedule)) * count // len(schedule)
    # A refusal counts as a slow answer.
    refused_s = 1.25 * quantile(answered_s, 0.95)

    def log_means(seconds: Floats) -> Floats:
        sums = np.bincount(spells, np.where(np.isfinite(seconds), seconds, refused_s))
        return np.asarray(np.log(sums / np.bincount(spells) + 1e-9))

    seen, replayed = log_means(live_s), {}
    middle = _SLOWDOWNS.index(1.0)
    low, high = middle - 1, middle + 1
    while True:
        tried = _SLOWDOWNS[low : high + 1]
        for slowdown in tried:
            if slowdown not in replayed:
                replayed[slowdown] = log_means(simulate(Speed((slowdown,))).whole_s(schedule.output_tokens))
        grid = np.linspace(math.log(tried[0]), math.log(tried[-1]), 50 * len(tried))
        by_spell = np.array([replayed[slowdown] for slowdown in tried]).T
        curves = np.array([np.interp(grid, np.log(tried), means) for means in by_spell])
        best = ((curves - seen[:, None]) ** 2 + _RIDGE * grid**2).argmin(axis=1)
        wider = (
            max(low - (best.min() == 0), 0),
            min(high + (best.max() == len(grid) - 1), len(_SLOWDOWNS) - 1),
        )
        if wider == (low, high):
            return Speed(tuple(np.exp(grid[best]).tolist()), schedule.duration_s / count)
        low, high = wider


def joined(speeds: Sequence[Speed]) -> Speed:
    """One spell alone may be an accident, so the slowest is taken to be like the next slowest."""
    slowdowns = [slowdown for speed in speeds for slowdown in speed.slowdowns]
    ceiling = sorted(slowdowns)[-2] if len(slowdowns) > 2 else math.inf
    spell_s = fmean(speed.spell_s for speed in speeds for _ in speed.slowdowns)
    return Speed(tuple(min(slowdown, ceiling) for slowdown in slowdowns), spell_s)


def speed_error(speed: Speed, prior_error: float) -> float:
    """The relative standard error of its mean. A machine drifts, so only long blocks count as samples."""
    logs = np.log(speed.slowdowns)
    means = [block.mean() for block in np.array_split(logs, min(_BLOCKS, len(logs)))]
    # The prior counts as one spell, so that a few cannot claim to be exact.
    variance = float(np.var(means, ddof=1)) / 2 if len(means) > 1 else 0.0
    return math.sqrt(variance + (prior_error / len(logs)) ** 2)
