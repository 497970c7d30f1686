"""Adjusts what needs no reload, from what recent requests and steps show.

Its rules:
- It acts only on trouble, and only on a setting that the trouble can be traced to.
- One change at a time, judged by the requests that arrived after it.
- Each setting stays within fixed multiples of the config's.
- Turning a setting back must wait, and takes a smaller stride. Both grow with each turn, so it settles.
- After a long calm, a setting goes back towards the config's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from control_plane.scheduling.control.observations import RequestRecord, mean
from control_plane.scheduling.sla import percentile

Setting = Literal["max_in_flight", "step_token_budget", "max_running_requests"]
WINDOW_S = 15.0
# Of the config's value. An engine has slots for twice its cap.
BOUNDS: dict[Setting, tuple[float, float]] = {
    "max_in_flight": (0.5, 4),
    "step_token_budget": (0.125, 8),
    "max_running_requests": (0.25, 2),
}
_STRIDES: dict[Setting, float] = {"max_in_flight": 1.5, "step_token_budget": 2, "max_running_requests": 1.5}
_MIN_STRIDE, _MIN_STEP_TOKENS, _MAX_STEP_TOKENS = 1.1, 16, 16384
_SETTLE_S, _TURN_S, _CALM_S, _FORGET_TURNS_S = 3.0, 10.0, 120.0, 900.0
_MIN_REQUESTS = 3


@dataclass(frozen=True)
class EngineReading:
    """Of an LLM, over the last few seconds."""

    step_s: float
    full_steps: float  # the share that used their whole token budget
    running: float  # the most at once, on one replica
    kv_used: float  # a share
    evictions: float


@dataclass(frozen=True)
class Change:
    setting: Setting
    before: int
    after: int
    reason: str


@dataclass(frozen=True)
class _Dial:
    value: int
    direction: int = 0
    turns: int = 0
    changed_at: float = -math.inf


class Feedback:
    def __init__(self, configured: dict[Setting, int], now: float) -> None:
        self.configured = configured
        self._dials = {setting: _Dial(value) for setting, value in configured.items()}
        self._changed_at = self._troubled_at = now

    @property
    def values(self) -> dict[Setting, int]:
        return {setting: dial.value for setting, dial in self._dials.items()}

    def observe(
        self, now: float, recent: Sequence[RequestRecord], engine: EngineReading | None
    ) -> Change | None:
        """`recent` are the model's requests that ended in the last `WINDOW_S`."""
        judged = [
            each
            for each in recent
            if each.allowed_misses is not None
            and (each.was_computed or each.was_shed)
            and each.arrived_at >= self._changed_at
        ]
        if any(not each.met for each in judged) or _usual_slo_ratio(judged) > 0.5:
            self._troubled_at = now
        if now - self._changed_at < _SETTLE_S or len(judged) < _MIN_REQUESTS:
            return None
        if "step_token_budget" in self._dials:
            # Once the budget has had to rise, a near miss is reason enough to go on.
            is_rising = self._dials["step_token_budget"].direction > 0
            wishes = _llm_wishes(judged, engine, self.values, is_rising)
        else:
            wishes = _batch_wishes(judged)
        for setting, direction, reason in wishes:
            if change := self._turn(setting, direction, reason, now):
                return change
        return self._relax(now)

    def _relax(self, now: float) -> Change | None:
        for setting, dial in self._dials.items():
            calm_s = now - max(self._troubled_at, self._changed_at)
            if (home := self.configured[setting]) != dial.value and calm_s >= _CALM_S * 2**dial.turns:
                stride = _STRIDES[setting]
                value = min(max(home, math.floor(dial.value / stride)), math.ceil(dial.value * stride))
                direction = 1 if home > dial.value else -1
                self._dials[setting], self._changed_at = _Dial(value, direction, dial.turns, now), now
                return Change(
                    setting, dial.value, value, f"no request came near its target for {calm_s:.0f}s"
                )
        return None

    def _turn(self, setting: Setting, direction: int, reason: str, now: float) -> Change | None:
        dial = self._dials[setting]
        if now - dial.changed_at > _FORGET_TURNS_S:
            dial = replace(dial, direction=0, turns=0)
        turns_back = dial.direction == -direction
        if turns_back and now - dial.changed_at < _TURN_S * 2**dial.turns:
            return None
        turns = dial.turns + turns_back
        if (stride := _STRIDES[setting] ** (0.5**turns)) < _MIN_STRIDE:
            return None
        wanted = math.ceil(dial.value * stride) if direction > 0 else math.floor(dial.value / stride)
        value = self._bounded(setting, wanted)
        if (value - dial.value) * direction <= 0:
            return None
        self._dials[setting], self._changed_at = _Dial(value, direction, turns, now), now
        return Change(setting, dial.value, value, reason)

    def _bounded(self, setting: Setting, value: int) -> int:
        home = self.configured[setting]
        least, most = (max(1, round(home * factor)) for factor in BOUNDS[setting])
        if setting == "step_token_budget":
            least, most = max(least, min(home, _MIN_STEP_TOKENS)), min(most, _MAX_STEP_TOKENS)
        return min(max(value, least), most)


Wish = tuple[Setting, int, str]


def _usual_slo_ratio(judged: Sequence[RequestRecord]) -> float:
    return percentile([each.first_output_slo_ratio for each in judged], 0.5)


def _is_too_many(misses: int, judged: Sequence[RequestRecord]) -> bool:
    """At its goodput, a model uses all the misses that it is allowed, and they come in bunches."""
    return misses >= 2 and misses > 3 * sum(each.allowed_misses or 0 for each in judged)


def _llm_wishes(
    judged: Sequence[RequestRecord], engine: EngineReading | None, values: dict[Setting, int], is_rising: bool
) -> list[Wish]:
    late = sum(each.was_shed or each.first_output_slo_ratio > 1 for each in judged)
    slow = sum(each.tpot_slo_ratio > 1 for each in judged)
    tail_slo_ratio = percentile([each.first_output_slo_ratio for each in judged], 0.95)
    is_near = _usual_slo_ratio(judged) > 0.6 or (is_rising and tail_slo_ratio > 0.6)
    if not (_is_too_many(late + slow, judged) or (is_near and not slow)):
        return []
    budget, cap = values["step_token_budget"], values["max_running_requests"]
    prompt_tokens = mean([each.prompt_tokens for each in judged])
    steps = f", with steps of {engine.step_s * 1e3:.0f}ms" if engine else ""
    wishes: list[Wish] = []
    if engine and engine.evictions and engine.kv_used > 0.85:
        return [("max_running_requests", -1, f"the KV cache is {engine.kv_used:.0%} full, and is evicting")]
    if late >= slow:
        trouble = f"{late} of {len(judged)} first tokens were late, and the median took "
        trouble += f"{_usual_slo_ratio(judged):.0%} of its target{steps}"
        if engine.full_steps > 0.05 if engine else prompt_tokens > budget / 2:
            wishes.append(("step_token_budget", 1, f"{trouble}; prompts are waiting for the budget"))
        queued = mean([each.queue_s for each in judged]) > 0.2 * mean([e.first_output_s for e in judged])
        if (
            not slow
            and cap < budget
            and (engine.running >= cap and engine.kv_used < 0.7 if engine else queued)
        ):
            wishes.append(("max_running_requests", 1, f"{trouble}; requests are waiting for a slot"))
        return wishes
    trouble = f"{slow} of {len(judged)} streams missed their TPOT{steps}"
    if engine and engine.running > 0.75 * cap:
        wishes.append(("max_running_requests", -1, f"{trouble}; too many run at once"))
    # With the budget far above the prompts, one cut would change nothing, and the next would overshoot.
    if 2 * cap <= budget <= 4 * prompt_tokens + cap and _usual_slo_ratio(judged) < 0.5:
        wishes.append(("step_token_budget", -1, f"{trouble}; prompts are lengthening the steps"))
    return wishes


def _batch_wishes(judged: Sequence[RequestRecord]) -> list[Wish]:
    misses = sum(not each.met for each in judged)
    timed = [each for each in judged if each.first_output_slo_ratio]
    if not (timed and _is_too_many(misses, judged)):
        return []
    inside = percentile(
        [each.first_output_slo_ratio * (1 - each.queue_s / each.first_output_s) for each in timed], 0.9
    )
    trouble = f"{misses} of {len(judged)} requests missed, and Triton took up to {inside:.0%} of the target"
    if inside > 0.8:
        return [("max_in_flight", -1, f"{trouble}; too much waits there, where it cannot be reordered")]
    if inside < 0.25 and mean([each.queue_s for each in timed]) > mean([e.first_output_s for e in timed]) / 2:
        return [("max_in_flight", 1, f"{trouble}; requests wait in the gateway instead")]
    return []
