"""Predicts a step's time from recent steps, so that work can be cut to the time that there is."""

import math
from bisect import bisect_left

from control_plane.scheduling.online_fit import OnlineFit
from control_plane.scheduling.steps.step import Request, StepShape, Urgency

# Urgent streams are kept ahead of their TPOT by the rest, which pays for their own class's prefills.
PACE = 0.85
# The share of its TTFT that a request may spend waiting for one step.
STEP_SHARE_OF_TTFT = 0.3


def urgency_of(
    priority: int, ttft_s: float, tpot_s: float | None, attainment: float | None, urgent_ttft_s: float
) -> Urgency:
    """`urgent_ttft_s` is the tightest of the more urgent classes that may arrive meanwhile."""
    return Urgency(
        priority, ttft_s, tpot_s or math.inf, STEP_SHARE_OF_TTFT * urgent_ttft_s, attainment is None
    )


def spare_step_s(urgent: list[Request], now: float) -> float:
    """The longest step that keeps all these requests on pace."""
    longest_s, seen = math.inf, None
    for request in urgent:
        if (urgency := request.urgency) is not seen:
            longest_s, seen = min(longest_s, urgency.tpot_s, STEP_SHARE_OF_TTFT * urgency.ttft_s), urgency
        if request.generated:
            on_pace_s = request.first_token_at + request.generated * PACE * urgency.tpot_s - now
            longest_s = on_pace_s if on_pace_s < longest_s else longest_s
    return longest_s


class StepTimer:
    """Steps of decodes wait on memory, and steps with prompts on arithmetic, so each has its own fit."""

    def __init__(self) -> None:
        self._decoding, self._mixed = (OnlineFit(features=5, memory=300) for _ in range(2))
        # Follows the machine's slow spells faster than the fits can.
        self._slowdown = 1.0
        self.error = 0.0  # by which a prediction of a step with prompts is usually off, as a share
        self._decoding_terms = self._mixed_terms = [0.0] * 5

    @property
    def empty_s(self) -> float:
        return self._decoding_terms[0]

    def observe(self, shape: StepShape, seconds: float) -> None:
        fit = self._mixed if shape[1] else self._decoding
        if (expected_s := self.predict_s(shape)) > 0 and fit.samples:
            ratio = min(seconds / expected_s, 2.0)
            self._slowdown += 0.3 * (min(ratio * self._slowdown, 2.0) - self._slowdown)
            self.error += 0.05 * (abs(ratio - 1) - self.error) if shape[1] else 0
        fit.observe((1, *shape), seconds)
        self._decoding_terms, self._mixed_terms = (
            [self._slowdown * weight for weight in (own if own.samples else fit).weights]
            for own in (self._decoding, self._mixed)
        )

    def predict_s(self, shape: StepShape) -> float:
        decodes, prompt_tokens, context, _ = shape
        empty_s, decode_s, _, context_s, _ = self._decoding_terms
        decoding_s = empty_s + decodes * decode_s + context * context_s
        return max(decoding_s, self.beside_prompts_s(shape)) if prompt_tokens else decoding_s

    def beside_prompts_s(self, shape: StepShape) -> float:
        """The time to which further prompts add their own."""
        empty_s, decode_s, prompt_s, context_s, attention_s = self._mixed_terms
        decodes, prompt_tokens, context, attention = shape
        return (
            empty_s
            + decodes * decode_s
            + prompt_tokens * prompt_s
            + context * context_s
            + attention * attention_s
        )

    def prefill_s(self, request: Request, chunk_tokens: int) -> float:
        """What the rest of its prompt adds to the steps that it joins."""
        tokens, (_, _, prompt_s, _, attention_s) = request.uncomputed, self._mixed_terms
        return tokens * (
            prompt_s + attention_s * (request.computed + (tokens + min(tokens, chunk_tokens)) / 2)
        )

    def tokens_within(self, request: Request, tokens: int, shape: StepShape, limit_s: float) -> int:
        """How many of these can join a step."""
        if (spare_s := limit_s - self.beside_prompts_s(shape)) <= 0 or self.predict_s(shape) >= limit_s:
            return 0
        _, _, prompt_s, _, attention_s = self._mixed_terms
        token_s = prompt_s + attention_s * request.computed
        if tokens * (token_s + attention_s * tokens) <= spare_s:
            return tokens
        return int(2 * spare_s / (token_s + math.sqrt(token_s**2 + 4 * attention_s * spare_s)))

    def decodes_within(self, requests: list[Request], shape: StepShape, limit_s: float) -> int:
        if self.predict_s(with_decodes(shape, requests)) < limit_s:
            return len(requests)
        return bisect_left(
            range(1, len(requests) + 1),
            limit_s,
            key=lambda count: self.predict_s(with_decodes(shape, requests[:count])),
        )


def with_decodes(shape: StepShape, requests: list[Request]) -> StepShape:
    decodes, prompt_tokens, context, attention = shape
    return (
        decodes + len(requests),
        prompt_tokens,
        context + sum([one.computed for one in requests]),
        attention,
    )
