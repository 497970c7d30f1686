"""Tuning an LLM: the cap on running requests, and the step's token budget."""

import time
from dataclasses import asdict, dataclass, replace

import numpy as np

from control_plane.engine.settings import DecoderSettings
from control_plane.load.calls import Call, Metadata, generation_calls
from control_plane.load.driver import Run
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings
from control_plane.scheduling.gate import decoder_in_flight
from control_plane.scheduling.policies import POLICIES
from control_plane.scheduling.steps import StepLimits
from control_plane.triton.configs import ModelConfig, parameters, set_instance_count, set_parameters
from control_plane.triton.metrics import model_metrics
from control_plane.tuning.budget import Budget
from control_plane.tuning.costs import StepCost
from control_plane.tuning.deployment import PROBE_METADATA
from control_plane.tuning.simulator import simulate_steps
from control_plane.tuning.subject import Job, Subject

RUNNING_CAPS = (32, 24, 48, 16, 64, 12, 8, 6, 4, 2, 1)
STEP_BUDGETS = (128, 96, 192, 64, 256, 48, 384, 32, 512, 24, 16)
_PROFILE_SHARE = 0.15
_PROFILE_MOST_S = 25
_PROFILE_OUTPUT_TOKENS = 24


@dataclass(frozen=True)
class StepSettings:
    max_running_requests: int
    step_token_budget: int


class DecoderSubject(Subject[StepSettings]):
    generates = True
    trial_s = 45

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._policy = DecoderSettings.read(parameters(job.repository.config(job.model))).policy
        existing = (
            DecoderSettings.read(parameters(job.repository.config(job.model, name)))
            for name in (None, job.config_name)
        )
        self._existing = [
            StepSettings(each.max_running_requests, each.step_token_budget) for each in existing
        ]
        self._steps: list[list[float]] = []
        self._transports_s: list[float] = []

    def profile(self, budget: Budget) -> None:
        """Sends ever larger bursts, whose steps take every shape as they fill and drain."""
        candidates = self.candidates()
        widest = max(each.max_running_requests for each in candidates)
        self.activate(StepSettings(widest, max(each.step_token_budget for each in candidates)), budget)
        engine = model_metrics(self.live.triton.metrics_url, self.job.model)
        shape = self.job.repository.manifest(self.job.model).decoder
        assert shape
        self._kv_tokens, self._chunk_lanes = int(engine["headway_llm_kv_capacity_tokens"]), shape.chunk_lanes
        self.limits = LengthLimits(int(engine["headway_llm_context_tokens"]), generates=True)
        self.limits.refuse_oversized(self.job.workload, self.job.model)

        ends_at = time.monotonic() + min(_PROFILE_SHARE * budget.total_s, _PROFILE_MOST_S)
        size, seconds_each = 1, 0.0
        while size <= widest and (size == 1 or time.monotonic() + size * seconds_each < ends_at):
            burst = self.draw(size)
            burst = replace(burst, output_tokens=burst.output_tokens.clip(max=_PROFILE_OUTPUT_TOKENS))
            run = self.probe(self.calls(burst, PROBE_METADATA), size, budget)
            self._record(run)
            size, seconds_each = 2 * size, run.seconds / size

    def candidates(self) -> list[StepSettings]:
        grid = [StepSettings(cap, tokens) for tokens in STEP_BUDGETS for cap in RUNNING_CAPS if cap <= tokens]
        return list(dict.fromkeys(self._existing + grid))

    def unbatched(self, settings: StepSettings) -> StepSettings:
        return StepSettings(1, max(STEP_BUDGETS))

    def family(self, settings: StepSettings) -> int:
        return settings.step_token_budget

    def shares_costs(self, one: StepSettings, other: StepSettings) -> bool:
        return True

    def configs(self, settings: StepSettings) -> dict[str, ModelConfig]:
        config = self.job.repository.config(self.job.model)
        set_parameters(
            config, **asdict(settings), max_in_flight=decoder_in_flight(settings.max_running_requests)
        )
        # A second instance would split the batch, and read the weights twice.
        set_instance_count(config, 1)
        return {self.job.model: config}

    def describe(self, settings: StepSettings) -> dict[str, object]:
        return {
            "policy": self._policy,
            **asdict(settings),
            "max_in_flight": decoder_in_flight(settings.max_running_requests),
        }

    def simulate(self, settings: StepSettings, schedule: Schedule) -> Timings:
        limits = StepLimits(
            settings.max_running_requests, settings.step_token_budget, self._kv_tokens, self._chunk_lanes
        )
        return simulate_steps(schedule, limits, POLICIES[self._policy], self._cost)

    def calls(self, schedule: Schedule, metadata: Metadata = ()) -> list[Call]:
        return generation_calls(
            self.job.model, schedule, self.texts, self.random, metadata, record_steps=True
        )

    def learn(self, settings: StepSettings, schedule: Schedule, run: Run) -> None:
        self._record(run)

    def _record(self, run: Run) -> None:
        """Refits the cost model to every step seen so far."""
        # Of a step's several reports, the longest is the whole of it.
        steps = {step[0]: step for step in sorted(step for outcome in run.outcomes for step in outcome.steps)}
        self._steps += steps.values()
        first_step = min(steps, default=None)
        if first := next((o for o in run.outcomes if o.steps and o.steps[0][0] == first_step), None):
            # It met an idle engine, so whatever of its wait was not prefill was transport.
            prefill = first.steps[: len(first.steps) - first.tokens + 1]
            self._transports_s.append(max(0.0, first.first_output_s - sum(step[1] for step in prefill)))
        table = np.array(self._steps)
        self._cost = StepCost.fit(table[:, 1], table[:, 2:], float(np.median(self._transports_s or [0])))
