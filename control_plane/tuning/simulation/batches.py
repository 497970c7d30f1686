"""A model behind Triton's dynamic batcher, or a chain of them, against a cost model, in simulated time."""

import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from control_plane.tuning.simulation.costs import BatchCost
from control_plane.tuning.simulation.dynamic_batcher import Batcher, DynamicBatcher
from control_plane.tuning.simulation.speed import Speed

# Sizes are counted in parts of the mean one, so that a table of costs stays small.
_PARTS_OF_A_REQUEST = 16


class _Stage:
    def __init__(
        self, settings: Batcher, cost: BatchCost, sizes: NDArray[np.int64], *, has_levels: bool
    ) -> None:
        parts = np.rint(sizes * (_PARTS_OF_A_REQUEST / cost.mean_size)).astype(np.int64).clip(min=1)
        max_parts = min(settings.max_rows * int(parts.max(initial=1)), int(parts.sum()))
        self.batcher = DynamicBatcher(settings, sizes.tolist(), has_levels=has_levels)
        self.parts: list[int] = parts.tolist()
        self.batch_s = cost.rows.table(1 << max_parts.bit_length(), _PARTS_OF_A_REQUEST)
        self.alarm_at = math.inf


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
        self._stages = [_Stage(settings, cost, sizes, has_levels=bool(levels)) for settings, cost in stages]
        self._levels = levels or [0] * len(sizes)
        self._speed, self._transport_s = speed, transport_s
        # The ends of batches, and with no requests, of a batcher's sleep.
        self._events: list[tuple[float, int, int, list[int]]] = []
        self._answers: list[tuple[float, list[int]]] = []
        self._numbers, self._jitters = itertools.count(), itertools.cycle(speed.jitters())

    def add(self, index: int, now: float) -> None:
        self._enqueue(0, index, now)

    def next_answers_at(self, until: float) -> float:
        events, answers = self._events, self._answers
        while events and events[0][0] <= (min(until, answers[0][0]) if answers else until):
            now, _, position, batch = heapq.heappop(events)
            batcher = self._stages[position].batcher
            batcher.idle_instances += bool(batch)
            if now >= batcher.wakes_at:
                batcher.form(now)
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
        self._stages[position].batcher.add((self._levels[index], now, index))
        self._start_batches(position, now)

    def _start_batches(self, position: int, now: float) -> None:
        stage = self._stages[position]
        batcher = stage.batcher
        while batcher.idle_instances and (batch := batcher.start(now)):
            slowdown = self._speed.slowdown_at(now) * next(self._jitters)
            seconds = stage.batch_s[sum(map(stage.parts.__getitem__, batch))] * slowdown
            heapq.heappush(self._events, (now + seconds, next(self._numbers), position, batch))
        if stage.alarm_at != batcher.wakes_at < math.inf:
            stage.alarm_at = batcher.wakes_at
            heapq.heappush(self._events, (stage.alarm_at, next(self._numbers), position, []))
