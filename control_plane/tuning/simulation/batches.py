"""Plays a schedule through Triton's dynamic batcher, against a cost model, in simulated time."""

import heapq
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from control_plane.tuning.simulation.costs import BatchCost, Floats

# Sizes are counted in parts of the mean one, so that a table of costs stays small.
_PARTS_OF_A_REQUEST = 16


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
