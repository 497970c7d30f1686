"""Finds the settings with the highest simulated goodput, by rounds of fewer candidates and longer runs.

The gateway's and the driver's own limits are left out, so that no batch is shrunk to suit them.
"""

import math
from collections.abc import Sequence
from functools import cache

from control_plane.tuning.search.simulator import IDLE_SHARE, Simulated, Simulator
from control_plane.tuning.settings import Settings

FINALISTS = 4
# Each round keeps one candidate in so many, and its runs are as many times longer.
_ELIMINATION = 3
_FIRST_ROUND_SHARE = 1 / 40
# Candidates are compared a little above the best goodput, where all of them have misses to count.
_PAST_THE_BEST = 1.02


def finalists(simulator: Simulator[Settings], candidates: Sequence[Settings]) -> list[Settings]:
    """The best first. The first of the candidates is the one in force."""
    best = race(simulator, candidates)
    refined = simulator.performance.refinements(best[0], candidates[0], simulator.mix)
    return race(simulator, list(dict.fromkeys([*best, *refined]))) if refined else best


def race(simulator: Simulator[Settings], candidates: Sequence[Settings]) -> list[Settings]:
    rounds = max(0, math.ceil(math.log(len(candidates) / FINALISTS, _ELIMINATION)))
    # Those that could carry most go first, so that the rate to beat is found early.
    ranked = sorted(candidates, key=lambda settings: -simulator.capacity_rps(settings, model_only=True))
    for left in reversed(range(rounds + 1)):
        share = max(_FIRST_ROUND_SHARE, 0.5 / _ELIMINATION**left)
        ranked = rank(simulator, ranked, math.ceil(share * simulator.long_run_requests))
        ranked = ranked[: FINALISTS * _ELIMINATION ** max(left - 1, 0)]
    return ranked


def rank(simulator: Simulator[Settings], candidates: Sequence[Settings], count: int) -> list[Settings]:
    """By their misses at one rate, and then by their latency."""
    preference = simulator.performance.preference

    @cache
    def run(settings: Settings, rate_rps: float) -> Simulated:
        idle_rps = IDLE_SHARE * simulator.capacity_rps(settings, model_only=True)
        return simulator.run(settings, rate_rps / preference(settings) or idle_rps, count, model_only=True)

    rate_rps, best = 0.0, None
    for settings in candidates:
        if run(settings, rate_rps).miss_ratio <= 1:
            best = simulator.forecast(settings, count, best, model_only=True)
            rate_rps = max(rate_rps, _PAST_THE_BEST * best.goodput_rps * preference(settings))
    runs = {settings: run(settings, rate_rps) for settings in candidates}
    return sorted(candidates, key=lambda settings: (runs[settings].miss_ratio, runs[settings].slo_ratio))
