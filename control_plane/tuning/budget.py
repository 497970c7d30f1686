"""What one model's tuning may take: so much time, or so many live trials."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from control_plane.errors import HeadwayError, brief
from control_plane.spec.units import format_duration, parse_duration_s

DEFAULT_BUDGET_S = 240.0
MIN_BUDGET_S = 10.0
MAX_TRIALS = 1000
# Of a budget in time, the share that a tune's trial takes.
TRIAL_SHARE = 1 / 8


@dataclass(frozen=True)
class BudgetLimit:
    """With `trials` there is no deadline, and `total_s` only sizes the profile, simulations and trials."""

    total_s: float = DEFAULT_BUDGET_S
    trials: int | None = None

    @classmethod
    def parse(cls, written: str) -> Self:
        if "trial" not in written.lower():
            if not MIN_BUDGET_S <= (total_s := parse_duration_s(written)) < math.inf:
                raise ValueError(f"give at least {MIN_BUDGET_S:g}s, to load and measure a model")
            return cls(total_s)
        match = re.fullmatch(r"([0-9]{1,9}) *trials?(?: +of +(.+))?", written.strip().lower())
        if not match:
            raise ValueError(f"{brief(written)} should be like '12 trials' or '12 trials of 10s'")
        trial_s = parse_duration_s(match[2]) if match[2] else TRIAL_SHARE * DEFAULT_BUDGET_S
        if not (0 < int(match[1]) <= MAX_TRIALS and 1 <= trial_s <= 3600):
            raise ValueError(f"give from 1 to {MAX_TRIALS:,} trials, of 1s to 1h")
        return cls(trial_s / TRIAL_SHARE, int(match[1]))

    def times(self, factor: float) -> "BudgetLimit":
        if self.trials:
            return BudgetLimit(self.total_s, max(1, round(factor * self.trials)))
        return BudgetLimit(factor * self.total_s)

    def __str__(self) -> str:
        return (
            f"{self.trials} trial{'s' * (self.trials > 1)}" if self.trials else format_duration(self.total_s)
        )


UNLIMITED = BudgetLimit(math.inf)


class OutOfTime(HeadwayError):
    pass


class Budget:
    def __init__(self, model: str, limit: BudgetLimit, clock: Callable[[], float] = time.monotonic) -> None:
        self.total_s, self.trials = limit.total_s, limit.trials
        self._model, self._limit = model, limit
        self._clock = clock
        self._started_at = clock()

    @property
    def spent_s(self) -> float:
        return self._clock() - self._started_at

    @property
    def left_s(self) -> float:
        return math.inf if self.trials else self.total_s - self.spent_s

    @contextmanager
    def paused(self) -> Iterator[None]:
        began_at = self._clock()
        try:
            yield
        finally:
            self._started_at += self._clock() - began_at

    def exhausted(self, stage: str) -> OutOfTime:
        return OutOfTime(
            f"the budget of {self._limit} ran out before '{self._model}' {stage}: raise --budget"
        )
