"""Plays a schedule against a cost model, in simulated time."""

import heapq
import itertools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings
from control_plane.scheduling.policies import Policy
from control_plane.scheduling.scheduler import StepScheduler
from control_plane.scheduling.steps import Request, StepLimits, Urgency
from control_plane.tuning.costs import BatchCost, Floats, StepCost

# The engine's timer learns from every step. This many, and then one in this many, teach it as much.
_TIMED_STEPS = 24
# Sizes are counted in parts of the mean one, so that a table of costs stays small.
_PARTS_OF_A_REQUEST = 16


def simulate_steps(
    schedule: Schedule,
    limits: StepLimits,
    policy: Policy,
    cost: StepCost,
    urgencies: Sequence[Urgency] = (Urgency(),),
) -> Timings:
    """Runs the engine's own scheduler. `urgencies` has an entry for each class."""
    scheduler = StepScheduler(limits, policy)
    arrivals = [*schedule.at_s.tolist(), np.inf]
    prompts, outputs = schedule.prompt_tokens.tolist(), schedule.output_tokens.tolist()
    first_at, last_at = np.empty(len(schedule)), np.empty(len(schedule))
    tokens_s, jitter = cost.tokens.table(limits.step_tokens), itertools.cycle(cost.jitter)
    decode_s, context_s, attention_s = cost.decode_s, cost.decode_context_s, cost.chunk_attention_s
    index_of: dict[Request, int] = {}
    classes, is_mix = schedule.classes.tolist(), len(urgencies) > 1
    now, arrived, steps = 0.0, 0, 0
    while index_of or arrived < len(prompts):
        if not index_of:
            now = max(now, arrivals[arrived])
        while arrivals[arrived] <= now:
            request = Request(prompts[arrived], outputs[arrived], urgencies[classes[arrived]])
            index_of[request] = arrived
            scheduler.add(request)
            arrived += 1
        step = scheduler.plan(now)
        decodes, prompt_tokens, context, attention = shape = step.shape()
        step_s = next(jitter) * (
            tokens_s[decodes + prompt_tokens]
            + decodes * decode_s
            + context * context_s
            + attention * attention_s
        )
        now, steps = now + step_s, steps + 1
        if is_mix and (steps < _TIMED_STEPS or steps % _TIMED_STEPS == 0):
            scheduler.timer.observe(shape, step_s)
        for request in scheduler.complete(step, now):
            if request.generated == request.max_output_tokens:
                index = index_of.pop(request)
                first_at[index], last_at[index] = request.first_token_at, now
                scheduler.remove(request)
    gaps = (schedule.output_tokens - 1).clip(min=1)
    ttft_s = first_at - schedule.at_s + cost.transport_s
    return Timings(schedule.at_s, ttft_s, (last_at - first_at) / gaps, schedule.classes)


@dataclass(frozen=True)
class Batcher:
    """The settings of Triton's dynamic batcher that decide a batch."""

    max_rows: int
    preferred_rows: tuple[int, ...]  # ascending
    delay_s: float
    instances: int
    sizes_mix: bool = True  # otherwise the first request of another size closes a batch


def simulate_batches(
    at_s: Floats, sizes: NDArray[np.int64], batcher: Batcher, cost: BatchCost, slowdown: float = 1.0
) -> tuple[Floats, Floats]:
    """When each request's batch starts and ends, by Triton's rule, for requests of one row.

    The largest preferred size that the queue can fill goes at once. Anything less waits out the delay,
    counted from its oldest request. Once a delay has run out, the batch takes all it can hold.
    """
    arrivals, count = at_s.tolist(), len(at_s)
    parts = np.rint(sizes * (_PARTS_OF_A_REQUEST / cost.mean_size)).astype(np.int64).clip(min=1)
    parts_before = [0, *parts.cumsum().tolist()]
    most_parts = min(batcher.max_rows * int(parts.max()), parts_before[-1])
    batch_s = cost.rows.table(1 << most_parts.bit_length(), _PARTS_OF_A_REQUEST)
    preferred = batcher.preferred_rows or (batcher.max_rows,)
    run_ends = [count] if batcher.sizes_mix else [*(np.flatnonzero(np.diff(sizes)) + 1).tolist(), count]
    arrivals.append(np.inf)
    batches: list[tuple[int, float, float]] = []
    free_at = [0.0] * batcher.instances
    first = 0
    while first < count:
        expires_at = arrivals[first] + batcher.delay_s
        run_end = run_ends[bisect_right(run_ends, first)]
        starts_at = max(free_at[0], min(arrivals[min(first + preferred[0] - 1, run_end)], expires_at))
        rows = bisect_right(arrivals, starts_at, first, min(first + batcher.max_rows, run_end)) - first
        if rows > preferred[0] and not (batcher.delay_s and starts_at >= expires_at):
            rows = preferred[bisect_right(preferred, rows) - 1]
        ends_at = starts_at + slowdown * batch_s[parts_before[first + rows] - parts_before[first]]
        batches.append((rows, starts_at, ends_at))
        heapq.heapreplace(free_at, ends_at)
        first += rows
    table = np.array(batches)
    times = np.repeat(table[:, 1:], table[:, 0].astype(np.int64), axis=0)
    return times[:, 0], times[:, 1]


def turns_by_priority(at_s: Floats, priorities: NDArray[np.int64], turn_at: Floats) -> NDArray[np.int64]:
    """Which turn each request gets, when each goes to the most urgent one that has arrived by then.

    The order of service barely changes when work gets done, so the turns of a run in order of arrival
    serve for a run in order of priority.
    """
    arrivals, urgency = [*at_s.tolist(), np.inf], priorities.tolist()
    turns = [0] * len(at_s)
    waiting: list[tuple[int, int]] = []
    arrived = 0
    for turn, now in enumerate(turn_at.tolist()):
        while arrivals[arrived] <= now or not waiting:
            heapq.heappush(waiting, (urgency[arrived], arrived))
            arrived += 1
        turns[heapq.heappop(waiting)[1]] = turn
    return np.array(turns)
