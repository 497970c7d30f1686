"""Triton's dynamic batcher, or a chain of them, on requests of one row, in simulated time.

The batcher does not wait for a free instance. It forms up to two batches ahead for each, and the last of
them may still grow. With a queue delay, it sleeps through arrivals until they could fill a preferred size,
so a request can miss a batch that had room for it.
"""

import heapq
import itertools
import math
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from control_plane.tuning.simulation.costs import BatchCost, Speed

_BATCHES_AHEAD = 2
_MAX_SLEEP_S = 0.5

Waiting = tuple[int, float, int]  # level, arrival, request
# Sizes are counted in parts of the mean one, so that a table of costs stays small.
_PARTS_PER_REQUEST = 16


@dataclass(frozen=True)
class Batcher:
    """The settings that decide a batch."""

    max_rows: int
    preferred_rows: tuple[int, ...]  # ascending
    delay_s: float
    instances: int
    sizes_mix: bool = True  # otherwise the first request of another size closes a batch


class DynamicBatcher:
    def __init__(self, settings: Batcher, sizes: Sequence[int], *, has_levels: bool) -> None:
        self.idle_instances = settings.instances
        self.wakes_at = math.inf
        self._settings, self._sizes, self._has_levels = settings, sizes, has_levels
        self._preferred = settings.preferred_rows or (settings.max_rows,)
        self._queue: list[Waiting] = []
        self._formed: deque[list[Waiting]] = deque()
        self._growing: list[Waiting] = []  # the last that was formed, unless it is closed
        self._awaited_rows = 0
        self._looked_at = 0.0

    def add(self, request: Waiting) -> None:
        now = request[1]
        insort(self._queue, request)
        if len(self._queue) >= self._awaited_rows or not self._settings.sizes_mix:
            self.form(now)
        elif self.wakes_at == math.inf:
            self.wakes_at = now + _MAX_SLEEP_S - (now - self._looked_at) % _MAX_SLEEP_S

    def form(self, now: float) -> None:
        """Moves what it can from the queue into batches."""
        self.wakes_at, self._looked_at = math.inf, now
        # With priority levels it forms none ahead, so that an urgent arrival can still go first.
        room = self.idle_instances if self._has_levels else _BATCHES_AHEAD * self._settings.instances
        while self._queue and len(self._formed) < room and self.wakes_at == math.inf:
            rows, closes = self._next_rows(now)
            if rows and not self._growing:
                self._formed.append(self._growing)
            self._growing += self._queue[:rows]
            del self._queue[:rows]
            if closes:
                self._close()

    def start(self, now: float) -> list[int]:
        """The requests that an idle instance begins, if there are any."""
        if self._has_levels:
            self.form(now)
        if not (self.idle_instances and self._formed):
            return []
        batch = self._formed.popleft()
        while self._formed and self._merges(batch, self._formed[0], now):
            batch = batch + self._formed.popleft()
        self.idle_instances -= 1
        if self._growing and not self._formed:
            self._close()
        self.form(now)
        return [index for _, _, index in batch]

    def _close(self) -> None:
        self._growing, self._awaited_rows = [], 0

    def _next_rows(self, now: float) -> tuple[int, bool]:
        """How many join the growing batch, and whether that closes it."""
        queue, preferred, delay_s = self._queue, self._preferred, self._settings.delay_s
        held, fitting = len(self._growing), self._fitting_rows()
        expires_at = queue[0][1] + delay_s
        is_overdue = bool(delay_s) and now >= expires_at
        reached = bisect_right(preferred, held + fitting)
        if reached and preferred[reached - 1] > held and not is_overdue:
            return preferred[reached - 1] - held, not delay_s
        if held >= preferred[-1] and not is_overdue:
            # With a delay, a batch of the preferred size stays open, and the request that closes it joins it.
            return min(fitting, 1), True
        if fitting < len(queue) or held + fitting >= preferred[-1]:
            return fitting, True
        if is_overdue or not delay_s:
            return fitting, False
        self._awaited_rows = preferred[reached] - held
        if held and held not in preferred:
            return fitting, False
        self.wakes_at = expires_at
        return 0, False

    def _fitting_rows(self) -> int:
        rows = min(len(self._queue), self._settings.max_rows - len(self._growing))
        if self._settings.sizes_mix:
            return rows
        size = self._sizes[(self._growing or self._queue)[0][2]]
        return next((place for place in range(rows) if self._sizes[self._queue[place][2]] != size), rows)

    def _merges(self, batch: list[Waiting], behind: list[Waiting], now: float) -> bool:
        """An instance also takes the batches behind whose delay has run out, whatever size is preferred."""
        settings = self._settings
        return (
            0 < settings.delay_s < now - behind[0][1]
            and len(batch) + len(behind) <= settings.max_rows
            and (settings.sizes_mix or self._sizes[batch[0][2]] == self._sizes[behind[0][2]])
        )


class _Stage:
    def __init__(
        self, settings: Batcher, cost: BatchCost, sizes: NDArray[np.int64], *, has_levels: bool
    ) -> None:
        parts = np.rint(sizes * (_PARTS_PER_REQUEST / cost.mean_size)).astype(np.int64).clip(min=1)
        max_parts = min(settings.max_rows * int(parts.max(initial=1)), int(parts.sum()))
        self.batcher = DynamicBatcher(settings, sizes.tolist(), has_levels=has_levels)
        self.parts: list[int] = parts.tolist()
        self.batch_s = cost.rows.table(1 << max_parts.bit_length(), _PARTS_PER_REQUEST)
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

    def add_together(self, indices: Sequence[int], now: float) -> None:
        """As one call, so that an idle instance does not begin with the first alone."""
        for index in indices:
            self._stages[0].batcher.add((self._levels[index], now, index))
        self._start_batches(0, now)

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
