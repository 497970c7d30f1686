"""A server's settings are the flags that it is started with, and what the gateway lets into it at once."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from control_plane.errors import BadInput
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings
from control_plane.model_contract.parameters import whole_number
from control_plane.model_contract.vllm import SCHEDULER_CLASS
from control_plane.scheduling.admission.queue import Capacity, llm_in_flight
from control_plane.scheduling.steps.policies import DEFAULT_POLICY, POLICIES
from control_plane.scheduling.steps.step import StepLimits
from control_plane.spec.mix import Mix
from control_plane.tuning.kinds.external_llm.performance import RULE, SEQUENCES
from control_plane.tuning.kinds.llm.performance import urgencies
from control_plane.tuning.launch import SCHEDULER_FLAG, SEQUENCES_FLAG, TOKENS_FLAG, Flags
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.result import Described
from control_plane.tuning.settings import unknown_setting
from control_plane.tuning.simulation.costs import Speed, StepCost
from control_plane.tuning.simulation.gateway import simulate_gateway
from control_plane.tuning.simulation.overheads import Overheads
from control_plane.tuning.simulation.performance_model import PerformanceModel, rule_of_thumb_rows
from control_plane.tuning.simulation.steps import SimulatedLlm, llm_capacity_rps

MAX_IN_FLIGHT = 4096
_SMALL_LIMITS = (4, 2)
# A start of a large model takes minutes, and a flag is one more thing to keep right.
_UNCHANGED_PREFERENCE = 1.03


@dataclass(frozen=True)
class ServerSettings:
    flags: Flags = ()  # put into the user's command
    max_in_flight: int = 0  # or as the gateway finds for itself

    def describe(self) -> Described:
        return {**dict(self.flags), "max_in_flight": self.max_in_flight or "automatic"}

    def changed(self, values: Mapping[str, str]) -> Self:
        if unknown := values.keys() - {"max_in_flight"}:
            raise unknown_setting(min(unknown), ["max_in_flight"])
        limit = whole_number(dict(values), "max_in_flight", self.max_in_flight, 0, MAX_IN_FLIGHT)
        return replace(self, max_in_flight=limit)


@dataclass
class Variant:
    """The server as it runs with one combination of the flags that cannot be simulated."""

    flags: Flags
    step_cost: StepCost
    max_measured: int  # streams at once
    slots: int
    has_scheduler: bool
    slowdowns: list[float] = field(default_factory=list)


@dataclass
class ServedLlmPerformance(PerformanceModel[ServerSettings]):
    long_run_requests = 4000
    long_run_share = 1 / 160
    structural_error = 0.06

    limits: LengthLimits
    base: ServerSettings
    variants_measured: list[Variant]  # the first is the command as it was given
    step_tokens: int  # as given, or else assumed
    # What vLLM's flags may be set to. Empty for any other server, and for one that is not Headway's to start.
    token_choices: tuple[int, ...] = ()
    sequence_choices: tuple[int, ...] = ()
    takes_scheduler: bool = False
    streams: bool = True
    overheads: Overheads = field(default_factory=Overheads)

    def settings_in(self, parts: Parts) -> ServerSettings:
        raise BadInput(
            "this profile is of an OpenAI-compatible server, which has no Triton config to simulate"
        )

    def configs_with(self, parts: Parts, settings: ServerSettings, mix: Mix) -> Configs:
        return parts.written

    def candidates(
        self, previous: ServerSettings, mix: Mix, *, may_lower: bool = False
    ) -> list[ServerSettings]:
        """The gateway's limit is what caps the batch, so settings that differ in no more need no restart."""
        known = previous if self.knows(previous) else self.base
        grid = [
            ServerSettings(flags, limit)
            for variant in self.variants_measured
            for flags in self._flag_choices(variant)
            for limit in self._limits(ServerSettings(flags))
        ]
        return list(dict.fromkeys([replace(known, max_in_flight=self._capacity(known).limit_rows), *grid]))

    def rivals(self, settings: ServerSettings, mix: Mix) -> list[ServerSettings]:
        return [replace(settings, max_in_flight=limit) for limit in self._limits(settings)]

    def preference(self, settings: ServerSettings) -> float:
        return 1 / _UNCHANGED_PREFERENCE if settings.flags else 1.0

    def knows(self, settings: ServerSettings) -> bool:
        others = {flag for flag, _ in settings.flags} - {flag for flag, _ in self._variant(settings).flags}
        return others <= {SEQUENCES_FLAG, TOKENS_FLAG, SCHEDULER_FLAG}

    def min_requests(self, settings: ServerSettings) -> int:
        return max(48, 4 * min(self._capacity(settings).limit_rows, self._variant(settings).max_measured))

    def unbatched(self, settings: ServerSettings) -> ServerSettings:
        return replace(settings, max_in_flight=1)

    def rule_of_thumb(self, mix: Mix) -> ServerSettings:
        return replace(self.base, max_in_flight=max(rule_of_thumb_rows(mix)))

    def family(self, settings: ServerSettings) -> Hashable:
        return self._variant(settings).flags

    def stored_slowdowns(self, settings: ServerSettings) -> list[float]:
        return self._variant(settings).slowdowns

    def simulate(
        self, settings: ServerSettings, schedule: Schedule, mix: Mix, speed: Speed, overheads: Overheads
    ) -> Timings:
        server, capacity = self._server(settings, schedule, mix, speed), self._capacity(settings)
        prompts, outputs = schedule.prompt_tokens, schedule.output_tokens
        return simulate_gateway(schedule, mix, server, capacity, overheads.request_s, prompts, outputs)

    def capacity_rps(self, settings: ServerSettings, schedule: Schedule, mix: Mix) -> float:
        server = self._server(settings, schedule, mix, Speed())
        return llm_capacity_rps(server, len(schedule), self._capacity(settings).limit_rows)

    def _flag_choices(self, variant: Variant) -> list[Flags]:
        schedulers: list[Flags] = [(), ((SCHEDULER_FLAG, SCHEDULER_CLASS),)]
        # vLLM refuses more sequences than tokens.
        sized = {
            ((TOKENS_FLAG, str(tokens)), (SEQUENCES_FLAG, str(min(sequences, tokens)))): None
            for tokens in self.token_choices
            for sequences in self.sequence_choices
        }
        return [
            (*variant.flags, *sizes, *scheduler)
            for scheduler in schedulers[: 1 + (self.takes_scheduler and not variant.has_scheduler)]
            for sizes in [(), *sized]
        ]

    def _limits(self, settings: ServerSettings) -> list[int]:
        slots, measured = self._slots(settings), max(self._variant(settings).max_measured, SEQUENCES[-1])
        below = [limit for limit in (*SEQUENCES, *_SMALL_LIMITS) if limit < slots and limit <= measured]
        return below + [llm_in_flight(slots)] * (slots <= measured)

    def _variant(self, settings: ServerSettings) -> Variant:
        matching = (variant for variant in self.variants_measured if {*variant.flags} <= {*settings.flags})
        return max(matching, key=lambda variant: len(variant.flags))

    def _slots(self, settings: ServerSettings) -> int:
        given = dict(settings.flags).get(SEQUENCES_FLAG) if self.token_choices else None
        return int(given or self._variant(settings).slots)

    def _capacity(self, settings: ServerSettings) -> Capacity:
        slots = self._slots(settings)
        limit = settings.max_in_flight or llm_in_flight(slots)
        preempts = (
            self._variant(settings).has_scheduler or (SCHEDULER_FLAG, SCHEDULER_CLASS) in settings.flags
        )
        return Capacity(limit, min(slots, limit), streams=True, preempts=preempts)

    def _server(self, settings: ServerSettings, schedule: Schedule, mix: Mix, speed: Speed) -> SimulatedLlm:
        slots, context = self._slots(settings), self.limits.total_tokens
        given = dict(settings.flags).get(TOKENS_FLAG) if self.token_choices else None
        preempts, kv_tokens = self._capacity(settings).preempts, slots * context
        limits = StepLimits(slots, int(given or self.step_tokens), kv_tokens, slots, context, preempts)
        cost, policy = (
            replace(self._variant(settings).step_cost, jitter=[1.0]),
            DEFAULT_POLICY if preempts else RULE,
        )
        return SimulatedLlm(
            schedule, schedule.output_tokens, urgencies(mix), limits, POLICIES[policy], cost, speed, kv_tokens
        )
