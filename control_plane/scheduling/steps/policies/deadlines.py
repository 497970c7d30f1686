"""The published policies that put off a decode until it is nearly due."""

import math

from control_plane.scheduling.online_fit import blend
from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.pool import Pool, by_rank
from control_plane.scheduling.steps.step import Request, Step


class Fair(Policy):
    """FairBatching, arXiv 2510.14392: a step may last as long as the least slack of a decode."""

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        prompts = sorted(pool.prefilling + batch.next_waiting(), key=by_rank)
        due_at = {
            each: each.arrived_at + each.urgency.ttft_s + each.generated * each.urgency.tpot_s
            for each in pool.decoding
        }
        decodes = sorted(due_at, key=due_at.__getitem__)
        tpot_s = min([each.urgency.tpot_s for each in decodes + prompts])
        batch.limit_s = max(due_at[decodes[0]] - now if decodes else 0, tpot_s)
        soon = now + batch.limit_s + tpot_s
        urgent = len([each for each in decodes if due_at[each] <= soon])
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
        for each in pool.decoding:
            can_wait = soon < each.last_token_at + each.urgency.tpot_s < math.inf
            (others if can_wait else critical).append(each)
        batch.decodes(critical)
        batch.prompts(pool.prefilling + batch.next_waiting())
        batch.decodes(others)

    def rank(self, request: Request) -> tuple[float, ...]:
        return request.urgency.priority, request.prompt_tokens

    def stepped(self, step: Step, seconds: float) -> None:
        self._step_s = blend(self._step_s, seconds)
