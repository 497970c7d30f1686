"""An LLM's settings, such as its policy, and what its steps cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np

from control_plane.errors import BadInput
from control_plane.load.driver import Run
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings
from control_plane.model_contract.parameters import LlmSettings
from control_plane.scheduling.admission.queue import Capacity, llm_in_flight
from control_plane.scheduling.steps.policies import DEFAULT_POLICY, POLICIES
from control_plane.scheduling.steps.step import StepLimits, Urgency
from control_plane.scheduling.steps.timer import urgency_of
from control_plane.spec.mix import Mix
from control_plane.triton.configs import copy_of, parameters, set_parameters
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.result import Described
from control_plane.tuning.settings import unknown_setting
from control_plane.tuning.simulation.costs import Speed, StepCost
from control_plane.tuning.simulation.gateway import simulate_gateway, urgent_target_s
from control_plane.tuning.simulation.overheads import Overheads
from control_plane.tuning.simulation.performance_model import PerformanceModel, rule_of_thumb_rows
from control_plane.tuning.simulation.steps import SimulatedLlm, llm_capacity_rps, simulate_steps

RUNNING_CAPS = (32, 16, 64, 8, 4)
STEP_BUDGETS = (512, 256, 128, 64, 32, 16)
# Another policy must gain this much, since only the default bounds a pause.
_OTHERS_GAIN = 1.05
_MAX_STEPS_KEPT = 10_000


@dataclass(frozen=True)
class StepSettings:
    policy: str
    max_running_requests: int
    step_token_budget: int
    preemption: bool = True

    @classmethod
    def read(cls, written: dict[str, str]) -> Self:
        read = LlmSettings.read(written)
        return cls(read.policy, read.max_running_requests, read.step_token_budget, read.preemption)

    def describe(self) -> Described:
        named = {key: value for key, value in asdict(self).items() if key != "preemption"}
        named |= {} if self.preemption else {"preemption": "false"}
        return {**named, "max_in_flight": llm_in_flight(self.max_running_requests)}

    def changed(self, values: Mapping[str, str]) -> Self:
        own = {name: str(value) for name, value in asdict(self).items()}
        if unknown := values.keys() - own.keys() - {"max_in_flight"}:
            raise unknown_setting(min(unknown), own)
        changed = self.read({**own, **values})
        follows = str(llm_in_flight(changed.max_running_requests))
        if values.get("max_in_flight", follows).strip() != follows:
            raise BadInput("an LLM's max_in_flight follows from max_running_requests: set that instead")
        return changed


@dataclass
class LlmPerformance(PerformanceModel[StepSettings]):
    long_run_requests = 4000
    # Its trials have few requests, so simulation is worth more of the time.
    long_run_share = 1 / 160
    structural_error = 0.03

    limits: LengthLimits
    base: StepSettings
    kv_tokens: int
    chunk_lanes: int
    streams: bool = True
    # A row for each step seen: its seconds, then its shape.
    steps: list[list[float]] = field(default_factory=list)
    transports_s: list[float] = field(default_factory=list)
    cost: StepCost | None = None
    cache_tokens: int = 0  # of the prefix cache
    slowdowns: list[float] = field(default_factory=list)
    overheads: Overheads = field(default_factory=Overheads)

    @property
    def is_sound(self) -> bool:
        if not (cost := self.cost) or not cost.jitter or len(cost.tokens.knots) != len(cost.tokens.seconds):
            return False
        costs_s = (cost.decode_s, cost.decode_context_s, cost.chunk_attention_s, cost.transport_s)
        factors = (*cost.jitter, *self.slowdowns, self.chunk_lanes, max(cost.tokens.knots, default=0))
        return (
            all(0 <= seconds < math.inf for seconds in (*costs_s, *cost.tokens.seconds))
            and all(0 < factor < math.inf for factor in factors)
            and bool(cost.tokens.at(1.0) > 0)
            and 2 <= self.limits.total_tokens <= min(self.kv_tokens, 1 << 20)
        )

    def settings_in(self, parts: Parts) -> StepSettings:
        return StepSettings.read(parameters(parts.served[parts.model]))

    def configs_with(self, parts: Parts, settings: StepSettings, mix: Mix) -> Configs:
        set_parameters(config := copy_of(parts.written[parts.model]), **settings.describe())
        return parts.written | {parts.model: config}

    def candidates(self, previous: StepSettings, mix: Mix, *, may_lower: bool = False) -> list[StepSettings]:
        grid = [
            StepSettings(DEFAULT_POLICY, cap, tokens, self.base.preemption)
            for tokens in STEP_BUDGETS
            for cap in RUNNING_CAPS
            if cap <= tokens
        ]
        return list(dict.fromkeys([previous, self.base, *grid]))

    def refinements(self, settings: StepSettings, in_force: StepSettings, mix: Mix) -> list[StepSettings]:
        """Each policy at this cap, and the budgets on either side for those that have one."""
        cap, tokens = settings.max_running_requests, settings.step_token_budget
        return [
            StepSettings(name, cap, max(cap, round(share * tokens)), settings.preemption)
            for name, policy in POLICIES.items()
            for share in (
                (0.75, 1, 1.5) if name == DEFAULT_POLICY else (1, 0.25) if policy.cuts_prompts else (1,)
            )
        ]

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
            StepSettings(DEFAULT_POLICY, *pair, settings.preemption)
            for pair in grid
            if 1 <= pair[0] <= min(pair[1], 1024) and pair[1] <= 16384
        ]
        return [rival for rival in rivals if rival != settings]

    def preference(self, settings: StepSettings) -> float:
        return 1.0 if settings.policy == DEFAULT_POLICY else 1 / _OTHERS_GAIN

    def min_requests(self, settings: StepSettings) -> int:
        return max(48, 4 * settings.max_running_requests)

    def unbatched(self, settings: StepSettings) -> StepSettings:
        return StepSettings("sarathi", 1, max(STEP_BUDGETS))

    def rule_of_thumb(self, mix: Mix) -> StepSettings:
        return replace(self.base, max_running_requests=max(rule_of_thumb_rows(mix)))

    def stored_slowdowns(self, settings: StepSettings) -> list[float]:
        return self.slowdowns

    def simulate(
        self, settings: StepSettings, schedule: Schedule, mix: Mix, speed: Speed, overheads: Overheads
    ) -> Timings:
        cap, max_tokens = settings.max_running_requests, schedule.max_tokens(self.limits)
        capacity = Capacity(llm_in_flight(cap), cap, streams=True, preempts=True)
        server = self._server(settings, schedule, mix, speed)
        return simulate_gateway(
            schedule, mix, server, capacity, overheads.request_s, schedule.prompt_tokens, max_tokens
        )

    def capacity_rps(self, settings: StepSettings, schedule: Schedule, mix: Mix) -> float:
        server = self._server(settings, schedule, mix, Speed())
        return llm_capacity_rps(server, len(schedule), llm_in_flight(settings.max_running_requests))

    def simulate_engine(
        self, settings: StepSettings, schedule: Schedule, mix: Mix, allowed_misses: Sequence[int] = ()
    ) -> Timings:
        """With no gateway in front, to compare policies alone."""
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

    def record(self, run: Run) -> None:
        """Refits the cost model to the steps seen so far."""
        # Of a step's several reports, the longest is the whole of it.
        steps = {step[0]: step for step in sorted(step for outcome in run.outcomes for step in outcome.steps)}
        self.steps = [*self.steps, *(step[1:] for step in steps.values())][-_MAX_STEPS_KEPT:]
        first_step = min(steps, default=None)
        if first := next((o for o in run.outcomes if o.steps and o.steps[0][0] == first_step), None):
            # It met an idle engine, so whatever of its wait was not prefill was transport.
            self.transports_s.append(max(0.0, first.first_output_s - first.prefill_s))
        if not self.steps:
            return
        table = np.array(self.steps)
        self.cost = StepCost.fit(table[:, 0], table[:, 1:], float(np.median(self.transports_s or [0])))

    def _server(self, settings: StepSettings, schedule: Schedule, mix: Mix, speed: Speed) -> SimulatedLlm:
        assert self.cost
        limits, policy = self.step_limits(settings), POLICIES[settings.policy]
        max_tokens = schedule.max_tokens(self.limits)
        return SimulatedLlm(
            schedule, max_tokens, urgencies(mix), limits, policy, self.cost, speed, self.cache_tokens
        )


def urgencies(mix: Mix) -> list[Urgency]:
    """As the gateway tells them to the engine."""
    return [
        urgency_of(
            own.priority,
            own.targets.first_output_s,
            own.targets.tpot_s,
            own.targets.attainment,
            urgent_target_s(mix, own.priority),
        )
        for own in mix.classes
    ]
