"""Triton's dynamic batcher, or a chain of them, against a cost model, in simulated time."""

import heapq
import itertools
import math
from bisect import bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from control_plane.tuning.simulation.costs import BatchCost
from control_plane.tuning.simulation.speed import Speed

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


class _Stage:
    def __init__(self, batcher: Batcher, cost: BatchCost, sizes: NDArray[np.int64]) -> None:
        parts = np.rint(sizes * (_PARTS_OF_A_REQUEST / cost.mean_size)).astype(np.int64).clip(min=1)
        max_parts = min(batcher.max_rows * int(parts.max(initial=1)), int(parts.sum()))
        self.batcher, self.preferred = batcher, batcher.preferred_rows or (batcher.max_rows,)
        self.parts: list[int] = parts.tolist()
        self.batch_s = cost.rows.table(1 << max_parts.bit_length(), _PARTS_OF_A_REQUEST)
        self.idle_instances = batcher.instances
        self.queue: list[tuple[int, float, int]] = []  # level, arrival, request
        self.wakes_at = -1.0


class SimulatedBatchers:
    """For requests of one row. `levels` are Triton's own priority levels, where the model has them."""

    def __init__(
        self,
        stages: Sequence[tuple[Batcher, BatchCost]],
        sizes: NDArray[np.int64],
        speed: Speed,
        transport_s: float = 0.0,
        levels: Sequence[int] = (),
    ) -> None:
        self._stages = [_Stage(batcher, cost, sizes) for batcher, cost in stages]
        self._sizes, self._levels = sizes.tolist(), levels or [0] * len(sizes)
        self._speed, self._transport_s = speed, transport_s
        # The ends of batches, and with no requests, of delays.
        self._events: list[tuple[float, int, int, list[int]]] = []
        self._answers: list[tuple[float, list[int]]] = []
        self._numbers, self._jitters = itertools.count(), itertools.cycle(speed.jitters())

    def add(self, index: int, now: float) -> None:
        self._enqueue(0, index, now)

    def next_answers_at(self, until: float) -> float:
        events, answers = self._events, self._answers
        while events and events[0][0] <= (min(until, answers[0][0]) if answers else until):
            now, _, position, batch = heapq.heappop(events)
            self._stages[position].idle_instances += bool(batch)
            self._start_batches(position, now)
            if position + 1 < len(self._stages):
                for index in batch:
                    self._enqueue(position + 1, index, now)
            elif batch:
                answers.append((now + self._transport_s, batch))
        return answers[0][0] if answers else math.inf

    def take_answers(self) -> tuple[Sequence[int], Sequence[int]]:
        return (), self._answers.pop(0)[1]

    def _enqueue(self, position: int, index: int, now: float) -> None:
        stage = self._stages[position]
        insort(stage.queue, (self._levels[index], now, index))
        if stage.idle_instances:
            self._start_batches(position, now)

    def _start_batches(self, position: int, now: float) -> None:
        """The largest preferred size that the queue can fill goes at once. Anything less waits out the delay,
        counted from its oldest request. Once a delay has run out, the batch takes all that it can hold."""
        stage = self._stages[position]
        batcher, queue, preferred = stage.batcher, stage.queue, stage.preferred
        while stage.idle_instances and queue:
            batch = [index for _, _, index in queue[: batcher.max_rows]]
            if not batcher.sizes_mix:
                batch = list(next(itertools.groupby(batch, self._sizes.__getitem__))[1])
            expires_at = queue[0][1] + batcher.delay_s
            if len(batch) > preferred[0] and not (batcher.delay_s and now >= expires_at):
                del batch[preferred[bisect_right(preferred, len(batch)) - 1] :]
            elif len(queue) == len(batch) < preferred[0] and now < expires_at:
                if stage.wakes_at != expires_at:
                    stage.wakes_at = expires_at
                    heapq.heappush(self._events, (expires_at, next(self._numbers), position, []))
                return
            del queue[: len(batch)]
            stage.idle_instances -= 1
            slowdown = self._speed.slowdown_at(now) * next(self._jitters)
            seconds = stage.batch_s[sum(map(stage.parts.__getitem__, batch))] * slowdown
            heapq.heappush(self._events, (now + seconds, next(self._numbers), position, batch))
