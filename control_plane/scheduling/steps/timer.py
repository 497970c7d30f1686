"""Predicts a step's time from recent steps, so that work can be cut to the time that there is."""

import math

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
    def __init__(self) -> None:
        self._fit = OnlineFit(features=5, memory=300)
        # Follows the machine's slow spells faster than the fit can.
        self._slowdown = 1.0
        self.empty_s = self._decode_s = self._prompt_s = self._context_s = self._attention_s = 0.0

    def observe(self, shape: StepShape, seconds: float) -> None:
        if (expected_s := self._fit.predict((1, *shape))) > 0:
            self._slowdown += 0.3 * (min(seconds / expected_s, 2.0) - self._slowdown)
        self._fit.observe((1, *shape), seconds)
        self.empty_s, self._decode_s, self._prompt_s, self._context_s, self._attention_s = (
            self._slowdown * weight for weight in self._fit.weights
        )

    def predict_s(self, shape: StepShape) -> float:
        decodes, prompt_tokens, context, attention = shape
        return (
            self.empty_s
            + decodes * self._decode_s
            + prompt_tokens * self._prompt_s
            + context * self._context_s
            + attention * self._attention_s
        )

    def prefill_s(self, request: Request) -> float:
        """What the rest of its prompt adds to the steps that it joins."""
        tokens = request.uncomputed
        return tokens * (self._prompt_s + self._attention_s * (request.computed + tokens))

    def decodes_s(self, requests: list[Request]) -> float:
        return len(requests) * self._decode_s + self._context_s * sum(
            [request.computed for request in requests]
        )

    def tokens_within(self, request: Request, tokens: int, spare_s: float) -> int:
        token_s = self._prompt_s + self._attention_s * (request.computed + tokens)
        if spare_s <= 0:
            return 0
        return tokens if tokens * token_s <= spare_s else int(spare_s / token_s)

    def decodes_within(self, requests: list[Request], spare_s: float) -> int:
        if self.decodes_s(requests) >= spare_s:
            for count, request in enumerate(requests):
                spare_s -= self._decode_s + self._context_s * request.computed
                if spare_s <= 0:
                    return count
        return len(requests)
