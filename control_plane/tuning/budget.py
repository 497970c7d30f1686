"""The time that one model's tuning may take."""

import time

from control_plane.errors import HeadwayError
from control_plane.spec.units import format_duration


class Budget:
    def __init__(self, total_s: float) -> None:
        self.total_s = total_s
        self._started_at = time.monotonic()

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def left_s(self) -> float:
        return self.total_s - self.spent_s

    def exhausted(self, model: str, stage: str) -> HeadwayError:
        return HeadwayError(
            f"the budget of {format_duration(self.total_s)} ran out before '{model}' {stage}: raise --budget"
        )
