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
from control_plane.tuning.costs import StepCost

# The engine's timer learns from every step. The first so many, and then a sample, teach it as much.
_FIRST_TIMED_STEPS = 48
_TIMED_ONE_IN = 13


def simulate_steps(
    schedule: Schedule,
    limits: StepLimits,
    policy: type[Policy],
    cost: StepCost,
    urgencies: Sequence[Urgency] = (Urgency(),),
    allowed_misses: Sequence[int] = (),
) -> Timings:
    """The last two have an entry for each class. Past its allowed misses, the run ends unfinished."""
    scheduler = StepScheduler(limits, policy)
    count, arrivals = len(schedule), [*schedule.at_s.tolist(), math.inf]
    prompts, outputs, classes = (
        each.tolist() for each in (schedule.prompt_tokens, schedule.output_tokens, schedule.classes)
    )
    ttfts_s, tpots_s = [math.inf] * count, [math.inf] * count
    misses_left = list(allowed_misses) or [count] * len(urgencies)
    tokens_s, jitter = cost.tokens.table(policy.token_budget(limits)), itertools.cycle(cost.jitter)
    decode_s, context_s, attention_s = cost.decode_s, cost.decode_context_s, cost.chunk_attention_s
    now, arrived, ended, steps = 0.0, 0, 0, 0
    while ended < count:
        if arrived == ended:
            now = max(now, arrivals[arrived])
        while arrivals[arrived] <= now:
            scheduler.add(
                Request(prompts[arrived], outputs[arrived], urgencies[classes[arrived]], arrivals[arrived])
            )
            arrived += 1
        step, next_arrival = scheduler.plan(now), arrivals[arrived]
        decodes, prompt_tokens, context, attention = shape = step.shape
        if not (decodes or prompt_tokens):
            now = min(step.retry_at, next_arrival)
            continue
        usual_s = (
            tokens_s[decodes + prompt_tokens]
            + decodes * decode_s
            + context * context_s
            + attention * attention_s
        )
        began_at, times, steps = now, 1, steps + 1
        now += next(jitter) * usual_s
        if steps < _FIRST_TIMED_STEPS or steps % _TIMED_ONE_IN == 0:
            scheduler.timer.observe(shape, now - began_at)
        if now < next_arrival:
            # Most steps are the one before again, with a token more for each decode to read.
            repeats = scheduler.repeats(step)
            while times < repeats and now < next_arrival:
                usual_s += decodes * context_s
                now, times = now + next(jitter) * usual_s, times + 1
        advanced = scheduler.complete(step, now, now - began_at, times)
        for request in [each for each in advanced if each.generated == each.max_output_tokens]:
            scheduler.remove(request)
            ended, index = ended + 1, request.number
            ttfts_s[index] = request.first_token_at - request.arrived_at + cost.transport_s
            tpots_s[index] = (now - request.first_token_at) / max(request.generated - 1, 1)
            if ttfts_s[index] > request.urgency.ttft_s or tpots_s[index] > request.urgency.tpot_s:
                misses_left[classes[index]] -= 1
                ended = count if misses_left[classes[index]] < 0 else ended
    return Timings(schedule.at_s, np.array(ttfts_s), np.array(tpots_s), schedule.classes)
