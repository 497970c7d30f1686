"""An LLM in Triton that is measured from outside."""

from control_plane.errors import BadInput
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
from control_plane.tuning.kinds.external_llm.profile import (
    UNKNOWN_CONTEXT_TOKENS,
    breakdown,
    measure_steps,
    warm_up,
)
from control_plane.tuning.live.deployment import Deployment
from control_plane.tuning.live.live_model import Breakdown, LiveModel
from control_plane.tuning.parts import Configs, Parts


class LiveExternalLlm(LiveModel[SequenceSettings]):
    def __init__(self, live: Deployment, parts: Parts, *, bare: bool = False) -> None:
        super().__init__(live, parts, bare=bare)
        model, config = self.job.model, parts.written[self.job.model]
        if self.job.request.input_data:
            raise BadInput(f"'{model}' takes no --input-data: give its lengths in a workload or a trace")
        self.base = read_sequences(config)
        self.previous = read_sequences(self.earlier_configs().get(model, config))
        context = whole_number(parameters(config), "max_context_tokens", UNKNOWN_CONTEXT_TOKENS, 2, 1 << 20)
        if self.job.exported:
            context = min(context, self.job.exported.manifest(model).max_tokens)
        self.maker = GenerationMaker(model, self.texts(), context)
        self.maker.limits.refuse_oversized(self.job.workload, model)

    def profile(self, budget: Budget) -> ExternalLlmPerformance:
        # One load serves for all of it, since a large model takes minutes to start.
        widest = max(self.base.max_num_seqs, self.previous.max_num_seqs, SEQUENCES[2])
        budget_tokens = max(self.base.max_num_batched_tokens, 4 * widest)
        self.activate(SequenceSettings(widest, budget_tokens), budget)
        steps = measure_steps(self, widest, budget_tokens, budget)
        return ExternalLlmPerformance(self.maker.limits, self.base, steps.cost, steps.max_measured)

    def configs(self, settings: SequenceSettings) -> Configs:
        write_sequences(config := copy_of(self.parts.written[self.job.model]), settings)
        return {self.job.model: config}

    def _warm_up(self, settings: SequenceSettings, budget: Budget) -> None:
        warm_up(self, budget)

    def _watch(self) -> Breakdown:
        return breakdown
