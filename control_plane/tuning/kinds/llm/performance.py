"""An LLM's settings, such as its policy, and what its steps cost."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np

from control_plane.engine.settings import DecoderSettings
from control_plane.errors import BadInput
from control_plane.load.driver import Run
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings
from control_plane.scheduling.gate import decoder_in_flight
from control_plane.scheduling.policies import DEFAULT_POLICY, POLICIES
from control_plane.scheduling.step_timer import urgency_of
from control_plane.scheduling.steps import StepLimits, Urgency
from control_plane.spec.mix import Mix
from control_plane.tuning.result import Described
from control_plane.tuning.settings import unknown_setting
from control_plane.tuning.simulation.costs import StepCost
from control_plane.tuning.simulation.performance_model import PerformanceModel, rule_of_thumb_rows
from control_plane.tuning.simulation.steps import simulate_steps

RUNNING_CAPS = (32, 16, 64, 8, 4, 1)
STEP_BUDGETS = (512, 256, 128, 192, 96, 64, 32, 16)
# The other policies get a coarser grid, and must gain this much, since only the default bounds a pause.
_OTHERS_CAPS, _OTHERS_BUDGETS, _OTHERS_GAIN = (32, 12, 4), (128, 64, 256, 32), 1.05
_MAX_STEPS_KEPT = 10_000


@dataclass(frozen=True)
class StepSettings:
    policy: str
    max_running_requests: int
    step_token_budget: int
    preemption: bool = True

    @classmethod
    def read(cls, parameters: dict[str, str]) -> Self:
        read = DecoderSettings.read(parameters)
        return cls(read.policy, read.max_running_requests, read.step_token_budget, read.preemption)

    def describe(self) -> Described:
        named = {key: value for key, value in asdict(self).items() if key != "preemption"}
        named |= {} if self.preemption else {"preemption": "false"}
        return {**named, "max_in_flight": decoder_in_flight(self.max_running_requests)}

    def changed(self, values: Mapping[str, str]) -> Self:
        own = {name: str(value) for name, value in asdict(self).items()}
        if unknown := values.keys() - own.keys() - {"max_in_flight"}:
            raise unknown_setting(min(unknown), own)
        changed = self.read({**own, **values})
        follows = str(decoder_in_flight(changed.max_running_requests))
        if values.get("max_in_flight", follows).strip() != follows:
            raise BadInput("an LLM's max_in_flight follows from max_running_requests: set that instead")
        return changed


@dataclass
class LlmPerformance(PerformanceModel[StepSettings]):
    trial_s = 45
    rehearsal_s = 20
    search_s = 16

    limits: LengthLimits
    base: StepSettings
    kv_tokens: int
    chunk_lanes: int
    streams: bool = True
    # A row for each step seen: its seconds, then its shape.
    steps: list[list[float]] = field(default_factory=list)
    transports_s: list[float] = field(default_factory=list)
    cost: StepCost | None = None

    @property
    def is_sound(self) -> bool:
        """For one that was read from a file."""
        if not (cost := self.cost) or not cost.jitter or len(cost.tokens.knots) != len(cost.tokens.seconds):
            return False
        numbers = [
            cost.decode_s,
            cost.decode_context_s,
            cost.chunk_attention_s,
            cost.transport_s,
            *cost.tokens.seconds,
        ]
        return (
            all(0 <= each < math.inf for each in numbers)
            and all(
                0 < each < math.inf
                for each in (*cost.jitter, self.chunk_lanes, max(cost.tokens.knots, default=0))
            )
            and bool(cost.tokens.at(1.0) > 0)
            and 2 <= self.limits.total_tokens <= min(self.kv_tokens, 1 << 20)
        )

    def candidates(self, previous: StepSettings, mix: Mix, *, may_lower: bool = False) -> list[StepSettings]:
        grid = [
            StepSettings(name, cap, tokens, self.base.preemption)
            for name, policy in POLICIES.items()
            for tokens in (
                STEP_BUDGETS
                if name == DEFAULT_POLICY
                else _OTHERS_BUDGETS
                if policy.cuts_prompts
                else (self.base.step_token_budget,)
            )
            for cap in (RUNNING_CAPS if name == DEFAULT_POLICY else _OTHERS_CAPS)
            if cap <= tokens
        ]
        return list(dict.fromkeys([self.base, previous, *grid]))

    def rivals(self, settings: StepSettings, mix: Mix) -> list[StepSettings]:
        cap, tokens = settings.max_running_requests, settings.step_token_budget
        grid = [
            (cap, tokens),
            (cap, 4 * tokens),
            (2 * cap, 2 * tokens),
            (cap, tokens // 4),
            (cap // 2, tokens),
        ]
        rivals = [
            StepSettings(DEFAULT_POLICY, *each, settings.preemption)
            for each in grid
            if 1 <= each[0] <= min(each[1], 1024) and each[1] <= 16384
        ]
        return [each for each in rivals if each != settings]

    def quick_requests(self, settings: StepSettings) -> int:
        return min(max(100, 2 * settings.max_running_requests), 500)

    def preference(self, settings: StepSettings, mix: Mix) -> float:
        return 1.0 if settings.policy == DEFAULT_POLICY else 1 / _OTHERS_GAIN

    def least_requests(self, settings: StepSettings) -> int:
        return 48

    def unbatched(self, settings: StepSettings) -> StepSettings:
        return StepSettings("sarathi", 1, max(STEP_BUDGETS))

    def rule_of_thumb(self, mix: Mix) -> StepSettings:
        return replace(self.base, max_running_requests=max(rule_of_thumb_rows(mix)))

    def family(self, settings: StepSettings) -> Hashable:
        return settings.policy, settings.step_token_budget

    def shares_costs(self, one: StepSettings, other: StepSettings) -> bool:
        return True

    def simulate(
        self, settings: StepSettings, schedule: Schedule, mix: Mix, allowed_misses: Sequence[int] = ()
    ) -> Timings:
        assert self.cost
        limits, policy = self.step_limits(settings), POLICIES[settings.policy]
        return simulate_steps(schedule, limits, policy, self.cost, urgencies(mix), allowed_misses)

    def step_limits(self, settings: StepSettings) -> StepLimits:
        return StepLimits(
            settings.max_running_requests,
            settings.step_token_budget,
            self.kv_tokens,
            self.chunk_lanes,
            self.limits.total_tokens,
            settings.preemption,
        )

    def bound_rps(self, settings: StepSettings, schedule: Schedule) -> float:
        """No policy is stable above a full budget's tokens a second (arXiv 2504.07347). It ignores KV."""
        assert self.cost
        tokens = POLICIES[settings.policy].token_budget(self.step_limits(settings))
        mean_tokens = (schedule.prompt_tokens + schedule.output_tokens).mean()
        return float(tokens / self.cost.tokens.at(tokens) / mean_tokens)

    def learn(self, settings: StepSettings, schedule: Schedule, run: Run, mix: Mix) -> None:
        self.record(run)

    def record(self, run: Run) -> None:
        """Refits the cost model to the steps seen so far."""
        # Of a step's several reports, the longest is the whole of it.
        steps = {step[0]: step for step in sorted(step for outcome in run.outcomes for step in outcome.steps)}
        self.steps = [*self.steps, *(step[1:] for step in steps.values())][-_MAX_STEPS_KEPT:]
        first_step = min(steps, default=None)
        if first := next((o for o in run.outcomes if o.steps and o.steps[0][0] == first_step), None):
            # It met an idle engine, so whatever of its wait was not prefill was transport.
            self.transports_s.append(max(0.0, first.first_output_s - first.prefill_s))
        table = np.array(self.steps)
        self.cost = StepCost.fit(table[:, 0], table[:, 1:], float(np.median(self.transports_s or [0])))


def urgencies(mix: Mix) -> list[Urgency]:
    """As the gateway tells them to the engine."""
    return [
        urgency_of(
            each.priority,
            each.targets.first_output_s,
            each.targets.tpot_s,
            each.targets.attainment,
            min(
                (e.targets.first_output_s for e in mix.classes if e.priority < each.priority),
                default=math.inf,
            ),
        )
        for each in mix.classes
    ]
