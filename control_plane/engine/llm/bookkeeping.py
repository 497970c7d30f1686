"""What the engine keeps track of beside its steps."""

import time
from collections import defaultdict
from collections.abc import Iterable

from control_plane.engine.llm.sequence import Listener, StepRecord
from control_plane.model_contract.hints import LEASE_S, Adjustment
from control_plane.scheduling.steps.scheduler import StepScheduler
from control_plane.scheduling.steps.step import Request, Step


class Steering:
    """Keeps the gateway's last adjustment in force until its lease ends."""

    def __init__(self, scheduler: StepScheduler, requests: Iterable[Request]) -> None:
        """`requests` is a live view of the engine's."""
        self._scheduler, self._requests = scheduler, requests
        self._adjustment = self._in_force = Adjustment()
        self._lease_ends_at = self._rests_until = 0.0

    def adjust(self, adjustment: Adjustment) -> None:
        self._lease_ends_at, self._adjustment = time.perf_counter() + LEASE_S, adjustment

    def enforce(self, now: float) -> float:
        """Sets the scheduler's limits, and returns how much longer the engine must rest."""
        if not self._lease_ends_at:
            return 0.0
        self._in_force = in_force = self._adjustment if now < self._lease_ends_at else Adjustment()
        self._scheduler.adjust(in_force.step_token_budget, in_force.max_running_requests)
        # An urgent arrival ends a rest.
        return max(0.0, self._rests_until - now) if in_force.rest_s(self._requests, 1) else 0.0

    def stepped(self, started_at: float, seconds: float) -> None:
        self._rests_until = started_at + seconds + self._in_force.rest_s(self._requests, seconds)


class Stats:
    """The counters of `LLM_METRICS`, and the record of the step that is running."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self._record: StepRecord = []

    def begin_step(self, step: Step, listeners: Iterable[Listener]) -> None:
        self._record = [self.totals["steps_total"], 0.0, *step.shape]
        for listener in listeners:
            if listener.steps is not None:
                listener.steps.append(self._record)

    def time_step(self, seconds: float) -> None:
        """A request that ends in a step reports it as far as it has got."""
        self._record[1] = seconds

    def end_step(self, step: Step, seconds: float, token_budget: int) -> None:
        self.time_step(seconds)
        self.totals["steps_total"] += 1
        self.totals["full_steps_total"] += step.tokens >= token_budget
        self.totals["step_seconds_total"] += seconds
        self.totals["step_requests_total"] += len(step)
        self.totals["step_tokens_total"] += step.tokens
