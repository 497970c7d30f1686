"""Adjusts what needs no reload, from what recent requests and steps show.

Its rules:
- It acts only on trouble, and only on a setting that the trouble can be traced to.
- Time that the gateway itself took is left out, since no setting of the model's would mend it.
- One change at a time, judged by the requests that arrived after it.
- Each setting stays within fixed multiples of the config's.
- Turning a setting back must wait, and takes a smaller stride. Both grow with each turn, so it settles.
- After a long calm, a setting goes back towards the config's.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from control_plane.scheduling.control.observations import Records, mean
from control_plane.scheduling.sla import percentile

Setting = Literal["max_in_flight", "step_token_budget", "max_running_requests"]
Proposal = tuple[Setting, int, str]  # with the direction, and the reason
WINDOW_S = 15.0
# Of the config's value. An engine has slots for twice its cap.
BOUNDS: dict[Setting, tuple[float, float]] = {
    "max_in_flight": (0.5, 4),
    "step_token_budget": (0.125, 8),
    "max_running_requests": (0.25, 2),
}
_STRIDES: dict[Setting, float] = {"max_in_flight": 1.5, "step_token_budget": 2, "max_running_requests": 1.5}
_MIN_STRIDE, _MIN_STEP_TOKENS, _MAX_STEP_TOKENS = 1.1, 16, 16384
# The waits of the rules above: after any change, to turn back, for a calm, and to forget old turns.
_SETTLE_S, _TURN_S, _CALM_S, _FORGET_TURNS_S = 3.0, 10.0, 120.0, 900.0
_MIN_REQUESTS = 3
# Of its target. A request that is slower is not calm.
_CALM_RATIO = 0.5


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
class _SettingState:
    value: int
    direction: int = 0
    turns: int = 0
    changed_at: float = -math.inf


class Feedback:
    def __init__(self, configured: dict[Setting, int], now: float) -> None:
        self.configured = configured
        self._states = {setting: _SettingState(value) for setting, value in configured.items()}
        self._changed_at = self._troubled_at = now

    @property
    def values(self) -> dict[Setting, int]:
        return {setting: state.value for setting, state in self._states.items()}

    def observe(self, now: float, recent: Records, engine: EngineReading | None) -> Change | None:
        """`recent` are the model's requests that ended in the last `WINDOW_S`."""
        judged = [
            # Correcting thousands that are in no trouble would itself hold up requests.
            record.without_gateway_delay() if record.first_output_slo_ratio > _CALM_RATIO else record
            for record in recent
            if record.allowed_misses is not None
            and (record.was_computed or record.was_shed)
            and record.arrived_at >= self._changed_at
        ]
        if any(not record.met for record in judged) or _median_slo_ratio(judged) > _CALM_RATIO:
            self._troubled_at = now
        if now - self._changed_at < _SETTLE_S or len(judged) < _MIN_REQUESTS:
            return None
        if "step_token_budget" in self._states:
            # Once the budget has had to rise, a near miss is reason enough to go on.
            is_rising = self._states["step_token_budget"].direction > 0
            proposals = _llm_proposals(judged, engine, self.values, is_rising)
        else:
            proposals = _batch_proposals(judged)
        for setting, direction, reason in proposals:
            if change := self._turn(setting, direction, reason, now):
                return change
        return self._relax(now)

    def _relax(self, now: float) -> Change | None:
        calm_s = now - max(self._troubled_at, self._changed_at)
        for setting, state in self._states.items():
            if (goal := self.configured[setting]) != state.value and calm_s >= _CALM_S * 2**state.turns:
                stride = _STRIDES[setting]
                value = min(max(goal, math.floor(state.value / stride)), math.ceil(state.value * stride))
                reason = f"no request came near its target for {calm_s:.0f}s"
                return self._change(setting, value, state.turns, reason, now)
        return None

    def _turn(self, setting: Setting, direction: int, reason: str, now: float) -> Change | None:
        state = self._states[setting]
        if now - state.changed_at > _FORGET_TURNS_S:
            state = replace(state, direction=0, turns=0)
        turns_back = state.direction == -direction
        if turns_back and now - state.changed_at < _TURN_S * 2**state.turns:
            return None
        turns = state.turns + turns_back
        if (stride := _STRIDES[setting] ** (0.5**turns)) < _MIN_STRIDE:
            return None
        wanted = math.ceil(state.value * stride) if direction > 0 else math.floor(state.value / stride)
        value = self._bounded(setting, wanted)
        if (value - state.value) * direction <= 0:
            return None
        return self._change(setting, value, turns, reason, now)

    def _change(self, setting: Setting, value: int, turns: int, reason: str, now: float) -> Change:
        before, self._changed_at = self._states[setting].value, now
        self._states[setting] = _SettingState(value, 1 if value > before else -1, turns, now)
        return Change(setting, before, value, reason)

    def _bounded(self, setting: Setting, value: int) -> int:
        configured = self.configured[setting]
        low, high = (max(1, round(configured * factor)) for factor in BOUNDS[setting])
        if setting == "step_token_budget":
            low, high = max(low, min(configured, _MIN_STEP_TOKENS)), min(high, _MAX_STEP_TOKENS)
        return min(max(value, low), high)


def _queued_over(share: float, records: Records) -> bool:
    """Whether the gateway's queue took more than this share of the time to the first output."""
    return sum(record.queue_s - share * record.first_output_s for record in records) > 0


def _median_slo_ratio(judged: Records) -> float:
    return percentile([record.first_output_slo_ratio for record in judged], 0.5)


def _is_too_many(misses: int, judged: Records) -> bool:
    """At its goodput, a model uses all the misses that it is allowed, and they come in bunches."""
    return misses >= 2 and misses > 3 * sum(record.allowed_misses or 0 for record in judged)


def _llm_proposals(
    judged: Records, engine: EngineReading | None, values: dict[Setting, int], is_rising: bool
) -> list[Proposal]:
    late = sum(record.was_shed or record.first_output_slo_ratio > 1 for record in judged)
    slow = sum(record.tpot_slo_ratio > 1 for record in judged)
    tail_slo_ratio = percentile([record.first_output_slo_ratio for record in judged], 0.95)
    # With first tokens usually this close to their target, the next burst would miss.
    is_near = _median_slo_ratio(judged) > 0.6 or (is_rising and tail_slo_ratio > 0.6)
    if not (_is_too_many(late + slow, judged) or (is_near and not slow)):
        return []
    budget, cap = values["step_token_budget"], values["max_running_requests"]
    prompt_tokens = mean([record.prompt_tokens for record in judged])
    steps = f", with steps of {engine.step_s * 1e3:.0f}ms" if engine else ""
    proposals: list[Proposal] = []
    if engine and engine.evictions and engine.kv_used > 0.85:
        return [("max_running_requests", -1, f"the KV cache is {engine.kv_used:.0%} full, and is evicting")]
    if late >= slow:
        trouble = f"{late} of {len(judged)} first tokens were late, and the median took "
        trouble += f"{_median_slo_ratio(judged):.0%} of its target{steps}"
        if engine.full_steps > 0.05 if engine else prompt_tokens > budget / 2:
            proposals.append(("step_token_budget", 1, f"{trouble}; prompts are waiting for the budget"))
        at_cap = engine.running >= cap and engine.kv_used < 0.7 if engine else _queued_over(0.2, judged)
        if at_cap and not slow and cap < budget:
            proposals.append(("max_running_requests", 1, f"{trouble}; requests are waiting for a slot"))
        return proposals
    trouble = f"{slow} of {len(judged)} streams missed their TPOT{steps}"
    if engine and engine.running > 0.75 * cap:
        proposals.append(("max_running_requests", -1, f"{trouble}; too many run at once"))
    # With the budget far above the prompts, one cut would change nothing, and the next would overshoot.
    if 2 * cap <= budget <= 4 * prompt_tokens + cap and _median_slo_ratio(judged) < 0.5:
        proposals.append(("step_token_budget", -1, f"{trouble}; prompts are lengthening the steps"))
    return proposals


def _batch_proposals(judged: Records) -> list[Proposal]:
    misses = sum(not record.met for record in judged)
    timed = [record for record in judged if record.first_output_slo_ratio]
    if not (timed and _is_too_many(misses, judged)):
        return []
    own = [record.first_output_slo_ratio * (1 - record.queue_s / record.first_output_s) for record in timed]
    inside = percentile(own, 0.9)
    trouble = f"{misses} of {len(judged)} requests missed, and Triton took up to {inside:.0%} of the target"
    # Between these shares of the target, neither queue is clearly to blame.
    if inside > 0.8:
        return [("max_in_flight", -1, f"{trouble}; too much waits there, where it cannot be reordered")]
    if inside < 0.25 and _queued_over(0.5, timed):
        return [("max_in_flight", 1, f"{trouble}; requests wait in the gateway instead")]
    return []
