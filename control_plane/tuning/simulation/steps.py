"""Plays a schedule through the engine's own step scheduler, against a cost model, in simulated time."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings
from control_plane.scheduling.policies.policy import Policy
from control_plane.scheduling.scheduler import StepScheduler
from control_plane.scheduling.steps import Request, StepLimits, Urgency
from control_plane.tuning.simulation.costs import StepCost

# The engine's timer learns from every step. The first so many, and then a sample, teach it as much.
_FIRST_TIMED_STEPS = 48
_TIMED_ONE_IN = 13


class SimulatedEngine:
    def __init__(self, limits: StepLimits, policy: type[Policy], cost: StepCost) -> None:
        self.scheduler = StepScheduler(limits, policy)
        # It may run ahead of its caller, by the rest of a step.
        self.now = 0.0
        self.steps = self.full_steps = 0
        self._cost, self._jitter = cost, itertools.cycle(cost.jitter)

    def add(self, request: Request) -> None:
        self.now = max(self.now, request.arrived_at)
        self.scheduler.add(request)

    def run_until(self, until: float) -> list[Request]:
        """Runs every step that begins before then, and returns the requests that ended."""
        scheduler, cost, jitter, now = self.scheduler, self._cost, self._jitter, self.now
        budget = scheduler.token_budget
        tokens_s, context_s = cost.tokens.table(budget), cost.decode_context_s
        ended: list[Request] = []
        while now < until and not scheduler.idle:
            step = scheduler.plan(now)
            decodes, prompt_tokens, context, attention = shape = step.shape
            if not (decodes or prompt_tokens):
                now = min(step.retry_at, until)
                continue
            usual_s = (
                tokens_s[decodes + prompt_tokens]
                + decodes * cost.decode_s
                + context * context_s
                + attention * cost.chunk_attention_s
            )
            began_at, times = now, 1
            now += next(jitter) * usual_s
            self.steps += 1
            self.full_steps += decodes + prompt_tokens == budget
            if self.steps < _FIRST_TIMED_STEPS or self.steps % _TIMED_ONE_IN == 0:
                scheduler.timer.observe(shape, now - began_at)
            if now < until:
                # Most steps are the one before again, with a token more for each decode to read.
                repeats = scheduler.repeats(step)
                while times < repeats and now < until:
                    usual_s += decodes * context_s
                    now, times = now + next(jitter) * usual_s, times + 1
            advanced = scheduler.complete(step, now, now - began_at, times)
            for request in [each for each in advanced if each.generated == each.max_output_tokens]:
                scheduler.remove(request)
                ended.append(request)
        self.now = now
        return ended

    def times_s(self, request: Request) -> tuple[float, float]:
        """The TTFT and TPOT of one that has ended."""
        return (
            request.first_token_at - request.arrived_at + self._cost.transport_s,
            (request.last_token_at - request.first_token_at) / max(request.generated - 1, 1),
        )


def simulate_steps(
    schedule: Schedule,
    limits: StepLimits,
    policy: type[Policy],
    cost: StepCost,
    urgencies: Sequence[Urgency] = (Urgency(),),
    allowed_misses: Sequence[int] = (),
) -> Timings:
    """The last two have an entry for each class. Past its allowed misses, the run ends unfinished."""
    engine, count, arrivals = SimulatedEngine(limits, policy, cost), len(schedule), schedule.at_s.tolist()
    prompts, outputs, classes = (
        each.tolist() for each in (schedule.prompt_tokens, schedule.output_tokens, schedule.classes)
    )
    ttfts_s, tpots_s = [math.inf] * count, [math.inf] * count
    misses_left = list(allowed_misses) or [count] * len(urgencies)
    for index, until in enumerate([*arrivals[1:], math.inf][:count]):
        engine.add(Request(prompts[index], outputs[index], urgencies[classes[index]], arrivals[index]))
        for request in engine.run_until(until) if engine.now < until else ():
            ttft_s, tpot_s = ttfts_s[request.number], tpots_s[request.number] = engine.times_s(request)
            if ttft_s > request.urgency.ttft_s or tpot_s > request.urgency.tpot_s:
                misses_left[classes[request.number]] -= 1
        if min(misses_left) < 0:
            break
    return Timings(schedule.at_s, np.array(ttfts_s), np.array(tpots_s), schedule.classes)
