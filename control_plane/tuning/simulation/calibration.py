"""Finds how fast the machine ran during a live trial, by replaying the trial's own arrivals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings, quantile
from control_plane.tuning.simulation.costs import Floats, Speed

# The three around 1 are always replayed, and the others only when some spell lies beyond those.
_SLOWDOWNS = (0.35, 0.55, 0.75, 0.9, 1.0, 1.11, 1.3, 1.7, 2.5, 4.0, 8.0)
_MIN_SPELL_S, _MIN_SPELL_REQUESTS = 2.0, 12
# A spell must outlast the requests in it, or it would be blamed for the backlog of the one before.
_LATENCIES_PER_SPELL = 6
# Where latency hardly depends on speed, as in an overload, the measured costs stand.
_RIDGE = 0.02
_BLOCKS, _USUAL_SPELL_S = 4, 8.0
# A slow spell that was seen once leaves this share of its excess in doubt. Past the limit, it was a stall.
_SPELL_ERROR_SHARE, _MAX_SPELL_EXCESS = 0.25, 0.3
_TRIED_JITTER, _MAX_JITTER = 0.2, 0.4
_TAIL_SHARES = (0.9, 0.95, 0.98)
# A tail must be seen in so many requests, and grow by so much with the jitter, to tell half of it.
_TAIL_RIDGE = 300 * 0.01**2


@dataclass(frozen=True)
class Replay:
    speed: Speed
    requests: int
    # How much longer than at that speed the slowest requests took: live, and with the jitter that is tried.
    live_tail: float
    jittered_tail: float


def replay(schedule: Schedule, live: Timings, simulate: Callable[[Speed], Timings]) -> Replay | None:
    if not np.isfinite(live.first_output_s).any():
        return None
    speed = _spells(schedule, live, simulate)
    steady, jittered = (
        _log_tail(simulate(replace(speed, jitter=jitter)), schedule) for jitter in (0.0, _TRIED_JITTER)
    )
    return Replay(speed, len(schedule), _log_tail(live, schedule) - steady, jittered - steady)


def _log_tail(timings: Timings, schedule: Schedule) -> float:
    """The slowest answers against the mean one."""
    seconds = timings.whole_s(schedule.output_tokens)
    if not len(answered_s := seconds[np.isfinite(seconds)] + 1e-9):
        return 0.0
    return float(np.log(np.quantile(answered_s, _TAIL_SHARES).mean() / answered_s.mean()))


def _spells(schedule: Schedule, live: Timings, simulate: Callable[[Speed], Timings]) -> Speed:
    """Spell by spell, the slowdown at which the simulated requests take as long as the live ones did."""
    live_s = live.whole_s(schedule.output_tokens)
    answered_s = live_s[np.isfinite(live_s)]
    spell_s = max(_MIN_SPELL_S, _LATENCIES_PER_SPELL * quantile(answered_s, 0.5))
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


def joined(replays: Sequence[Replay]) -> Speed:
    """One spell alone may be an accident, so the slowest is taken to be like the next slowest."""
    speeds = [own.speed for own in replays]
    slowdowns = [slowdown for speed in speeds for slowdown in speed.slowdowns]
    ceiling = sorted(slowdowns)[-2] if len(slowdowns) > 2 else math.inf
    spell_s = fmean(speed.spell_s for speed in speeds for _ in speed.slowdowns)
    # By least squares, since a tail grows with the square of the jitter.
    found = sum(own.requests * own.live_tail * own.jittered_tail for own in replays)
    tried = sum(own.requests * own.jittered_tail**2 for own in replays) + _TAIL_RIDGE
    jitter = min(_TRIED_JITTER * math.sqrt(max(found, 0) / tried), _MAX_JITTER)
    return Speed(tuple(min(slowdown, ceiling) for slowdown in slowdowns), spell_s, jitter)


def speed_error(replays: Sequence[Replay], prior_error: float) -> float:
    """The relative standard error of the speed that limits a goodput."""
    logs = np.log([slowdown for own in replays for slowdown in own.speed.slowdowns])
    # A machine drifts, so only long blocks count as samples of its mean.
    means = [block.mean() for block in np.array_split(logs, min(_BLOCKS, len(logs)))]
    drift = float(np.var(means, ddof=1)) / 2 if len(means) > 1 else 0.0
    # Misses come from the slow spells, and the fewer of those were seen, the less is known of them.
    excesses = (logs - np.median(logs)).clip(0, _MAX_SPELL_EXCESS)
    slow_spells = np.count_nonzero(excesses >= excesses.max() / 2)
    rarity = (_SPELL_ERROR_SHARE * excesses.max()) ** 2 / slow_spells
    # A short or thin sample cannot claim to be exact, however steady it was.
    seconds = sum(own.speed.spell_s * len(own.speed.slowdowns) for own in replays)
    samples = max(1.0, min(len(logs), seconds / _USUAL_SPELL_S))
    return math.sqrt(drift + rarity + prior_error**2 / samples)
