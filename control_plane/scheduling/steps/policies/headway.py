"""Headway's own policy. It counts in seconds, by the timer's prediction, against each request's own targets.

- Prompts go by deadline. When not all can be on time, the longest are set aside, which misses the fewest.
- A step lasts as long as the streams can spare. Those that are ahead of their TPOT sit it out.
- A TPOT is a mean, so a stream can fall behind and catch up, unless it ends first. Prompts borrow that time
  when it saves more of them than it is expected to lose of the streams.
- A request that has missed gets only the time that no other needs, until it has waited many TTFTs.
- Of best-effort prompts the short go first, until a long one has waited in proportion to its length.
- No stream waits longer than a few TPOTs for its next token.
"""

import math

from control_plane.scheduling.online_fit import blend
from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.lengths import AnswerLengths
from control_plane.scheduling.steps.policies.outlook import Outlook, partition, prompt_due_at
from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.pool import Pool, by_rank
from control_plane.scheduling.steps.step import Request, StepLimits
from control_plane.scheduling.steps.timer import STEP_SHARE_OF_TTFT

MAX_WAIT_TTFTS = 20
# Past this share of a TPOT for the decodes alone, another stream would make them all miss.
_MAX_DECODE_SHARE = 0.9
# Later prompts wait while the streams catch up, so borrowing costs more than the streams that it loses.
_COST_OF_BORROWING = 2
# What adds less than this to a step of decodes is always let in.
_CHEAP_SHARE = 0.2
_PROMPTS_WEIGHED = 32
# A request with no TTFT would otherwise wait for ever behind those that have one.
_WAIT_WITHOUT_TARGET_S = 10.0


class Headway(Policy):
    def __init__(self, limits: StepLimits) -> None:
        super().__init__(limits)
        self._lengths = AnswerLengths()
        self._usual_prompt_tokens = 0.0

    def rank(self, request: Request) -> tuple[float, ...]:
        wait_s = _ttft_s(request)
        if request.missed:
            wait_s *= MAX_WAIT_TTFTS
        elif request.urgency.best_effort and self._usual_prompt_tokens:
            wait_s *= request.uncomputed / self._usual_prompt_tokens
        return request.missed, request.urgency.priority, request.arrived_at + wait_s

    def arrived(self, request: Request) -> None:
        self._usual_prompt_tokens = blend(self._usual_prompt_tokens, request.uncomputed)

    def ended(self, request: Request) -> None:
        if request.generated:
            self._lengths.add(request.generated)

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        streams = pool.decoding
        if not (pool.prefilling or pool.waiting) or batch.is_full:
            batch.decodes(streams)
            return
        tpot_s = self._tightest_tpot_s(streams, batch.timer.predict_s((1, 0, 0, 0)), now)
        prompts, costs_s = self._weigh_prompts(batch, pool, now)
        outlook = Outlook(batch, streams, tpot_s, costs_s, now)
        if outlook.decoding_s > _MAX_DECODE_SHARE * tpot_s:
            batch.max_running = 0

        pace = steady = outlook.steady()
        if len(on_time := outlook.on_time(steady, outlook.doubt)) < len(costs_s):
            hurried, doubt = outlook.hurried(), 1.0
            if not (saved := outlook.on_time(hurried)):
                # None is likely to be on time, so one that may be takes the place of no other.
                saved = outlook.on_time(hurried, doubt := outlook.luck)
            until = now + hurried.takes_s(sum(costs_s[prompt] for prompt in costs_s if prompt in saved))
            lost = self._streams_lost(streams, until, outlook.decoding_s)
            borrows = len(saved) - len(on_time) > _COST_OF_BORROWING * lost
            pace, on_time = (hurried, saved) if borrows else (steady, outlook.on_time(steady, doubt))

        batch.limit_s = pace.first_s
        batch.decodes(pace.due)
        owed = [prompt for prompt in prompts if prompt.promoted_until] or _overdue(pool, now)
        prompts = [prompt for prompt in prompts if prompt not in owed]
        timely, rest = partition(prompts, [prompt in on_time for prompt in prompts])
        batch.prompts(owed + timely, lambda prompt: (prompt_due_at(prompt) - now) / outlook.doubt)
        # What can wait must not hold up an arrival, nor use time that was only borrowed.
        spare_s = max(
            STEP_SHARE_OF_TTFT * (owed or prompts)[0].urgency.ttft_s, (1 + _CHEAP_SHARE) * outlook.decoding_s
        )
        batch.limit_s = min(batch.limit_s, spare_s)
        batch.decodes(pace.ahead)
        batch.limit_s = min(batch.limit_s, steady.first_s)
        # No other may take the KV that one whose turn has come is waiting for.
        admits = all(prompt.reserved for prompt in owed)
        batch.prompts([prompt for prompt in rest if admits or prompt.reserved])

    def _weigh_prompts(
        self, batch: Batch, pool: Pool, now: float
    ) -> tuple[list[Request], dict[Request, float]]:
        """The next prompts by rank, and the seconds of each that can be on time. The others are marked."""
        prompts, tokens, timer = pool.prefilling.copy(), 0, batch.timer
        for request in pool.waiting[:_PROMPTS_WEIGHED]:
            # One without a deadline matters only if the step has room for it.
            if tokens >= batch.tokens_left and request.urgency.best_effort:
                break
            prompts.append(request)
            tokens += request.uncomputed
            if request.missed and tokens >= batch.tokens_left:
                break
        costs_s, begins_at = {}, now + timer.beside_prompts_s(batch.step.shape)
        for request in sorted(prompts, key=by_rank):
            if request.missed:
                continue
            seconds = timer.prefill_s(request, batch.token_budget)
            # It is given up only if it would be late even were the timer to err in its favour.
            if begins_at + seconds / (1 + 2 * timer.error) > prompt_due_at(request):
                request.missed = True
                pool.rerank(request, self.rank(request))
            else:
                costs_s[request] = seconds
        return sorted(prompts, key=by_rank), costs_s

    def _tightest_tpot_s(self, streams: list[Request], quickest_step_s: float, now: float) -> float:
        """Of those that can still meet theirs. The others are marked."""
        tightest_s = math.inf
        for stream in streams:
            if (tpot_s := stream.urgency.tpot_s) < tightest_s and not stream.missed:
                behind_s = now - stream.first_token_at - (stream.generated - 1) * tpot_s
                stream.missed = behind_s > self._lengths.most_left(stream) * (tpot_s - quickest_step_s)
                tightest_s = tightest_s if stream.missed else tpot_s
        return tightest_s

    def _streams_lost(self, streams: list[Request], until: float, decoding_s: float) -> float:
        """How many are expected to end before they catch up, if their next token waits until then."""
        lost = 0.0
        for stream in streams:
            tpot_s = stream.urgency.tpot_s
            if (
                not stream.missed
                and (behind_s := until - stream.first_token_at - stream.generated * tpot_s) > 0
            ):
                lost += self._lengths.chance_of_ending(stream, 1 + behind_s // max(tpot_s - decoding_s, 1e-9))
        return lost


def _overdue(pool: Pool, now: float) -> list[Request]:
    """The first of the prompts that have missed, once it has waited as long as any may."""
    begun_or_next = *pool.prefilling, pool.first_waiting_from((True,))
    oldest = min((prompt for prompt in begun_or_next if prompt and prompt.missed), key=by_rank, default=None)
    return [oldest] if oldest and now >= oldest.arrived_at + MAX_WAIT_TTFTS * _ttft_s(oldest) else []


def _ttft_s(request: Request) -> float:
    return request.urgency.ttft_s if request.urgency.ttft_s < math.inf else _WAIT_WITHOUT_TARGET_S
