"""Headway's own policy. It counts in seconds, by the timer's prediction, against each request's own targets.

- Prompts go by deadline. When not all can be on time, the longest are set aside, which misses the fewest.
- A request that has missed gets only the time that no other needs, and a small share so that it ends.
- Of best-effort prompts the short go first, until a long one has waited in proportion to its length.
- A step lasts as long as the streams can spare. Those that are ahead of their TPOT sit it out.
- No stream waits longer than a few TPOTs for its next token.
"""

import heapq
import math
from itertools import compress
from operator import not_

from control_plane.scheduling.shares import earned
from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.pool import Pool, by_rank
from control_plane.scheduling.steps.step import Request
from control_plane.scheduling.steps.timer import STEP_SHARE_OF_TTFT

MAX_GAP_TPOTS = 4
# Of each target, the rest covers transport and the timer's error.
_AIM = 0.96
# Past this share of a TPOT for the decodes alone, another stream would make them all miss.
_MAX_DECODE_SHARE = 0.9
_MAX_STRETCH = 0.75
_PROMPTS_WEIGHED = 32
# A request with no TTFT would otherwise wait for ever behind those that have one.
_WAIT_WITHOUT_TARGET_S = 10.0
# A best-effort prompt of this length ranks by its TTFT, and others in proportion.
_USUAL_PROMPT_TOKENS = 128


class Headway(Policy):
    _credit_tokens = 0.0  # what the requests that have missed are owed
    _aged: Request | None = None

    def rank(self, request: Request) -> tuple[float, ...]:
        urgency = request.urgency
        wait_s = urgency.ttft_s if urgency.ttft_s < math.inf else _WAIT_WITHOUT_TARGET_S
        if urgency.best_effort:
            wait_s *= request.uncomputed / _USUAL_PROMPT_TOKENS
        return request.missed, urgency.priority, request.arrived_at + wait_s

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        if not (pool.prefilling or pool.waiting) or batch.is_full:
            batch.decodes(pool.decoding)
            return
        streams = pool.decoding
        decoding_s = batch.predicted_s() + batch.timer.decodes_s(streams)
        tpot_s = _tightest_tpot_s(streams, batch.timer.predict_s((1, 0, 0, 0)), now)
        if decoding_s > _MAX_DECODE_SHARE * tpot_s:
            batch.max_running = 0
        due_at = _tokens_due_at(streams, decoding_s)
        batch.limit_s = max(min(due_at, default=math.inf) - now, 1.001 * decoding_s)
        stretch = 1 / (1 - min(decoding_s / tpot_s, _MAX_STRETCH))
        timely, rest = self._split_by_deadline(batch, pool, now, stretch)
        # Only those that could not wait for the step after this one need a place in it.
        soon = now + batch.limit_s + min(tpot_s, batch.limit_s)
        ahead, due = _partition(streams, [soon < at < math.inf for at in due_at])
        batch.decodes(due)

        aged, tokens_left = self._aged_among(pool), batch.tokens_left
        batch.prompts(aged + timely)
        if rest and not aged:
            self._credit_tokens += earned(tokens_left - batch.tokens_left)
        batch.decodes(ahead)
        # No other may take the KV that the aged one is waiting for.
        admits = all(prompt.reserved for prompt in aged)
        if rest := [prompt for prompt in rest if prompt not in aged and (admits or prompt.reserved)]:
            # An arrival that can still be on time must not wait long for these.
            spare_s = max(STEP_SHARE_OF_TTFT * rest[0].urgency.ttft_s, 2 * decoding_s)
            batch.limit_s = min(batch.limit_s, spare_s)
            batch.prompts(rest)

    def _split_by_deadline(
        self, batch: Batch, pool: Pool, now: float, stretch: float
    ) -> tuple[list[Request], list[Request]]:
        """The prompts that can all be on time, and the others. This is Moore and Hodgson's rule.

        `stretch` is how much longer they take for sharing their steps with the streams.
        """
        prompts, tokens = pool.prefilling.copy(), 0
        for request in pool.waiting[:_PROMPTS_WEIGHED]:
            # One without a deadline matters only if the step has room for it.
            if tokens >= batch.tokens_left and request.urgency.best_effort:
                break
            prompts.append(request)
            tokens += request.uncomputed
            if request.missed and tokens >= batch.tokens_left:
                break
        kept: list[tuple[float, int, Request]] = []
        ends_at = begins_at = now + batch.predicted_s()
        for request in sorted(prompts, key=by_rank):
            if request.missed:
                break
            seconds, due_at = batch.timer.prefill_s(request), _prompt_due_at(request)
            if begins_at + seconds > due_at:
                request.missed = True
                pool.rerank(request, self.rank(request))
                continue
            heapq.heappush(kept, (-stretch * seconds, request.number, request))
            if (ends_at := ends_at + stretch * seconds) > due_at:
                ends_at += heapq.heappop(kept)[0]
        timely = {request for _, _, request in kept}
        prompts.sort(key=by_rank)
        return _partition(prompts, [prompt in timely for prompt in prompts])

    def _aged_among(self, pool: Pool) -> list[Request]:
        """The oldest prompt that has missed goes first, once its share has paid for it."""
        if self._aged and not pool.has_prompt(self._aged):
            self._aged = None
        if not self._aged and self._credit_tokens:
            begun_or_next = *pool.prefilling, pool.first_waiting_from((True,))
            missed = [prompt for prompt in begun_or_next if prompt and prompt.missed]
            oldest = min(missed, key=by_rank, default=None)
            if not oldest or self._credit_tokens >= oldest.uncomputed:
                self._aged, self._credit_tokens = oldest, 0.0
        return [self._aged] if self._aged else []


def _partition(requests: list[Request], chosen: list[bool]) -> tuple[list[Request], list[Request]]:
    return list(compress(requests, chosen)), list(compress(requests, map(not_, chosen)))


def _tightest_tpot_s(streams: list[Request], quickest_step_s: float, now: float) -> float:
    """Of those that can still meet theirs. The others are marked."""
    tightest_s = math.inf
    for stream in streams:
        if (tpot_s := stream.urgency.tpot_s) < tightest_s and not stream.missed:
            left_s = (stream.max_output_tokens - stream.generated) * quickest_step_s
            stream.missed = now + left_s > _answer_due_at(stream)
            tightest_s = tightest_s if stream.missed else tpot_s
    return tightest_s


def _prompt_due_at(request: Request) -> float:
    if request.urgency.best_effort or request.promoted_until:
        return math.inf
    if request.generated:
        return _answer_due_at(request)
    return request.arrived_at + _AIM * request.urgency.ttft_s


def _answer_due_at(request: Request) -> float:
    return request.first_token_at + (request.max_output_tokens - 1) * request.urgency.tpot_s


def _tokens_due_at(streams: list[Request], decoding_s: float) -> list[float]:
    due_at = []
    for stream in streams:
        tpot_s = _AIM * stream.urgency.tpot_s
        gap_ends_at = stream.last_token_at + MAX_GAP_TPOTS * tpot_s
        if stream.missed:
            # On a model that is far too slow for the target, prompts still get half the time.
            due_at.append(max(gap_ends_at, stream.last_token_at + 2 * decoding_s))
        else:
            on_pace_at = stream.first_token_at + stream.generated * tpot_s
            due_at.append(on_pace_at if on_pace_at < gap_ends_at else gap_ends_at)
    return due_at
