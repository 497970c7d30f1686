"""Predicts a step's time from recent steps, so that bulk work can be cut to what urgent work can spare."""

import math
from collections.abc import Iterable

from control_plane.scheduling.online_fit import OnlineFit
from control_plane.scheduling.steps import Request, StepShape

# Urgent streams are kept ahead of their TPOT by the rest, which pays for their own class's prefills.
PACE = 0.85
# The share of its TTFT that a request may spend waiting for one step.
STEP_SHARE_OF_TTFT = 0.3


def spare_step_s(urgent: Iterable[Request], now: float) -> float:
    """The longest step that keeps all these requests on pace."""
    longest_s = math.inf
    for request in urgent:
        tpot_s = request.urgency.tpot_s
        longest_s = min(longest_s, tpot_s, STEP_SHARE_OF_TTFT * request.urgency.ttft_s)
        if request.generated:
            longest_s = min(longest_s, request.first_token_at + request.generated * PACE * tpot_s - now)
    return longest_s


class StepTimer:
    def __init__(self) -> None:
        self._fit = OnlineFit(features=5, memory=300)
        # Follows the machine's slow spells faster than the fit can.
        self._slowdown = 1.0

    def observe(self, shape: StepShape, seconds: float) -> None:
        if (expected_s := self._fit.predict((1, *shape))) > 0:
            self._slowdown += 0.3 * (min(seconds / expected_s, 2.0) - self._slowdown)
        self._fit.observe((1, *shape), seconds)

    def predict_s(self, shape: StepShape) -> float:
        return self._slowdown * self._fit.predict((1, *shape))

    def tokens_within(self, request: Request, tokens: int, shape: StepShape, limit_s: float) -> int:
        """How many of a request's next tokens can join a step of this shape."""
        spare_s = limit_s - self.predict_s(shape)
        _, decode_s, prompt_s, context_s, attention_s = self._fit.weights
        if request.decoding:
            token_s = decode_s + context_s * request.computed
        else:
            token_s = prompt_s + attention_s * (request.computed + tokens)
        token_s *= self._slowdown
        if spare_s <= 0:
            return 0
        return tokens if tokens * token_s <= spare_s else int(spare_s / token_s)
