"""The published policies that Headway's own is compared with."""

import math
from collections import Counter

from control_plane.scheduling.online_fit import blend
from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.pool import Pool, by_rank
from control_plane.scheduling.steps.step import Request, Step, StepLimits

_MEMORY_SHARE = 0.95
# `MemorySla`'s α, δ and ε, for which its paper gives no values.
_WIDTH, _STRIDE, _TOLERANCE = 8, 2, 0.05
_SEGMENT_TOKENS = 50
_SURVIVAL_MARGIN, _MAX_SURVIVAL = 0.05, 0.99
# In WAIT's paper arrivals never pause. Here all goes once a request has waited this share of its target.
_FLUSH_SHARE = 0.25
_MAX_HOLD_S = 0.25


class Static(Policy):
    """Forms a batch, and runs it until every member is done."""

    reserves_answers, cuts_prompts = True, False
    _forming = True

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        prompts = batch.next_prompts() if self._forming or not pool.running else pool.prefilling.copy()
        self._forming = bool(batch.prompts(prompts, whole=True))
        if not self._forming:
            batch.decodes(pool.decoding)

    def is_steady(self, pool: Pool) -> bool:
        return bool(pool.decoding)


class Sarathi(Policy):
    """Sarathi-Serve: all decodes, then begun prompts, then new ones, cut to a token budget."""

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        batch.decodes(pool.decoding)
        batch.prompts(batch.next_prompts(), whole=not self.cuts_prompts)


class Orca(Sarathi):
    """Advances every running request, then admits whole prompts."""

    reserves_answers, cuts_prompts = True, False


class Vllm(Policy):
    """The original vLLM: a step of prompts alone whenever one fits, else one of decodes."""

    cuts_prompts = False

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        if not batch.prompts(batch.next_prompts(), whole=True):
            batch.decodes(pool.decoding)


class MemorySla(Sarathi):
    """After arXiv 2503.05248: the cap on running requests follows memory and the time of a step."""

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


class Fair(Policy):
    """FairBatching, arXiv 2510.14392: a step may last as long as the least slack of a decode."""

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        prompts = sorted(batch.next_prompts(), key=by_rank)
        due_at = {
            stream: stream.first_token_due_at + stream.generated * stream.urgency.tpot_s
            for stream in pool.decoding
        }
        decodes = sorted(due_at, key=due_at.__getitem__)
        tpot_s = min([request.urgency.tpot_s for request in decodes + prompts])
        batch.limit_s = max(due_at[decodes[0]] - now if decodes else 0, tpot_s)
        soon = now + batch.limit_s + tpot_s
        urgent = len([request for request in decodes if due_at[request] <= soon])
        batch.decodes(decodes[:urgent])
        batch.prompts(prompts)
        batch.decodes(decodes[urgent:])

    def rank(self, request: Request) -> tuple[float, ...]:
        return (request.first_token_due_at,)


class Slai(Policy):
    """SLAI, arXiv 2508.01002: decodes that are due, begun prompts, the shortest new ones, the rest."""

    _STEPS_AHEAD, _STEPS_AHEAD_WHEN_FULL, _FULL = 5, 10, 0.96
    _step_s = 0.0

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        is_full = batch.ledger.used_tokens >= self._FULL * self.limits.kv_tokens
        soon = now + self._step_s * (self._STEPS_AHEAD_WHEN_FULL if is_full else self._STEPS_AHEAD)
        critical: list[Request] = []
        others: list[Request] = []
        for request in pool.decoding:
            can_wait = soon < request.last_token_at + request.urgency.tpot_s < math.inf
            (others if can_wait else critical).append(request)
        batch.decodes(critical)
        batch.prompts(batch.next_prompts())
        batch.decodes(others)

    def rank(self, request: Request) -> tuple[float, ...]:
        return request.urgency.priority, request.prompt_tokens

    def stepped(self, step: Step, seconds: float) -> None:
        self._step_s = blend(self._step_s, seconds)


class NestedWait(Policy):
    """Nested WAIT, arXiv 2504.11320: a segment of decode positions runs once enough wait to enter it."""

    def __init__(self, limits: StepLimits) -> None:
        super().__init__(limits)
        self._reached: Counter[int] = Counter()  # answers, by the segments that they entered
        self._step_s = self._gap_s = self._arrived_at = 0.0

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        prompts = batch.next_prompts()
        flush_at = min(map(_flush_at, pool.decoding + prompts))
        if now >= flush_at:
            batch.decodes(pool.decoding)
            batch.prompts(prompts)
            return
        # The fluid model's rule: a step may last no longer than a threshold's worth takes to arrive.
        first = min(max(1.0, self._step_s / self._gap_s) if self._gap_s else 1.0, self.limits.max_running)
        if len(pool.prefilling) + len(pool.waiting) >= int(first):
            entering = Counter(request.generated for request in pool.decoding)
            segments, threshold = 1, first * self._survival(0)
            while entering[segments * _SEGMENT_TOKENS] >= max(1, int(threshold)):
                segments, threshold = segments + 1, threshold * self._survival(segments)
            end = segments * _SEGMENT_TOKENS
            batch.decodes([stream for stream in pool.decoding if stream.generated < end])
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
