"""Tuning an embedder: the dynamic batcher, and how cores are split into instances and threads."""

import itertools
import math
import time
from dataclasses import dataclass, replace

import numpy as np

from control_plane.engine.settings import thread_count
from control_plane.errors import BadInput
from control_plane.load.calls import Call, Metadata, embedding_calls
from control_plane.load.driver import Run
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings, quantile
from control_plane.machine import usable_cores
from control_plane.scheduling.gate import batcher_in_flight
from control_plane.triton.configs import (
    ModelConfig,
    instance_count,
    parameter,
    parameters,
    set_instance_count,
    set_parameters,
)
from control_plane.tuning.budget import Budget
from control_plane.tuning.costs import BatchCost, fit_curve
from control_plane.tuning.deployment import PROBE_METADATA
from control_plane.tuning.simulator import Batcher, simulate_batches
from control_plane.tuning.subject import Job, Subject

BATCH_SIZES = (32, 16, 64, 24, 48, 12, 8, 6, 4, 3, 2, 1)
DELAYS_US = (0, 1000, 2000, 5000, 10_000, 25_000, 50_000, 100_000, 500_000)
INSTANCE_COUNTS = (1, 2, 4, 8)
_PROFILE_SHARE = 0.3
_PROBE_MOST_S = 1.5
# Callers to an instance. Each number leaves batches of other sizes behind.
_CALLERS = (1, 4, 16, 64)
_MATCHED_QUANTILE = 0.9
# Of the latency target, what the work in flight may take.
_IN_FLIGHT_SHARE = 0.5


@dataclass(frozen=True)
class Layout:
    instances: int
    threads: int


@dataclass(frozen=True)
class BatchSettings:
    layout: Layout
    preferred_rows: tuple[int, ...]
    delay_us: int


class EmbedderSubject(Subject[BatchSettings]):
    generates = False
    trial_s = 25

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        base = job.repository.config(job.model)
        self._encoder, self._max_rows = parameter(base, "encoder"), int(base.max_batch_size)
        if self._max_rows < 1:
            raise BadInput(f"'{job.model}' has max_batch_size 0: set it to 1 or more in its config.pbtxt")
        self.limits = LengthLimits(job.repository.manifest(job.model).max_tokens, generates=False)
        allowed_s = job.targets.max_batch_delay_s
        self._most_delay_us = round(1e6 * ((job.targets.latency_s or 0) if allowed_s is None else allowed_s))
        self._existing = [self._read_settings(name) for name in (None, job.config_name)]
        self._costs: dict[Layout, BatchCost] = {}
        self._slowdowns: dict[Layout, list[float]] = {}

    def profile(self, budget: Budget) -> None:
        cores = usable_cores()
        counts = [count for count in INSTANCE_COUNTS if count <= cores]
        layouts = [each.layout for each in self._existing]
        layouts += [Layout(count, cores // count) for count in counts] + [Layout(1, max(1, cores // 2))]
        allowed_s = _PROFILE_SHARE * budget.total_s
        probe_s = min(_PROBE_MOST_S, allowed_s / (6 * len(_CALLERS)))
        for layout in dict.fromkeys(layouts):
            settings = BatchSettings(layout, (), 0)
            needed_s = self.activation_s(settings) + probe_s * len(_CALLERS)
            if self._costs and budget.spent_s + needed_s > allowed_s * 1.5:
                break
            self.activate(settings, budget)
            self._costs[layout] = self._measure(layout, probe_s, budget)

    def candidates(self) -> list[BatchSettings]:
        grid = [
            BatchSettings(layout, (rows,), delay_us)
            for delay_us, rows, layout in itertools.product(DELAYS_US, BATCH_SIZES, self._costs)
            # A batch of one never waits.
            if rows <= self._max_rows and delay_us <= self._most_delay_us and (rows > 1 or not delay_us)
        ]
        existing = [each for each in self._existing if each.layout in self._costs]
        return list(dict.fromkeys(existing + grid))

    def admits(self, settings: BatchSettings) -> bool:
        """Every request waits for all that the gateway has let through before it, however urgent it is."""
        rows = max(settings.preferred_rows, default=self._max_rows)
        two_batches_s = 2 * self._costs[settings.layout].rows.table(rows)[rows]
        return rows == 1 or two_batches_s <= _IN_FLIGHT_SHARE * (self.job.targets.latency_s or math.inf)

    def unbatched(self, settings: BatchSettings) -> BatchSettings:
        return BatchSettings(settings.layout, (1,), 0)

    def family(self, settings: BatchSettings) -> Layout:
        return settings.layout

    def shares_costs(self, one: BatchSettings, other: BatchSettings) -> bool:
        return one.layout == other.layout

    def configs(self, settings: BatchSettings) -> dict[str, ModelConfig]:
        encoder, embedder = map(self.job.repository.config, (self._encoder, self.job.model))
        set_parameters(encoder, intra_op_thread_count=settings.layout.threads)
        # max_batch_size is a promise to clients, so the preferred size is what bounds a batch.
        embedder.dynamic_batching.preferred_batch_size[:] = settings.preferred_rows
        embedder.dynamic_batching.max_queue_delay_microseconds = settings.delay_us
        set_parameters(embedder, max_in_flight=self._in_flight(settings))
        for config in (encoder, embedder):
            set_instance_count(config, settings.layout.instances)
        return {self._encoder: encoder, self.job.model: embedder}

    def describe(self, settings: BatchSettings) -> dict[str, object]:
        return {
            "max_batch_size": self._max_rows,
            "preferred_batch_size": list(settings.preferred_rows or [self._max_rows]),
            "max_queue_delay_microseconds": settings.delay_us,
            "instance_count": settings.layout.instances,
            "intra_op_thread_count": settings.layout.threads,
            "max_in_flight": self._in_flight(settings),
        }

    def simulate(self, settings: BatchSettings, schedule: Schedule) -> Timings:
        # The promise must hold in the slowest spell that was seen.
        return self._simulate(settings, schedule, max(self._slowdowns.get(settings.layout, [1.0])))

    def calls(self, schedule: Schedule, metadata: Metadata = ()) -> list[Call]:
        return embedding_calls(self.job.model, schedule, self.texts, self.random, metadata)

    def learn(self, settings: BatchSettings, schedule: Schedule, run: Run) -> None:
        """Finds how much slower the cost model must be for the same arrivals to wait as long."""
        answered = [outcome.first_output_s for outcome in run.outcomes if outcome.finished]
        if not answered:
            return
        seen_s = quantile(np.array(answered), _MATCHED_QUANTILE)
        low, high = 0.8, 4.0
        for _ in range(10):
            middle = (low * high) ** 0.5
            simulated = self._simulate(settings, schedule, middle).first_output_s[: len(answered)]
            low, high = (middle, high) if quantile(simulated, _MATCHED_QUANTILE) < seen_s else (low, middle)
        self._slowdowns.setdefault(settings.layout, []).append(high)

    def _in_flight(self, settings: BatchSettings) -> int:
        return batcher_in_flight(
            settings.layout.instances * max(settings.preferred_rows, default=self._max_rows)
        )

    def _simulate(self, settings: BatchSettings, schedule: Schedule, slowdown: float) -> Timings:
        batcher = Batcher(
            min(self._max_rows, self._in_flight(settings) // settings.layout.instances),
            settings.preferred_rows,
            settings.delay_us / 1e6,
            settings.layout.instances,
        )
        return simulate_batches(schedule, batcher, self._costs[settings.layout], slowdown)

    def _read_settings(self, config_name: str | None) -> BatchSettings:
        encoder, embedder = (
            self.job.repository.config(m, config_name) for m in (self._encoder, self.job.model)
        )
        layout = Layout(instance_count(embedder), thread_count(parameters(encoder)) or usable_cores())
        batching = embedder.dynamic_batching
        settings = BatchSettings(
            layout,
            tuple(sorted(rows for rows in batching.preferred_batch_size if rows <= self._max_rows)),
            min(batching.max_queue_delay_microseconds, self._most_delay_us),
        )
        return settings if embedder.HasField("dynamic_batching") else replace(settings, preferred_rows=(1,))

    def _measure(self, layout: Layout, probe_s: float, budget: Budget) -> BatchCost:
        """Fits the cost of a batch to Triton's own statistics, under requests like the workload's."""
        schedule = self.draw(512)
        calls = itertools.cycle(self.calls(schedule, PROBE_METADATA))
        rows: list[tuple[int, float, int]] = []
        transport_s = 0.0
        ends_at = time.monotonic() + 2 * probe_s * len(_CALLERS)
        for callers in _CALLERS:
            if callers > _CALLERS[1] and time.monotonic() > ends_at:
                break
            before = self._batch_statistics()
            run = self.probe(calls, callers * layout.instances, budget, probe_s)
            batches = {
                size: (count - before.get(size, (0, 0))[0], busy_s - before.get(size, (0, 0))[1])
                for size, (count, busy_s) in self._batch_statistics().items()
            }
            total = sum(count for count, _ in batches.values())
            between_s = max(0.0, run.seconds * layout.instances - sum(s for _, s in batches.values())) / total
            if callers == 1:
                # With one caller, an instance idles while the answer and the next request travel.
                transport_s, between_s = between_s, 0.0
            rows += [
                (size, busy_s / count + between_s, count)
                for size, (count, busy_s) in batches.items()
                if count
            ]
        sizes, seconds, counts = np.array(rows).T
        curve, _ = fit_curve(sizes, seconds, counts * sizes)
        return BatchCost(curve, float(schedule.prompt_tokens.mean()), transport_s)

    def _batch_statistics(self) -> dict[int, tuple[int, float]]:
        """By batch size: how many were run, and their seconds in all."""
        (model, *_) = self.live.triton.client.get_inference_statistics(self.job.model).model_stats
        return {
            each.batch_size: (
                each.compute_infer.count,
                (each.compute_input.ns + each.compute_infer.ns + each.compute_output.ns) / 1e9,
            )
            for each in model.batch_stats
        }
