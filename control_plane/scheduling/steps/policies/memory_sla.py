"""After arXiv 2503.05248: the cap on running requests follows memory and the time of a step."""

import math

from control_plane.scheduling.online_fit import blend
from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.policies.plain import Sarathi
from control_plane.scheduling.steps.pool import Pool
from control_plane.scheduling.steps.step import Request, Step, StepLimits

_MEMORY_SHARE = 0.95
# The paper's α, δ and ε, for which it gives no values.
_WIDTH, _STRIDE, _TOLERANCE = 8, 2, 0.05


class MemorySla(Sarathi):
    def __init__(self, limits: StepLimits) -> None:
        super().__init__(limits)
        self._low, self._high = 1.0, float(limits.max_running)
        self._step_s = self._members = 0.0
        self._target_s = math.inf

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        ledger = batch.ledger
        by_memory = _MEMORY_SHARE * ledger.capacity_tokens * ledger.owners / max(ledger.used_tokens, 1)
        batch.max_running = max(1, int(min(by_memory, (self._low + self._high) / 2, batch.max_running)))
        super().fill(batch, pool, now)

    def arrived(self, request: Request) -> None:
        self._target_s = min(self._target_s, request.urgency.tpot_s)

    def stepped(self, step: Step, seconds: float) -> None:
        self._step_s, self._members = blend(self._step_s, seconds), blend(self._members, len(step))
        low, high, members = self._low, self._high, self._members
        if self._step_s > self._target_s * (1 + _TOLERANCE):
            low, high = low - _STRIDE, max(members, low + _WIDTH)
        elif self._step_s < self._target_s * (1 - _TOLERANCE):
            low, high = min(members, high - _WIDTH), high + _STRIDE
        else:
            low, high = members - _WIDTH / 2, members + _WIDTH / 2
        self._low, self._high = max(low, 1), min(high, self.limits.max_running)
