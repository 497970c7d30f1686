"""An LLM that shows nothing of its steps, such as vLLM, simulated as an engine that fills a token budget."""

from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np

from control_plane.engine.settings import whole_number
from control_plane.errors import BadInput
from control_plane.load.driver import Run
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings, quantile
from control_plane.scheduling.gate import decoder_in_flight
from control_plane.scheduling.policies import POLICIES
from control_plane.scheduling.steps import StepLimits
from control_plane.spec.mix import Mix
from control_plane.tuning.kinds.llm.performance import urgencies
from control_plane.tuning.result import Described
from control_plane.tuning.settings import unknown_setting
from control_plane.tuning.simulation.costs import StepCost
from control_plane.tuning.simulation.performance_model import PerformanceModel, rule_of_thumb_rows
from control_plane.tuning.simulation.steps import simulate_steps

SEQUENCES = (128, 64, 256, 32, 512, 16, 8)
BATCHED_TOKENS = (2048, 1024, 4096, 512, 8192, 256, 128, 64, 32)
# vLLM's scheduler follows this rule: every decode, and then prompts, cut to the budget.
RULE = "sarathi"
_SLOWDOWN_RANGE = (0.6, 4.0)


@dataclass(frozen=True)
class SequenceSettings:
    max_num_seqs: int
    max_num_batched_tokens: int

    def describe(self) -> Described:
        return {**asdict(self), "max_in_flight": decoder_in_flight(self.max_num_seqs)}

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
    trial_s = 45
    rehearsal_s = 20
    search_s = 12

    limits: LengthLimits
    base: SequenceSettings
    step_cost: StepCost
    most_sequences: int  # that were measured together
    streams: bool = True
    # How much slower each open-loop run was than the costs say.
    slowdowns: list[float] = field(default_factory=list)

    def candidates(
        self, previous: SequenceSettings, mix: Mix, *, may_lower: bool = False
    ) -> list[SequenceSettings]:
        grid = [
            SequenceSettings(sequences, tokens)
            for tokens in BATCHED_TOKENS
            for sequences in SEQUENCES
            if sequences <= min(tokens, max(self.most_sequences, SEQUENCES[-1]))
        ]
        return list(dict.fromkeys([self.base, previous, *grid]))

    def rivals(self, settings: SequenceSettings, mix: Mix) -> list[SequenceSettings]:
        sequences, tokens = settings.max_num_seqs, settings.max_num_batched_tokens
        grid = [
            (sequences, 4 * tokens),
            (2 * sequences, tokens),
            (sequences, tokens // 4),
            (sequences // 2, tokens),
        ]
        return [SequenceSettings(*each) for each in grid if 1 <= each[0] <= each[1] <= 16384]

    def quick_requests(self, settings: SequenceSettings) -> int:
        return min(max(100, 2 * settings.max_num_seqs), 500)

    def least_requests(self, settings: SequenceSettings) -> int:
        return max(48, 2 * min(settings.max_num_seqs, self.most_sequences))

    def unbatched(self, settings: SequenceSettings) -> SequenceSettings:
        return replace(settings, max_num_seqs=1)

    def rule_of_thumb(self, mix: Mix) -> SequenceSettings:
        return replace(self.base, max_num_seqs=max(rule_of_thumb_rows(mix)))

    def family(self, settings: SequenceSettings) -> Hashable:
        return settings.max_num_batched_tokens

    def shares_costs(self, one: SequenceSettings, other: SequenceSettings) -> bool:
        return True

    def simulate(self, settings: SequenceSettings, schedule: Schedule, mix: Mix) -> Timings:
        return self._simulate(settings, schedule, mix, max(self.slowdowns[-2:], default=1.0))

    def learn(self, settings: SequenceSettings, schedule: Schedule, run: Run, mix: Mix) -> None:
        """Finds how much slower the costs must be for the same requests to take as long. That also stands in
        for what cannot be seen, such as a full KV cache."""
        seen_s = Timings.of(run).whole_s(schedule.output_tokens[: len(run.outcomes)])
        if not (len(seen_s) and (share := 0.9 * float(np.isfinite(seen_s).mean()))):
            return
        low, high = _SLOWDOWN_RANGE
        for _ in range(8):
            middle = (low * high) ** 0.5
            simulated_s = self._simulate(settings, schedule, mix, middle).whole_s(schedule.output_tokens)
            is_faster = quantile(simulated_s[: len(seen_s)], share) < quantile(seen_s, share)
            low, high = (middle, high) if is_faster else (low, middle)
        self.slowdowns.append(high)

    def _simulate(self, settings: SequenceSettings, schedule: Schedule, mix: Mix, slowdown: float) -> Timings:
        sequences, context = settings.max_num_seqs, self.limits.total_tokens
        limits = StepLimits(
            sequences, settings.max_num_batched_tokens, sequences * context, sequences, context, False
        )
        cost = replace(self.step_cost, jitter=[slowdown])
        return simulate_steps(schedule, limits, POLICIES[RULE], cost, urgencies(mix))
