"""Measures one of Headway's own LLMs, which reports the shape and time of each step."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from control_plane.errors import BadInput
from control_plane.load.driver import Run
from control_plane.load.makers import GenerationMaker
from control_plane.load.schedule import LengthLimits
from control_plane.model_contract.manifest import CHUNK_LANES
from control_plane.model_contract.metrics import LLM_METRIC_PREFIX
from control_plane.model_contract.parameters import LlmSettings
from control_plane.triton.configs import copy_of, parameters, set_instance_count, set_parameters
from control_plane.triton.metrics import model_metrics
from control_plane.tuning.budget import Budget
from control_plane.tuning.kinds.llm.performance import (
    RUNNING_CAPS,
    STEP_BUDGETS,
    LlmPerformance,
    StepSettings,
)
from control_plane.tuning.live.deployment import Deployment
from control_plane.tuning.live.live_model import Breakdown, LiveModel
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.simulation.performance_model import PerformanceModel

_PROFILE_SHARE = 0.06
_PROFILE_OUTPUT_TOKENS = 24


class LiveLlm(LiveModel[StepSettings]):
    def __init__(self, live: Deployment, parts: Parts, *, bare: bool = False) -> None:
        super().__init__(live, parts, bare=bare)
        model = self.job.model
        if self.job.request.input_data:
            raise BadInput(f"'{model}' takes no --input-data: give its lengths in a workload or a trace")
        written = parameters(parts.written[model])
        self.base = StepSettings.read(written)
        self.previous = StepSettings.read(parameters(self.earlier_configs().get(model, parts.written[model])))
        context_tokens = LlmSettings.read(written).max_context_tokens
        if self.job.exported and (manifest := self.job.exported.manifest(model)).decoder:
            context_tokens = min(context_tokens, manifest.max_tokens)
        self.maker = GenerationMaker(
            model, self.texts(), context_tokens, ["return_steps"], hides_lengths=True
        )

    def profile(self, budget: Budget) -> LlmPerformance:
        """Sends ever larger bursts, whose steps take every shape as they fill and drain."""
        existing = (self.base, self.previous)
        widest = max(*RUNNING_CAPS, *(settings.max_running_requests for settings in existing))
        longest = max(*STEP_BUDGETS, *(settings.step_token_budget for settings in existing))
        self.activate(StepSettings("sarathi", widest, longest), budget)
        limits = self.maker.limits
        facts = self._engine_facts()
        kv_tokens = int(facts.get(f"{LLM_METRIC_PREFIX}kv_capacity_tokens", widest * limits.total_tokens))
        chunk_lanes = int(facts.get(f"{LLM_METRIC_PREFIX}max_step_prompts", CHUNK_LANES))
        performance = LlmPerformance(limits, self.base, kv_tokens, chunk_lanes)
        if (repository := self.job.exported) and (shape := repository.manifest(self.job.model).decoder):
            engine = LlmSettings.read(parameters(self.parts.written[self.job.model]))
            performance.cache_tokens = engine.prefix_cache_tokens(shape, limits.total_tokens)
        ends_at = time.monotonic() + _PROFILE_SHARE * budget.total_s
        size, seconds_each = 1, 0.0
        while size <= widest and (size == 1 or time.monotonic() + size * seconds_each < ends_at):
            burst = self.draw(size)
            burst = replace(burst, output_tokens=burst.output_tokens.clip(max=_PROFILE_OUTPUT_TOKENS))
            run = self.probe(self.probe_calls(burst), size, budget)
            performance.record(run)
            size, seconds_each = 2 * size, run.seconds / size
        return performance

    def watch_costs(
        self, performance: PerformanceModel[StepSettings], settings: StepSettings
    ) -> Callable[[Run], None]:
        assert isinstance(performance, LlmPerformance)
        return performance.record

    def configs(self, settings: StepSettings) -> Configs:
        config = copy_of(self.parts.written[self.job.model])
        if settings != self.base:
            set_parameters(config, **settings.describe())
        # A second instance would split the batch, and read the weights twice.
        set_instance_count(config, 1)
        return {self.job.model: config}

    def _engine_facts(self) -> dict[str, float]:
        return model_metrics(self.live.metrics_url, self.job.model) if self.live.metrics_url else {}

    def _warm_up(self, settings: StepSettings, budget: Budget) -> None:
        # A small KV cache shortens the context, and only the engine knows by how much.
        if context_tokens := self._engine_facts().get(f"{LLM_METRIC_PREFIX}context_tokens"):
            self.maker.limits = LengthLimits(int(context_tokens), generates=True)
        self.maker.limits.refuse_oversized(self.job.workload, self.job.model)
        short = self.draw(4)
        short = replace(
            short,
            prompt_tokens=short.prompt_tokens.clip(max=6),
            output_tokens=short.output_tokens.clip(max=2),
        )
        self.probe(self.probe_calls(short), len(short), budget)

    def _watch(self) -> Breakdown:
        return _breakdown


def _breakdown(run: Run) -> tuple[dict[int, int], dict[str, float]]:
    requests_by_step = Counter(step[0] for outcome in run.finished for step in outcome.steps)
    prefill_ms = 1e3 * fmean(outcome.prefill_s for outcome in run.finished)
    return Counter(requests_by_step.values()), {
        "waiting and transport": 1e3 * fmean(outcome.first_output_s for outcome in run.finished) - prefill_ms,
        "prefill": prefill_ms,
        "decode": 1e3 * fmean(outcome.last_at - (outcome.first_at or 0) for outcome in run.finished),
    }
