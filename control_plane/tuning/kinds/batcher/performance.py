"""A model under Triton's dynamic batcher, or an ensemble of them, as the simulator knows it."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from control_plane.errors import BadInput
from control_plane.load.driver import Run
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings, quantile
from control_plane.spec.mix import Mix
from control_plane.tuning.kinds.batcher.settings import BatchSettings, Layout, StageSettings
from control_plane.tuning.simulation.batches import Batcher, simulate_batches, turns_by_priority
from control_plane.tuning.simulation.costs import BatchCost
from control_plane.tuning.simulation.performance_model import PerformanceModel, rule_of_thumb_rows

BATCH_SIZES = (32, 16, 24, 48, 64, 12, 8, 6, 4, 3, 2, 1, 96, 128, 192, 256)
DELAYS_US = (0, 1000, 2000, 5000, 10_000, 25_000, 50_000, 100_000, 500_000)
_MATCHED_QUANTILE = 0.9
_SLOWDOWN_RANGE = (0.7, 4.0)
# Under this share of capacity, waits say more of the network than of the model.
_TELLING_LOAD = 0.3
# An urgent request waits for all that is in flight, so two batches should fit in this share of its target.
_IN_FLIGHT_SHARE = 0.5
_LONG_BATCH_PREFERENCE = 0.95
_RAISED_LIMIT_PREFERENCE = 0.97


@dataclass
class Measured:
    """The costs with one layout of instances and threads."""

    layouts: tuple[Layout, ...]
    stages: list[BatchCost]
    transport_s: float
    # Of a decoupled model: from its first response to its last, and between two.
    stream_s: float = 0.0
    tpot_s: float = 0.0
    # How much slower each open-loop run was than these costs say.
    slowdowns: list[float] = field(default_factory=list)

    @property
    def slowdown(self) -> float:
        """The promise must hold in a slow spell, but one stall long ago must not decide it."""
        return max(self.slowdowns[-2:], default=1.0)


@dataclass
class BatcherPerformance(PerformanceModel[BatchSettings]):
    trial_s = 20
    rehearsal_s = 4
    search_s = 4

    limits: LengthLimits
    base: BatchSettings
    streams: bool
    sizes_mix: bool
    # By stage, the largest batch that it is known to take. 0 leaves its batching as it is.
    most_rows: tuple[int, ...]
    has_own_levels: bool = False
    measured: list[Measured] = field(default_factory=list)

    def candidates(
        self, previous: BatchSettings, mix: Mix, *, may_lower: bool = False
    ) -> list[BatchSettings]:
        most_delay_us = round(1e6 * min(mix.max_batch_delay_s, 3600))
        # Clients may have come to rely on what an earlier tune allowed.
        promised = [
            1 if may_lower else max(stage.max_rows, min(before.max_rows, most))
            for stage, before, most in zip(self.base.stages, previous.stages, self.most_rows, strict=True)
        ]
        grid = [
            self._batching(each.layouts, (rows,), delay_us, promised)
            for delay_us, rows, each in itertools.product(
                DELAYS_US, (*BATCH_SIZES, *filter(None, self.most_rows)), self.measured
            )
            # A batch of one never waits.
            if delay_us <= most_delay_us and (not delay_us or min(rows, max(self.most_rows)) > 1)
        ]
        existing = [
            _delayed_at_most(replace(each, priority_levels=0), most_delay_us)
            for each in (self.base, previous)
            if self.knows(each)
            and all(
                least <= stage.max_rows <= max(most, own.max_rows)
                for least, stage, most, own in zip(
                    promised, each.stages, self.most_rows, self.base.stages, strict=True
                )
            )
        ]
        return list(dict.fromkeys(grid + existing if may_lower else existing + grid))

    def rivals(self, settings: BatchSettings, mix: Mix) -> list[BatchSettings]:
        return [
            each
            for each in self.candidates(settings, mix)
            if each != settings
            and all(stage.delay_us in (0, 5000) and stage.rows.bit_count() == 1 for stage in each.stages)
        ][:48]

    def quick_requests(self, settings: BatchSettings) -> int:
        return max(2000, self.least_requests(settings))

    def variants(self, settings: BatchSettings, mix: Mix) -> list[BatchSettings]:
        (first, *others) = settings.stages
        if (
            len(mix.priorities) < 2
            or others
            or self.has_own_levels
            or not (first.batches and self.most_rows[0])
        ):
            return []
        return [replace(settings, priority_levels=mix.priorities[-1])]

    def preference(self, settings: BatchSettings, mix: Mix) -> float:
        pairs = list(zip(settings.stages, self._costs(settings).stages, self.base.stages, strict=True))
        batch_s = sum(float(cost.rows.at(stage.rows)) for stage, cost, _ in pairs if stage.rows > 1)
        is_long = 2 * batch_s > _IN_FLIGHT_SHARE * mix.first_output_s
        is_raised = any(stage.max_rows > before.max_rows for stage, _, before in pairs)
        return _LONG_BATCH_PREFERENCE**is_long * _RAISED_LIMIT_PREFERENCE**is_raised

    def least_requests(self, settings: BatchSettings) -> int:
        return min(16 * settings.in_flight, 4096)

    def unbatched(self, settings: BatchSettings) -> BatchSettings:
        return self._batching(settings.layouts, (1,), 0)

    def rule_of_thumb(self, mix: Mix) -> BatchSettings | None:
        if max(self.most_rows) < 2:
            return None
        delay_us = round(1e6 * min(mix.max_batch_delay_s, mix.first_output_s / 2, 3600))
        return self._batching(self.base.layouts, rule_of_thumb_rows(mix), delay_us)

    def family(self, settings: BatchSettings) -> tuple[Layout, ...]:
        return settings.layouts

    def shares_costs(self, one: BatchSettings, other: BatchSettings) -> bool:
        return one.layouts == other.layouts

    def knows(self, settings: BatchSettings) -> bool:
        return any(each.layouts == settings.layouts for each in self.measured)

    def simulate(self, settings: BatchSettings, schedule: Schedule, mix: Mix) -> Timings:
        return self._simulate(settings, schedule, mix, self._costs(settings).slowdown)

    def learn(self, settings: BatchSettings, schedule: Schedule, run: Run, mix: Mix) -> None:
        """Finds how much slower the cost model must be for the same arrivals to wait as long."""
        seen_s = Timings.of(run).first_output_s
        answered = float(np.isfinite(seen_s).mean()) if len(seen_s) else 0
        is_light = schedule.rate_rps < _TELLING_LOAD * self.capacity_rps(settings, schedule, mix)
        if not answered or (is_light and answered == 1):
            return
        share = _MATCHED_QUANTILE * answered
        low, high = _SLOWDOWN_RANGE
        for _ in range(10):
            middle = (low * high) ** 0.5
            simulated_s = self._simulate(settings, schedule, mix, middle).first_output_s[: len(seen_s)]
            low, high = (
                (middle, high) if quantile(simulated_s, share) < quantile(seen_s, share) else (low, middle)
            )
        self._costs(settings).slowdowns.append(high)

    def _costs(self, settings: BatchSettings) -> Measured:
        for each in self.measured:
            if each.layouts == settings.layouts:
                return each
        measured = "; ".join(
            ", ".join(
                f"{layout.instances} instances of {layout.threads or 'all'} threads"
                for layout in each.layouts
            )
            for each in self.measured
        )
        raise BadInput(f"the profile has no costs for those instances and threads, only for: {measured}")

    def _batching(
        self,
        layouts: tuple[Layout, ...],
        rows: tuple[int, ...],
        delay_us: int,
        promised: list[int] | None = None,
    ) -> BatchSettings:
        """Only the member that costs most waits for a fuller batch."""
        costs_s = [
            float(cost.rows.at(1)) * (most > 1)
            for cost, most in zip(self.measured[0].stages, self.most_rows, strict=True)
        ]
        stages = []
        for index, stage in enumerate(self.base.with_layouts(layouts).stages):
            if most := self.most_rows[index]:
                preferred = tuple(sorted({min(each, most) for each in rows}))
                own_delay_us = delay_us if index == costs_s.index(max(costs_s)) else 0
                least = promised[index] if promised else stage.max_rows
                stage = stage.batching(preferred, own_delay_us, max(least, *preferred))
            stages.append(stage)
        return BatchSettings(tuple(stages))

    def _simulate(self, settings: BatchSettings, schedule: Schedule, mix: Mix, slowdown: float) -> Timings:
        measured, in_flight = self._costs(settings), settings.in_flight
        done_at, started_at = schedule.at_s, None
        for stage, cost in zip(settings.stages, measured.stages, strict=True):
            batcher = self._batcher(stage, in_flight, cost)
            if started_at is None:
                started_at, done_at = simulate_batches(
                    done_at, schedule.prompt_tokens, batcher, cost, slowdown
                )
                continue
            order = np.argsort(done_at, kind="stable")
            done_at[order] = simulate_batches(
                done_at[order], schedule.prompt_tokens[order], batcher, cost, slowdown
            )[1]
        if len(mix.priorities) > 1 and started_at is not None:
            # Without Triton's own levels, a request's place is fixed when the gateway lets it through.
            freed_at = np.concatenate([np.zeros(in_flight), np.sort(done_at)])[: len(done_at)]
            turn_at = started_at if settings.priority_levels else np.maximum(schedule.at_s, freed_at)
            priorities = np.array([each.priority for each in mix.classes])[schedule.classes]
            done_at = done_at[turns_by_priority(schedule.at_s, priorities, turn_at)]
        first_s = (done_at - schedule.at_s - measured.stream_s).clip(min=0) + measured.transport_s
        return Timings(schedule.at_s, first_s, np.full(len(first_s), measured.tpot_s), schedule.classes)

    def _batcher(self, stage: StageSettings, in_flight: int, cost: BatchCost) -> Batcher:
        instances = stage.layout.instances
        if self.streams:
            # What it does inside is unknown, so its measured concurrency stands in for a batch.
            return Batcher(max(1, int(cost.rows.knots[-1])), (), 0, instances)
        rows = max(1, min(stage.max_rows, in_flight // instances)) if stage.batches else 1
        preferred = tuple(min(each, rows) for each in stage.preferred_rows)
        return Batcher(rows, preferred, stage.delay_us / 1e6, instances, self.sizes_mix)


def _delayed_at_most(settings: BatchSettings, delay_us: int) -> BatchSettings:
    stages = (replace(stage, delay_us=min(stage.delay_us, delay_us)) for stage in settings.stages)
    return replace(settings, stages=tuple(stages))
