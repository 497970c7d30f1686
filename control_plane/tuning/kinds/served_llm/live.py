"""Measures an OpenAI-compatible server from outside, through the gateway."""

from contextlib import suppress
from dataclasses import replace

import yaml

from control_plane.errors import BadInput, HeadwayError
from control_plane.files import write_atomically
from control_plane.load.openai_calls import CompletionMaker
from control_plane.model_contract.vllm import KNOWN_VERSIONS, is_known
from control_plane.triton.configs import parameter
from control_plane.triton.connection import LoadFailed
from control_plane.tuning.budget import Budget
from control_plane.tuning.kinds.external_llm.performance import BATCHED_TOKENS
from control_plane.tuning.kinds.external_llm.profile import (
    UNKNOWN_CONTEXT_TOKENS,
    breakdown,
    measure_steps,
    warm_up,
)
from control_plane.tuning.kinds.served_llm.deployment import ServedDeployment, configs_of, settings_in
from control_plane.tuning.kinds.served_llm.performance import (
    MAX_IN_FLIGHT,
    ServedLlmPerformance,
    ServerSettings,
    Variant,
)
from control_plane.tuning.launch import SCHEDULER_FLAG, SEQUENCES_FLAG, TOKENS_FLAG, Flags
from control_plane.tuning.live.live_model import Breakdown, LiveModel
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.result import ServerSetup
from control_plane.tuning.route import Route
from control_plane.tuning.simulation.overheads import Overheads

# vLLM's defaults on most devices, for a server that does not say.
_USUAL_SLOTS, _USUAL_STEP_TOKENS = 256, 2048
_WIDEST = 512
# The gateway's own port is 8000.
_SHOWN_PORT = 8080


class LiveServedLlm(LiveModel[ServerSettings]):
    live: ServedDeployment

    def __init__(self, live: ServedDeployment, parts: Parts, budget: Budget, *, is_verifying: bool) -> None:
        super().__init__(live, parts)
        model, self._launch = self.job.model, self.job.request.launch
        self.base, self.overheads = ServerSettings(), Overheads(route=Route("gateway_http"))
        earlier = self.earlier_configs()
        tuned = settings_in(earlier, model) if earlier else self.base
        # Another command's flags say nothing of this one, and a running server has its own.
        is_same = earlier and parameter(earlier[model], "server") == parameter(parts.written[model], "server")
        self.previous = tuned if is_same or is_verifying else self.base
        self.previous = self.previous if self._launch else replace(self.previous, flags=())
        with budget.paused():
            live.start(self.previous.flags if is_verifying else self._widened(()))
        self.maker = CompletionMaker(model, self.texts(), self._context_tokens())
        self.maker.limits.refuse_oversized(self.job.workload, model)

    def profile(self, budget: Budget) -> ServedLlmPerformance:
        launch, vllm = self._launch, self._launch if self._launch and self._launch.is_vllm else None
        step_tokens = (vllm and vllm.number(TOKENS_FLAG)) or _USUAL_STEP_TOKENS
        variants = [self._variant((), step_tokens, budget)]
        takes_scheduler = bool(vllm) and self._takes_scheduler()
        for flags in filter(None, launch.combinations() if launch else ()):
            try:
                variants.append(self._variant(flags, step_tokens, budget))
            except LoadFailed as error:
                self.notes.append(f"{' '.join(map(' '.join, flags))} was left out, since {error}")
        performance = ServedLlmPerformance(self.maker.limits, self.base, variants, step_tokens)
        if vllm:
            performance.token_choices = vllm.numbers_for(TOKENS_FLAG) or BATCHED_TOKENS
            performance.sequence_choices = vllm.numbers_for(SEQUENCES_FLAG) or (
                max(variants[0].slots, _USUAL_SLOTS),
            )
            performance.takes_scheduler = takes_scheduler
        return performance

    def configs(self, settings: ServerSettings) -> Configs:
        return configs_of(self.parts, settings)

    def activate(self, settings: ServerSettings, budget: Budget, configs: Configs | None = None) -> None:
        """A large model takes longer to start than a whole budget, so that time does not count."""
        with budget.paused():
            self.live.start(settings.flags)
        super().activate(settings, budget)

    def take_route(self, overheads: Overheads) -> None:
        super().take_route(replace(overheads, route=Route("gateway_http")))

    def hand_over(self, settings: ServerSettings) -> ServerSetup:
        path = self.job.tuned_path(self.job.model).with_suffix(".gateway.yaml")
        content = yaml.safe_dump({"models": {self.job.model: {"max_in_flight": settings.max_in_flight}}})
        write_atomically(path, f"# Written by 'headway tune', for {self.mix}.\n{content}")
        if not self._launch:
            return ServerSetup(self.live.url, path)
        command = self._launch.with_flags(settings.flags).shown(_SHOWN_PORT)
        return ServerSetup(f"http://127.0.0.1:{_SHOWN_PORT}/v1", path, command, self.live.starts)

    def _variant(self, flags: Flags, step_tokens: int, budget: Budget) -> Variant:
        self.activate(ServerSettings(widened := self._widened(flags), MAX_IN_FLIGHT), budget)
        if (context_tokens := self._context_tokens()) < self.maker.limits.total_tokens:
            try:
                replace(self.maker.limits, total_tokens=context_tokens).refuse_oversized(
                    self.job.workload, self.job.model
                )
            except BadInput as error:
                raise LoadFailed(str(error)) from None
            self.maker.limits = replace(self.maker.limits, total_tokens=context_tokens)
        steered_slots = self.live.scheduler_slots()
        steps = measure_steps(self, _WIDEST, int(dict(widened).get(TOKENS_FLAG, step_tokens)), budget)
        own = self._launch.with_flags(flags) if self._launch and self._launch.is_vllm else None
        slots = (own and own.number(SEQUENCES_FLAG)) or steered_slots or steps.slots
        return Variant(
            flags,
            steps.cost,
            steps.max_measured,
            slots or max(steps.max_measured, _USUAL_SLOTS),
            bool(steered_slots),
        )

    def _widened(self, flags: Flags) -> Flags:
        """The command as it is serves for the profile, unless it holds vLLM below what is worth measuring."""
        launch = self._launch
        if not (launch and launch.is_vllm):
            return flags
        sequences, tokens = (
            launch.number(SEQUENCES_FLAG) or _USUAL_SLOTS,
            launch.number(TOKENS_FLAG) or _USUAL_STEP_TOKENS,
        )
        if sequences >= _USUAL_SLOTS // 2 and tokens >= _USUAL_STEP_TOKENS:
            return flags
        return (
            *flags,
            (TOKENS_FLAG, str(max(tokens, _USUAL_STEP_TOKENS))),
            (SEQUENCES_FLAG, str(max(sequences, _USUAL_SLOTS))),
        )

    def _takes_scheduler(self) -> bool:
        assert self._launch
        if self._launch.value(SCHEDULER_FLAG) or SCHEDULER_FLAG in dict(self._launch.choices):
            return False
        if not is_known(version := str(self.live.ask("/version")["version"])):
            known = " and ".join(KNOWN_VERSIONS)
            self.notes.append(
                f"Headway's scheduler was not tried: it knows vLLM {known}, and this is {version}"
            )
        return is_known(version)

    def _context_tokens(self) -> int:
        card = self.live.card()
        if card.get("owned_by") == "llamacpp":
            with suppress(HeadwayError, LookupError, TypeError):
                # It keeps the last place of a slot for itself.
                return int(self.live.ask("/props")["default_generation_settings"]["n_ctx"]) - 1
        return tokens if type(tokens := card.get("max_model_len")) is int else UNKNOWN_CONTEXT_TOKENS

    def _warm_up(self, settings: ServerSettings, budget: Budget) -> None:
        warm_up(self, budget)

    def _watch(self) -> Breakdown:
        return breakdown
