"""Seeded models on noisy machines, tuned in simulated time, with a truth that the tuner cannot see.

A model is one queue, which is quick enough for hundreds of tunes. Like a batch size, its one setting
buys throughput with latency. The tuner's profile of it is wrong, and has none of its noise.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from scipy.optimize import brentq

from control_plane.load.schedule import LengthLimits
from control_plane.load.statistics import Timings
from control_plane.spec.mix import Mix
from control_plane.spec.sla import Targets
from control_plane.spec.workload import Workload
from control_plane.tuning.result import Trial
from control_plane.tuning.search.candidates import finalists
from control_plane.tuning.search.forecaster import CalibratedForecaster
from control_plane.tuning.search.ledger import Ledger
from control_plane.tuning.search.observation import Observation
from control_plane.tuning.search.planner import Planner, Standing
from control_plane.tuning.search.simulator import Simulator, answer_s
from control_plane.tuning.simulation.overheads import Overheads
from control_plane.tuning.simulation.performance_model import PerformanceModel

LIMITS = LengthLimits(9, generates=False, sizes=(1,))
ACTIVATION_S, THINKING_S = 3.0, 1.0
# The machine's speed repeats after this long, so that one long run meets all of it.
PERIOD_S = 900


@dataclass(frozen=True)
class Width:
    rows: int

    def describe(self):
        return {"rows": self.rows}


WIDTHS = [Width(rows) for rows in (1, 2, 4, 8, 16)]


def waits_s(at_s, service_s, longest_s):
    """As the gateway does, it sheds the work that would wait too long, by refusing as many requests."""
    steps_s = np.append(0, service_s[:-1] - np.diff(at_s))
    waits = bounded_walk(steps_s, np.zeros(len(at_s)), np.full(len(at_s), max(longest_s, 0)))
    shed = (np.append(0, waits[:-1]) + steps_s - waits).clip(min=0) / service_s
    # Each arrival can be one refusal at most, so a stall's are spread over those that follow.
    arrived = np.arange(len(at_s))
    refused = arrived + np.minimum.accumulate(shed.cumsum().round() - arrived)
    return np.where(np.diff(refused, prepend=0), math.inf, waits)


def bounded_walk(steps, lows, highs):
    """Where it is after each step. Two bounded steps make one, so it is solved by halves, with no loop."""
    if len(steps) == 1:
        return np.minimum(np.maximum(steps, lows), highs)

    def stepped(places, which):
        return np.minimum(np.maximum(places + steps[which], lows[which]), highs[which])

    firsts, seconds = slice(0, len(steps) - 1, 2), slice(1, None, 2)
    bounds = stepped(lows[firsts], seconds), stepped(highs[firsts], seconds)
    places = np.zeros(len(steps) + 1)
    places[2::2] = bounded_walk(steps[firsts] + steps[seconds], *bounds)
    places[1::2] = stepped(places[:-1:2], slice(0, None, 2))
    return places[1:]


@dataclass
class Queue(PerformanceModel):
    long_run_requests = 20_000
    structural_error = 0.015
    limits, streams, overheads = LIMITS, False, Overheads()

    fixed_s: float
    row_s: float
    base: Width
    slowdowns: list = field(default_factory=list)

    def timings(self, width, schedule, mix, slowdowns):
        batch_s = (self.fixed_s + self.row_s * width.rows) * slowdowns
        longest_s = mix.first_output_s - 1.1 * float(np.mean(batch_s))
        seconds = waits_s(schedule.at_s, batch_s / width.rows, longest_s) + batch_s
        return Timings(schedule.at_s, seconds, np.zeros(len(schedule)), schedule.classes)

    def simulate(self, settings, schedule, mix, speed, request_s):
        spells = (schedule.at_s / speed.spell_s).astype(int)
        slowdowns = np.array(speed.slowdowns).take(spells, mode="wrap")
        return self.timings(settings, schedule, mix, slowdowns * np.resize(speed.jitters(), len(schedule)))

    def capacity_rps(self, settings, schedule=None, mix=None):
        return settings.rows / (self.fixed_s + self.row_s * settings.rows)

    def settings_in(self, parts):
        return self.base

    def configs_with(self, parts, settings, mix):
        return parts.written

    def candidates(self, previous, mix, *, may_lower=False):
        return list(dict.fromkeys([previous, *WIDTHS]))

    def rivals(self, settings, mix):
        return []

    def min_requests(self, settings):
        return 100

    def unbatched(self, settings):
        return WIDTHS[0]

    def rule_of_thumb(self, mix):
        return None

    def stored_slowdowns(self, settings):
        return self.slowdowns


class World:
    # The CPU time of a request in the gateway, which is only reported, and holds nothing up.
    gateway_s = 0.0

    def __init__(self, seed, *, is_noisy=True):
        self.seed, random = seed, np.random.default_rng(seed)
        row_s = math.exp(random.uniform(math.log(0.004), math.log(0.12)))
        fixed_s, shipped = row_s * random.uniform(0.3, 6), WIDTHS[random.integers(4)]
        self.model = Queue(fixed_s, row_s, shipped)
        self.profile = Queue(*(np.array([fixed_s, row_s]) * random.uniform(0.85, 1.15, 2)), shipped)
        target_s = (fixed_s + 4 * row_s) * random.uniform(2.5, 8)
        self.mix = Mix.single(Targets(random.choice([0.9, 0.95, 0.99, 0.99]), latency_s=target_s))
        self.workload = Workload(arrivals=random.choice(["poisson", "poisson", "bursty"]))
        self.simulator = Simulator(self.profile, self.workload, self.mix, seed=seed)
        self.jitter = is_noisy * random.uniform(0, 0.2)
        # Second by second. A slow spell lasts 2 to 12 seconds, and comes every 20 to 75 on average.
        self.slowdowns = np.ones(PERIOD_S)
        worst = 1 + is_noisy * random.uniform(0, 0.4)
        for start in random.integers(PERIOD_S, size=random.integers(12, 46)):
            self.slowdowns[start : start + random.integers(2, 13)] = random.uniform(1, worst)
        self.now_s, self.true_rps = 0.0, cache(self._true_rps)
        self._draw = cache(lambda count: self._requests(count, 1.0, seed + (1 << 40)))

    def _requests(self, count, rate_rps, seed):
        noise = np.random.default_rng([seed, 1]).normal(-(self.jitter**2) / 2, self.jitter, count)
        return self.simulator.traffic.fresh(count, rate_rps, seed), np.exp(noise)

    def _timings(self, width, schedule, jitters, started_s):
        seconds = (started_s + schedule.at_s).astype(int)
        return self.model.timings(width, schedule, self.mix, jitters * self.slowdowns[seconds % PERIOD_S])

    def true_miss_ratio(self, width, rate_rps):
        schedule, jitters = self._draw(100_000)
        targets = self.mix.classes[0].targets
        misses = self._timings(width, schedule.at_rate(rate_rps), jitters, 0).misses(targets)
        return misses / len(schedule) / (1 - targets.attainment)

    def _true_rps(self, width):
        """A rate above the capacity is no goodput, though refusals might stay within a lax SLA."""
        top_rps = self.model.capacity_rps(width) / self.slowdowns.mean()
        if self.true_miss_ratio(width, top_rps) <= 1:
            return top_rps
        if self.true_miss_ratio(width, top_rps / 100) > 1:
            return 0.0
        return brentq(
            lambda rate_rps: math.log(self.true_miss_ratio(width, rate_rps) + 1e-3),
            top_rps / 100,
            top_rps,
            rtol=0.003,
        )

    @property
    def best_rps(self):
        best_rps = 0.0
        for width in reversed(WIDTHS):
            if not best_rps or self.true_miss_ratio(width, best_rps) < 1:
                best_rps = max(best_rps, self.true_rps(width))
        return best_rps

    def run(self, plan, *, stall_s=0.0):
        """A stall freezes the whole machine halfway, the load driver too."""
        schedule, jitters = self._requests(plan.requests, plan.rate_rps, plan.seed)
        jitters[len(jitters) // 2] += stall_s * self.model.capacity_rps(plan.settings)
        timings = self._timings(plan.settings, schedule, jitters, self.now_s)
        is_missed = timings.slo_ratio(self.mix.classes[0].targets) > 1
        count = int((is_missed.cumsum() <= (plan.max_misses or [math.inf])[0]).sum()) + 1
        schedule, seconds = schedule.first(count), timings.first_output_s[:count]
        self.now_s += schedule.at_s[-1] + self.mix.first_output_s + THINKING_S
        timings = Timings(schedule.at_s, seconds, np.zeros(len(seconds)), schedule.classes)
        met = len(schedule) - int(is_missed[:count].sum())
        trial = Trial(plan.rate_rps, len(schedule), met, timings.meets(self.mix), "", {}, None)
        trial = replace(trial, gateway_load=min(self.gateway_s * plan.rate_rps, 1))
        columns = (timings.at_s, seconds, timings.tpot_s, timings.classes)
        return Observation(plan, trial, *map(list, columns), answer_s(timings, schedule), stall_s > 0)

    def planner(self, budget_s, max_trials=None):
        candidates = self.profile.candidates(self.profile.base, self.mix)
        forecaster = CalibratedForecaster(self.simulator, finalists(self.simulator, candidates))
        return Planner(
            Ledger(forecaster, self.mix), Standing(candidates[0]), budget_s, self.seed << 8, max_trials
        )

    def tune(self, budget_s=240, planner=None, stalls_s=()):
        """A tenth of the budget goes to the profile. `stalls_s` are those of the first trials."""
        planner, ends_s, live = planner or self.planner(budget_s), self.now_s + 0.9 * budget_s, None
        stalls_s = iter(stalls_s)

        def activation_s(width):
            return ACTIVATION_S * (width != live)

        while plan := planner.next_trial(lambda: ends_s - self.now_s, activation_s):
            self.now_s += activation_s(plan.settings)
            live = plan.settings
            planner.observe(self.run(plan, stall_s=next(stalls_s, 0.0)))
        return planner
