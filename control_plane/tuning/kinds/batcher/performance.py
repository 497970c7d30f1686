"""A model under Triton's dynamic batcher, or an ensemble of them, as the simulator knows it."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from control_plane.errors import BadInput
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings
from control_plane.scheduling.admission.queue import Capacity
from control_plane.spec.mix import Mix
from control_plane.tuning.kinds.batcher.merging import Merging
from control_plane.tuning.kinds.batcher.settings import (
    BatchSettings,
    Layout,
    StageSettings,
    configs_with,
    read_settings,
)
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.simulation.costs import BatchCost, Speed
from control_plane.tuning.simulation.dynamic_batcher import Batcher, SimulatedBatchers
from control_plane.tuning.simulation.gateway import SimulatedServer, never_refusing, simulate_gateway
from control_plane.tuning.simulation.merging import MergedCalls
from control_plane.tuning.simulation.overheads import Overheads
from control_plane.tuning.simulation.performance_model import PerformanceModel, rule_of_thumb_rows

BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
# Delays are tried as shares of a full batch's time.
_DELAY_SHARES = (0.05, 0.15, 0.4)
_NEARBY_SHARES = (0.75, 0.85, 1.15, 1.3)
# A delay slows every request at a light load, and larger batches take more memory.
_DELAY_PREFERENCE, _DOUBLING_PREFERENCE = 0.98, 0.995
_UNLIMITED = 1 << 20


@dataclass
class Measured:
    """The costs with one layout of instances and threads."""

    layouts: tuple[Layout, ...]
    stages: list[BatchCost]
    transport_s: float
    # Of a decoupled model: from its first response to its last, and between two.
    stream_s: float = 0.0
    tpot_s: float = 0.0
    slowdowns: list[float] = field(default_factory=list)
    # By stage, what its costs are fitted to: a size in requests, its mean seconds, and how often it was seen.
    samples: list[list[tuple[float, float, float]]] = field(default_factory=list)


@dataclass
class BatcherPerformance(PerformanceModel[BatchSettings]):
    long_run_requests = 20_000
    structural_error = 0.015

    limits: LengthLimits
    base: BatchSettings
    streams: bool
    sizes_mix: bool
    # By stage, the largest batch that it is known to take. 0 leaves its batching as it is.
    row_limits: Annotated[tuple[int, ...], Field(alias="most_rows")]
    # Whether its own levels, or a setting that excludes any, leave no room for Headway's.
    has_own_levels: bool = False
    measured: list[Measured] = field(default_factory=list)
    # The members that batch requests of any size, though `sizes_mix` says that some other does not.
    ragged_stages: tuple[str, ...] = ()
    reads_text: bool = False  # so that the gateway can tell a long request from a short one
    overheads: Overheads = field(default_factory=Overheads)
    merging: Merging | None = None  # what the probe showed to be safe

    def settings_in(self, parts: Parts) -> BatchSettings:
        return read_settings(parts)

    def configs_with(self, parts: Parts, settings: BatchSettings, mix: Mix) -> Configs:
        return configs_with(parts, settings, mix)

    def candidates(
        self, previous: BatchSettings, mix: Mix, *, may_lower: bool = False
    ) -> list[BatchSettings]:
        first = self._allowed(previous if self.knows(previous) else self.base, mix)
        # Clients may have come to rely on what an earlier tune allowed.
        promised = [1 if may_lower else stage.max_rows for stage in first.stages]
        grid = [
            self._batching(measured.layouts, (rows,), 0, promised)
            for measured in self.measured
            for rows in self._usable_sizes(measured, mix)
        ]
        own = replace(self._allowed(self.base, mix), priority_levels=0)
        keeps_promise = all(stage.max_rows >= rows for stage, rows in zip(own.stages, promised, strict=True))
        return list(dict.fromkeys([first, *[own] * keeps_promise, *grid]))

    def refinements(self, settings: BatchSettings, in_force: BatchSettings, mix: Mix) -> list[BatchSettings]:
        rows = max(stage.rows for stage in settings.stages)
        pairs = zip(settings.stages, in_force.stages, strict=True)
        promised = [min(stage.max_rows, before.max_rows) for stage, before in pairs]
        batch_s = max(float(cost.rows.at(rows)) for cost in self.costs(settings).stages)
        delays_us = {
            int(float(f"{1e6 * min(share * batch_s, mix.max_batch_delay_s):.2g}"))
            for share in (_DELAY_SHARES if rows > 1 else ())
        }
        nearby = sorted({max(1, round(share * rows)) for share in _NEARBY_SHARES})
        grid = [*((size, 0) for size in nearby), *((rows, delay_us) for delay_us in sorted(delays_us))]
        refined = (self._batching(settings.layouts, (size,), delay_us, promised) for size, delay_us in grid)
        return [self._allowed(candidate, mix) for candidate in refined]

    def rivals(self, settings: BatchSettings, mix: Mix) -> list[BatchSettings]:
        return [
            rival
            for rival in self.candidates(settings, mix)
            if rival != settings and all(stage.rows.bit_count() == 1 for stage in rival.stages)
        ]

    def variants(self, settings: BatchSettings, mix: Mix) -> list[BatchSettings]:
        (first, *others) = settings.stages
        can_order = first.batches and self.row_limits[0] and not (others or self.has_own_levels)
        wanted = len(mix.priorities) > 1 and can_order
        return [replace(settings, priority_levels=mix.priorities[-1])] if wanted else []

    def preference(self, settings: BatchSettings) -> float:
        doublings = math.log2(max(stage.rows for stage in settings.stages))
        is_delayed = any(stage.delay_us for stage in settings.stages)
        return float(_DELAY_PREFERENCE**is_delayed * _DOUBLING_PREFERENCE**doublings)

    def min_requests(self, settings: BatchSettings) -> int:
        return min(16 * settings.in_flight, 8192)

    def unbatched(self, settings: BatchSettings) -> BatchSettings:
        return self._batching(settings.layouts, (1,), 0)

    def rule_of_thumb(self, mix: Mix) -> BatchSettings | None:
        if max(self.row_limits) < 2:
            return None
        delay_us = round(1e6 * min(mix.max_batch_delay_s, mix.first_output_s / 2, 3600))
        return self._batching(self.base.layouts, rule_of_thumb_rows(mix), delay_us)

    def family(self, settings: BatchSettings) -> tuple[Layout, ...]:
        return settings.layouts

    def knows(self, settings: BatchSettings) -> bool:
        return any(measured.layouts == settings.layouts for measured in self.measured)

    def stored_slowdowns(self, settings: BatchSettings) -> list[float]:
        return self.costs(settings).slowdowns

    def simulate(
        self, settings: BatchSettings, schedule: Schedule, mix: Mix, speed: Speed, overheads: Overheads
    ) -> Timings:
        measured, sizes = self.costs(settings), schedule.prompt_tokens
        priorities = np.array([own.priority for own in mix.classes])
        levels = priorities[schedule.classes].tolist() if settings.priority_levels else []
        batchers = SimulatedBatchers(self._batchers(settings), sizes, speed, measured.transport_s, levels)
        server: SimulatedServer = batchers
        if overheads.call_s:
            server = MergedCalls(batchers, overheads.call_s / overheads.route.workers, overheads.worker_s)
        parallel_rows = max(stage.layout.instances * stage.rows for stage in settings.stages)
        capacity = Capacity(settings.in_flight, min(parallel_rows, settings.in_flight))
        if self.streams or overheads.route.way == "triton":
            capacity, mix = Capacity(_UNLIMITED, _UNLIMITED), never_refusing(mix)
        work = sizes if self.reads_text else np.ones_like(sizes)
        timings = simulate_gateway(
            schedule, mix, server, capacity, overheads.request_s, work, np.zeros_like(sizes)
        )
        first_s = (timings.first_output_s - measured.stream_s).clip(min=0)
        tpots_s = np.where(np.isfinite(first_s), measured.tpot_s, np.inf)
        return replace(timings, first_output_s=first_s, tpot_s=tpots_s)

    def capacity_rps(self, settings: BatchSettings, schedule: Schedule, mix: Mix) -> float:
        sizes, rates_rps = schedule.prompt_tokens, []
        for batcher, cost in self._batchers(settings):
            limit = _UNLIMITED if self.streams else max(1, settings.in_flight // batcher.instances)
            rows: float = min(max(batcher.preferred_rows, default=batcher.max_rows), limit)
            if not batcher.sizes_mix:
                rows = min(rows, len(sizes) / (1 + np.count_nonzero(np.diff(sizes))))
            seconds = float(cost.rows.at(rows * sizes.mean() / cost.mean_size))
            rates_rps.append(batcher.instances * rows / seconds)
        return min(rates_rps)

    def costs(self, settings: BatchSettings) -> Measured:
        for measured in self.measured:
            if measured.layouts == settings.layouts:
                return measured
        known = "; ".join(
            ", ".join(f"{own.instances} instances of {own.threads or 'all'} threads" for own in costs.layouts)
            for costs in self.measured
        )
        raise BadInput(f"the profile has no costs for those instances and threads, only for: {known}")

    def _usable_sizes(self, measured: Measured, mix: Mix) -> list[int]:
        """Up to the first whose batch alone takes the whole target."""
        cliffs = (int(size) for cost in measured.stages for size in cost.rows.cliffs)
        limit = max(1, *self.row_limits)
        sizes = sorted({min(size, limit) for size in (*BATCH_SIZES, *cliffs, limit) if size})

        def fits(rows: int) -> bool:
            return max(float(cost.rows.at(rows)) for cost in measured.stages) <= mix.first_output_s

        return sizes[: 1 + len(list(itertools.takewhile(fits, sizes)))]

    def _allowed(self, settings: BatchSettings, mix: Mix) -> BatchSettings:
        """The nearest settings that the SLA and the probes allow."""
        max_delay_us = round(1e6 * min(mix.max_batch_delay_s, 3600))
        stages = []
        for stage, own, limit in zip(settings.stages, self.base.stages, self.row_limits, strict=True):
            max_rows = min(stage.max_rows, max(limit, own.max_rows))
            preferred = tuple(sorted({min(rows, max_rows) for rows in stage.preferred_rows}))
            delay_us = min(stage.delay_us, max_delay_us)
            stages.append(replace(stage, max_rows=max_rows, preferred_rows=preferred, delay_us=delay_us))
        keeps_levels = len(mix.priorities) > 1 and settings.priority_levels == mix.priorities[-1]
        return replace(
            settings, stages=tuple(stages), priority_levels=keeps_levels * settings.priority_levels
        )

    def _batching(
        self,
        layouts: tuple[Layout, ...],
        rows: tuple[int, ...],
        delay_us: int,
        promised: list[int] | None = None,
    ) -> BatchSettings:
        """Only the member that costs most waits for a fuller batch."""
        costs_s = [
            float(cost.rows.at(1)) * (limit > 1)
            for cost, limit in zip(self.measured[0].stages, self.row_limits, strict=True)
        ]
        stages = []
        for index, stage in enumerate(self.base.with_layouts(layouts).stages):
            if limit := self.row_limits[index]:
                preferred = tuple(sorted({min(size, limit) for size in rows}))
                own_delay_us = delay_us if index == costs_s.index(max(costs_s)) else 0
                max_rows = max(promised[index] if promised else stage.max_rows, *preferred)
                # The limit is Triton's preferred size when none is named.
                stage = stage.batching(() if preferred == (max_rows,) else preferred, own_delay_us, max_rows)
            stages.append(stage)
        return BatchSettings(tuple(stages))

    def _batchers(self, settings: BatchSettings) -> list[tuple[Batcher, BatchCost]]:
        pairs = zip(settings.stages, self.costs(settings).stages, strict=True)
        return [(self._batcher(stage, cost), cost) for stage, cost in pairs]

    def _batcher(self, stage: StageSettings, cost: BatchCost) -> Batcher:
        instances = stage.layout.instances
        if self.streams:
            # What it does inside is unknown, so its measured concurrency stands in for a batch.
            return Batcher(max(1, int(cost.rows.knots[-1])), (), 0, instances)
        if not stage.batches:
            return Batcher(1, (), 0, instances)
        sizes_mix = self.sizes_mix or stage.model in self.ragged_stages
        return Batcher(stage.max_rows, stage.preferred_rows, stage.delay_us / 1e6, instances, sizes_mix)
