"""Measures an LLM from outside, by the times of its tokens alone."""

import time
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from control_plane.errors import BadInput
from control_plane.load.calls import Outcome
from control_plane.load.driver import Run
from control_plane.load.makers import GenerationMaker
from control_plane.model_contract.parameters import whole_number
from control_plane.triton.configs import (
    copy_of,
    parameters,
)
from control_plane.tuning.budget import Budget
from control_plane.tuning.kinds.external_llm.performance import (
    SEQUENCES,
    ExternalLlmPerformance,
    SequenceSettings,
    read_sequences,
    write_sequences,
)
from control_plane.tuning.live.deployment import Deployment
from control_plane.tuning.live.live_model import Breakdown, LiveModel
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.simulation.costs import StepCost

_PROFILE_SHARE, _MAX_PROFILE_S = 0.15, 40
_SHORT_PROMPT_TOKENS, _OUTPUT_TOKENS, _REPEATS = 4, 16, 3
_UNKNOWN_CONTEXT_TOKENS = 131_072


class LiveExternalLlm(LiveModel[SequenceSettings]):
    def __init__(self, live: Deployment, parts: Parts, *, bare: bool = False) -> None:
        super().__init__(live, parts, bare=bare)
        model, config = self.job.model, parts.written[self.job.model]
        if self.job.request.input_data:
            raise BadInput(f"'{model}' takes no --input-data: give its lengths in a workload or a trace")
        self.base = read_sequences(config)
        self.previous = read_sequences(self.earlier_configs().get(model, config))
        context = whole_number(parameters(config), "max_context_tokens", _UNKNOWN_CONTEXT_TOKENS, 2, 1 << 20)
        if self.job.exported:
            context = min(context, self.job.exported.manifest(model).max_tokens)
        self.maker = GenerationMaker(model, self.texts(), context)
        self.maker.limits.refuse_oversized(self.job.workload, model)

    def profile(self, budget: Budget) -> ExternalLlmPerformance:
        """A lone prompt's TTFT is a step of that many tokens, and a crowd's TPOT one of that many decodes."""
        # One load serves for all of it, since a large model takes minutes to start.
        widest = max(self.base.max_num_seqs, self.previous.max_num_seqs, SEQUENCES[2])
        budget_tokens = max(self.base.max_num_batched_tokens, 4 * widest)
        self.activate(SequenceSettings(widest, budget_tokens), budget)
        ends_at = time.monotonic() + min(_PROFILE_SHARE * budget.total_s, _MAX_PROFILE_S)
        usual, long = np.percentile(self.draw(1000).prompt_tokens, [50, 99]).astype(int).tolist()
        longest = min(max(long, 64), budget_tokens, self.maker.limits.total_tokens - _OUTPUT_TOKENS)
        ttfts_s = {
            tokens: median(self._crowd(1, tokens, 1, budget)[0].first_output_s for _ in range(_REPEATS))
            for tokens in (_SHORT_PROMPT_TOKENS, min(usual, longest), longest)
        }
        rows, size, measured, took_s = [], 1, 1, 0.0
        while size <= widest and (size == 1 or time.monotonic() + 2 * took_s < ends_at):
            began_at = time.monotonic()
            for tokens in (_SHORT_PROMPT_TOKENS, min(usual, longest)):
                # Long enough for the first to be still decoding while the last is timed.
                outputs = _OUTPUT_TOKENS + size * tokens // budget_tokens
                crowd = self._crowd(size, tokens, outputs, budget)
                last = max(crowd, key=lambda outcome: outcome.first_output_s)
                rows.append((last.tpot_s, size, 0, size * (tokens + outputs // 2), 0))
            measured, size, took_s = size, 2 * size, time.monotonic() - began_at
        transport_s = max(0.0, ttfts_s[_SHORT_PROMPT_TOKENS] - rows[0][0])
        rows += [(max(s - transport_s, rows[0][0]), 0, tokens, 0, tokens**2) for tokens, s in ttfts_s.items()]
        table = np.array(rows).clip(min=0) + np.array([1e-6, 0, 0, 0, 0])
        return ExternalLlmPerformance(
            self.maker.limits, self.base, StepCost.fit(table[:, 0], table[:, 1:], transport_s), measured
        )

    def configs(self, settings: SequenceSettings) -> Configs:
        write_sequences(config := copy_of(self.parts.written[self.job.model]), settings)
        return {self.job.model: config}

    def _crowd(self, size: int, prompt_tokens: int, output_tokens: int, budget: Budget) -> list[Outcome]:
        output_tokens = min(output_tokens, self.maker.limits.total_tokens - prompt_tokens)
        prompts, outputs = np.full(size, prompt_tokens), np.full(size, output_tokens)
        crowd = replace(self.draw(size), prompt_tokens=prompts, output_tokens=outputs)
        return self.probe(self.probe_calls(crowd), size, budget).outcomes

    def _warm_up(self, settings: SequenceSettings, budget: Budget) -> None:
        self._crowd(4, _SHORT_PROMPT_TOKENS, 2, budget)

    def _watch(self) -> Breakdown:
        return _breakdown


def _breakdown(run: Run) -> tuple[dict[int, int], dict[str, float]]:
    return {}, {
        "to the first token": 1e3 * fmean(outcome.first_output_s for outcome in run.finished),
        "decode": 1e3 * fmean(outcome.last_at - (outcome.first_at or 0) for outcome in run.finished),
    }
