"""Plays a schedule against a cost model, in simulated time."""

import heapq
import itertools
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings
from control_plane.scheduling.policies import Policy
from control_plane.scheduling.scheduler import StepScheduler
from control_plane.scheduling.steps import Request, StepLimits
from control_plane.tuning.costs import BatchCost, StepCost


def simulate_steps(schedule: Schedule, limits: StepLimits, policy: Policy, cost: StepCost) -> Timings:
    """Runs the engine's own scheduler."""
    scheduler = StepScheduler(limits, policy)
    arrivals = [*schedule.at_s.tolist(), np.inf]
    prompts, outputs = schedule.prompt_tokens.tolist(), schedule.output_tokens.tolist()
    first_at, last_at = np.empty(len(schedule)), np.empty(len(schedule))
    tokens_s, jitter = cost.tokens.table(limits.step_tokens), itertools.cycle(cost.jitter)
    decode_s, context_s, attention_s = cost.decode_s, cost.decode_context_s, cost.chunk_attention_s
    index_of: dict[Request, int] = {}
    now, arrived = 0.0, 0
    while index_of or arrived < len(prompts):
        if not index_of:
            now = max(now, arrivals[arrived])
        while arrivals[arrived] <= now:
            request = Request(prompts[arrived], outputs[arrived])
            index_of[request] = arrived
            scheduler.add(request)
            arrived += 1
        step = scheduler.plan(now)
        decodes, prompt_tokens, context, attention = step.shape()
        now += next(jitter) * (
            tokens_s[decodes + prompt_tokens]
            + decodes * decode_s
            + context * context_s
            + attention * attention_s
        )
        for request in scheduler.complete(step, now):
            if request.generated == request.max_output_tokens:
                index = index_of.pop(request)
                first_at[index], last_at[index] = request.first_token_at, now
                scheduler.remove(request)
    gaps = (schedule.output_tokens - 1).clip(min=1)
    return Timings(schedule.at_s, first_at - schedule.at_s + cost.transport_s, (last_at - first_at) / gaps)


@dataclass(frozen=True)
class Batcher:
    """The settings of Triton's dynamic batcher that decide a batch."""

    max_rows: int
    preferred_rows: tuple[int, ...]  # ascending
    delay_s: float
    instances: int


def simulate_batches(schedule: Schedule, batcher: Batcher, cost: BatchCost, slowdown: float = 1.0) -> Timings:
    """Triton's rule, for requests of one row.

    The largest preferred size that the queue can fill goes at once. Anything less waits out the delay,
    counted from its oldest request. Once a delay has run out, the batch takes all it can hold.
    """
    arrivals = schedule.at_s.tolist()
    tokens_before = [0, *schedule.prompt_tokens.cumsum().tolist()]
    batch_s = cost.rows.table(batcher.max_rows * int(schedule.prompt_tokens.max()), cost.mean_tokens)
    preferred = batcher.preferred_rows or (batcher.max_rows,)
    done_at = np.empty(len(arrivals))
    free_at = [0.0] * batcher.instances
    first = 0
    while first < len(arrivals):
        expires_at = arrivals[first] + batcher.delay_s
        filled = first + preferred[0] - 1
        filled_at = arrivals[filled] if filled < len(arrivals) else np.inf
        starts_at = max(free_at[0], min(filled_at, expires_at))
        rows = bisect_right(arrivals, starts_at, first, min(first + batcher.max_rows, len(arrivals))) - first
        if rows > preferred[0] and not (batcher.delay_s and starts_at >= expires_at):
            rows = preferred[bisect_right(preferred, rows) - 1]
        ends_at = starts_at + slowdown * batch_s[tokens_before[first + rows] - tokens_before[first]]
        done_at[first : first + rows] = ends_at
        heapq.heapreplace(free_at, ends_at)
        first += rows
    return Timings(schedule.at_s, done_at - schedule.at_s + cost.transport_s, np.zeros(len(arrivals)))
