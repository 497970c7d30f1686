"""The time that one model's tuning may take."""

import time
from collections.abc import Callable

from control_plane.errors import HeadwayError
from control_plane.spec.units import format_duration


class OutOfTime(HeadwayError):
    pass


class Budget:
    def __init__(self, model: str, total_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.total_s = total_s
        self._model = model
        self._clock = clock
        self._started_at = clock()

    @property
    def spent_s(self) -> float:
        return self._clock() - self._started_at

    @property
    def left_s(self) -> float:
        return self.total_s - self.spent_s

    def exhausted(self, stage: str) -> OutOfTime:
        total = format_duration(self.total_s)
        return OutOfTime(f"the budget of {total} ran out before '{self._model}' {stage}: raise --budget")
