"""An LLM that shows nothing of its steps, such as vLLM, simulated as an engine that fills a token budget."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Self

from pydantic import Field

from control_plane.errors import BadInput
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings
from control_plane.model_contract.parameters import LlmSettings, whole_number
from control_plane.scheduling.admission.queue import Capacity, llm_in_flight
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.step import StepLimits
from control_plane.spec.mix import Mix
from control_plane.triton.configs import (
    ModelConfig,
    copy_of,
    is_vllm,
    parameters,
    set_parameters,
    use_vllm_wrapper,
)
from control_plane.tuning.kinds.llm.performance import urgencies
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.result import Described
from control_plane.tuning.settings import unknown_setting
from control_plane.tuning.simulation.costs import Speed, StepCost
from control_plane.tuning.simulation.gateway import simulate_gateway
from control_plane.tuning.simulation.overheads import Overheads
from control_plane.tuning.simulation.performance_model import PerformanceModel, rule_of_thumb_rows
from control_plane.tuning.simulation.steps import SimulatedLlm, llm_capacity_rps

SEQUENCES = (128, 64, 256, 32, 512, 16, 8)
BATCHED_TOKENS = (2048, 1024, 4096, 512, 8192, 256, 128, 64, 32)
# vLLM's scheduler follows this rule: every decode, and then prompts, cut to the budget.
RULE = "sarathi"


@dataclass(frozen=True)
class SequenceSettings:
    max_num_seqs: int
    max_num_batched_tokens: int

    def describe(self) -> Described:
        return {**asdict(self), "max_in_flight": llm_in_flight(self.max_num_seqs)}

    def changed(self, values: Mapping[str, str]) -> Self:
        if unknown := values.keys() - self.describe().keys():
            raise unknown_setting(min(unknown), asdict(self))
        sequences = whole_number(dict(values), "max_num_seqs", self.max_num_seqs, 1, 4096)
        tokens = whole_number(dict(values), "max_num_batched_tokens", self.max_num_batched_tokens, 1, 1 << 20)
        if tokens < sequences:
            raise BadInput("max_num_batched_tokens must be at least max_num_seqs")
        return type(self)(sequences, tokens)


@dataclass
class ExternalLlmPerformance(PerformanceModel[SequenceSettings]):
    long_run_requests = 4000
    # Its trials have few requests, so simulation is worth more of the time.
    long_run_share = 1 / 160
    structural_error = 0.06

    limits: LengthLimits
    base: SequenceSettings
    step_cost: StepCost
    max_measured_sequences: Annotated[int, Field(alias="most_sequences")]
    streams: bool = True
    # They also stand in for what cannot be seen, such as a full KV cache.
    slowdowns: list[float] = field(default_factory=list)
    overheads: Overheads = field(default_factory=Overheads)

    def settings_in(self, parts: Parts) -> SequenceSettings:
        return read_sequences(parts.served[parts.model])

    def configs_with(self, parts: Parts, settings: SequenceSettings, mix: Mix) -> Configs:
        write_sequences(config := copy_of(parts.written[parts.model]), settings)
        return parts.written | {parts.model: config}

    def candidates(
        self, previous: SequenceSettings, mix: Mix, *, may_lower: bool = False
    ) -> list[SequenceSettings]:
        grid = [
            SequenceSettings(sequences, tokens)
            for tokens in BATCHED_TOKENS
            for sequences in SEQUENCES
            if sequences <= min(tokens, max(self.max_measured_sequences, SEQUENCES[-1]))
        ]
        return list(dict.fromkeys([previous, self.base, *grid]))

    def rivals(self, settings: SequenceSettings, mix: Mix) -> list[SequenceSettings]:
        sequences, tokens = settings.max_num_seqs, settings.max_num_batched_tokens
        grid = [
            (sequences, 4 * tokens),
            (2 * sequences, tokens),
            (sequences, tokens // 4),
            (sequences // 2, tokens),
        ]
        return [SequenceSettings(*pair) for pair in grid if 1 <= pair[0] <= pair[1] <= 16384]

    def min_requests(self, settings: SequenceSettings) -> int:
        return max(48, 4 * settings.max_num_seqs)

    def unbatched(self, settings: SequenceSettings) -> SequenceSettings:
        return replace(settings, max_num_seqs=1)

    def rule_of_thumb(self, mix: Mix) -> SequenceSettings:
        return replace(self.base, max_num_seqs=max(rule_of_thumb_rows(mix)))

    def stored_slowdowns(self, settings: SequenceSettings) -> list[float]:
        return self.slowdowns

    def simulate(
        self, settings: SequenceSettings, schedule: Schedule, mix: Mix, speed: Speed, overheads: Overheads
    ) -> Timings:
        capacity = Capacity(llm_in_flight(settings.max_num_seqs), settings.max_num_seqs, streams=True)
        server = self._server(settings, schedule, mix, speed)
        prompts, outputs = schedule.prompt_tokens, schedule.output_tokens
        return simulate_gateway(schedule, mix, server, capacity, overheads.request_s, prompts, outputs)

    def capacity_rps(self, settings: SequenceSettings, schedule: Schedule, mix: Mix) -> float:
        server = self._server(settings, schedule, mix, Speed())
        return llm_capacity_rps(server, len(schedule), llm_in_flight(settings.max_num_seqs))

    def _server(self, settings: SequenceSettings, schedule: Schedule, mix: Mix, speed: Speed) -> SimulatedLlm:
        sequences, context = settings.max_num_seqs, self.limits.total_tokens
        kv_tokens = sequences * context
        limits = StepLimits(sequences, settings.max_num_batched_tokens, kv_tokens, sequences, context, False)
        cost = replace(self.step_cost, jitter=[1.0])
        return SimulatedLlm(
            schedule, schedule.output_tokens, urgencies(mix), limits, POLICIES[RULE], cost, speed, kv_tokens
        )


def read_sequences(config: ModelConfig) -> SequenceSettings:
    written = parameters(config)
    if not is_vllm(config):
        own = LlmSettings.read(written)
        return SequenceSettings(own.max_running_requests, own.step_token_budget)
    names = ("max_num_seqs", "max_num_batched_tokens")
    return SequenceSettings(128, 2048).changed({name: written[name] for name in names if name in written})


def write_sequences(config: ModelConfig, settings: SequenceSettings) -> None:
    if is_vllm(config):
        set_parameters(config, **asdict(settings))
        use_vllm_wrapper(config)
        return
    cap, budget = settings.max_num_seqs, settings.max_num_batched_tokens
    set_parameters(
        config, policy=RULE, preemption="false", max_running_requests=cap, step_token_budget=budget
    )
