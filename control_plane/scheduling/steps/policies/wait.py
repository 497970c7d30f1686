"""Nested WAIT, arXiv 2504.11320: a segment of decode positions runs once enough wait to enter it."""

import math
from collections import Counter

from control_plane.scheduling.online_fit import blend
from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.pool import Pool
from control_plane.scheduling.steps.step import Request, Step, StepLimits

_SEGMENT_TOKENS = 50
_SURVIVAL_MARGIN, _MAX_SURVIVAL = 0.05, 0.99
# The paper's arrivals never pause. Here all goes once a request has waited this share of its target.
_FLUSH_SHARE = 0.25
_MAX_HOLD_S = 0.25


class NestedWait(Policy):
    def __init__(self, limits: StepLimits) -> None:
        super().__init__(limits)
        self._reached: Counter[int] = Counter()  # answers, by the segments that they entered
        self._step_s = self._gap_s = self._arrived_at = 0.0

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        prompts = pool.prefilling + batch.next_waiting()
        flush_at = min(map(_flush_at, pool.decoding + prompts))
        if now >= flush_at:
            batch.decodes(pool.decoding)
            batch.prompts(prompts)
            return
        # The fluid model's rule: a step may last no longer than a threshold's worth takes to arrive.
        first = min(max(1.0, self._step_s / self._gap_s) if self._gap_s else 1.0, self.limits.max_running)
        if len(pool.prefilling) + len(pool.waiting) >= int(first):
            entering = Counter(each.generated for each in pool.decoding)
            segments, threshold = 1, first * self._survival(0)
            while entering[segments * _SEGMENT_TOKENS] >= max(1, int(threshold)):
                segments, threshold = segments + 1, threshold * self._survival(segments)
            batch.decodes([each for each in pool.decoding if each.generated < segments * _SEGMENT_TOKENS])
            batch.prompts(prompts[: math.ceil(first)])
        batch.step.retry_at = min(batch.step.retry_at, flush_at)

    def is_steady(self, pool: Pool) -> bool:
        return False

    def arrived(self, request: Request) -> None:
        if self._arrived_at:
            self._gap_s = blend(self._gap_s, max(request.arrived_at - self._arrived_at, 1e-6))
        self._arrived_at = request.arrived_at

    def stepped(self, step: Step, seconds: float) -> None:
        self._step_s = blend(self._step_s, seconds)

    def ended(self, request: Request) -> None:
        self._reached.update(range(request.generated // _SEGMENT_TOKENS + 1))

    def _survival(self, segment: int) -> float:
        share = self._reached[segment + 1] / self._reached[segment] if self._reached[segment] else 1.0
        return min(share + _SURVIVAL_MARGIN, _MAX_SURVIVAL)


def _flush_at(request: Request) -> float:
    if request.generated:
        return request.last_token_at + min(_FLUSH_SHARE * request.urgency.tpot_s, _MAX_HOLD_S)
    return request.arrived_at + min(_FLUSH_SHARE * request.urgency.ttft_s, _MAX_HOLD_S)
