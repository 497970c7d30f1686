"""Finds how large a batch a model takes, then what batches cost with each layout of instances and threads."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from control_plane.errors import BadInput, HeadwayError
from control_plane.load.makers import EmbeddingMaker
from control_plane.load.tensor_maker import TensorMaker
from control_plane.machine import available_memory_bytes
from control_plane.spec.workload import Workload
from control_plane.triton.configs import Engine, allows_priority_levels, engine_of, may_stall
from control_plane.tuning.budget import Budget, OutOfTime
from control_plane.tuning.gpu_watch import HEADROOM, gpu_use, watching
from control_plane.tuning.kinds.batcher.costing import comparable_capacity_rps, measure_costs
from control_plane.tuning.kinds.batcher.independence import prove_independent
from control_plane.tuning.kinds.batcher.merging import Merging, may_merge
from control_plane.tuning.kinds.batcher.performance import BatcherPerformance
from control_plane.tuning.kinds.batcher.probes import RowsProof, prove_rows
from control_plane.tuning.kinds.batcher.settings import BatchSettings, Layout, StageSettings
from control_plane.tuning.live.deployment import Rejected
from control_plane.tuning.live.live_model import LiveModel

MAX_PROBED_ROWS = 1024
# Factors on max_batch_size that are tried, since a backend may set memory aside by it, or refuse it.
_RAISES = (MAX_PROBED_ROWS, 2)
INSTANCE_COUNTS = (1, 2, 4, 8, 16)
# Shares of the budget: of the whole profile, and of the load that measures one layout.
_PROFILE_SHARE, _LAYOUT_SHARE = 0.35, 0.025
# A budget in trials allows one more layout for so many of them.
_TRIALS_PER_LAYOUT = 3
# More instances are tried for as long as the last doubling gained this much.
_WORTHWHILE_GAIN = 1.1
# A member of an ensemble with less of the work than this keeps its instances and threads.
_LIGHT_SHARE = 0.1
_MEMORY_HEADROOM = 0.2


class Profiler:
    def __init__(
        self, live_model: LiveModel[BatchSettings], budget: Budget, merge: Callable[[Merging | None], None]
    ) -> None:
        """`merge` puts what the probe finds in force."""
        self._live_model, self._budget, self._merge = live_model, budget, merge
        self._base, self._parts, self._notes = live_model.base, live_model.parts, live_model.notes
        self._allowed_s = _PROFILE_SHARE * budget.total_s
        self._layout_s = _LAYOUT_SHARE * budget.total_s
        self._capacities_rps: dict[tuple[Layout, ...], float] = {}

    def profile(self) -> BatcherPerformance:
        live_model, maker, served = self._live_model, self._live_model.maker, self._parts.served
        if has_own_levels := any(map(may_stall, served.values())):
            self._notes.append(
                "its own priority levels or queue policy are kept. They can stall Triton's batcher "
                "for 500 ms after a burst, so `headway serve` applies them in the gateway"
            )
        if len(versions := self._versions()) > 1:
            self._notes.append(f"of its versions, {versions[-1]} was measured; the config applies to all")
        self._merge(None)
        row_limits = self._find_row_limits()
        self._merge(merging := self._find_merging(row_limits))
        performance = BatcherPerformance(
            maker.limits,
            self._base,
            maker.streams,
            maker.sizes_mix,
            row_limits,
            has_own_levels or not all(map(allows_priority_levels, served.values())),
            ragged_stages=tuple(filter(maker.sizes_mix_in, self._parts.stages)),
            reads_text=isinstance(maker, EmbeddingMaker),
            merging=merging,
        )
        started_s = self._budget.spent_s
        try:
            self._measure(performance, self._base.layouts)
        except Rejected as error:
            if self._widest(row_limits) == self._base:
                raise
            self._notes.append(f"its batching is left as it is, since with larger batches {error}")
            performance.row_limits, performance.merging = (0,) * len(row_limits), None
            self._merge(None)
            self._measure(performance, self._base.layouts)
        measuring_s = self._budget.spent_s - started_s
        for tried, layouts in enumerate(self._other_layouts(performance)):
            needed_s = measuring_s + live_model.activation_s(self._base.with_layouts(layouts))
            is_late = self._budget.spent_s + needed_s > self._allowed_s
            is_spent = tried >= trials // _TRIALS_PER_LAYOUT if (trials := self._budget.trials) else is_late
            if is_spent and layouts != live_model.previous.layouts:
                self._notes.append("the budget was too short to try every count of instances and threads")
                break
            try:
                self._measure(performance, layouts)
            except (OutOfTime, BadInput):
                raise
            except HeadwayError as error:
                # The model may not bear a second copy of itself. If it is simply broken, a trial will show.
                self._notes.append(
                    f"no more counts of instances were tried, since with {layouts[0].instances}: {error}"
                )
                live_model.forget_activation()
                break
        return performance

    def _versions(self, model: str | None = None) -> list[str]:
        with contextlib.suppress(HeadwayError):
            return sorted(self._live_model.live.triton.versions(model or self._live_model.job.model), key=int)
        return []

    def _find_row_limits(self) -> tuple[int, ...]:
        """By stage, the largest batch that may be tried, or 0 to leave its batching alone."""
        stages = self._base.stages
        own = tuple(stage.max_rows if self._may_batch(stage) else 0 for stage in stages)
        engine = engine_of(self._parts.served[self._parts.model])
        if not any(own) or engine not in (None, Engine.IMAGE_CLASSIFIER):
            return own
        refusal = ""
        for limit in sorted({min(factor * max(own), MAX_PROBED_ROWS) for factor in _RAISES}, reverse=True):
            raised = tuple(rows and max(rows, limit) for rows in own)
            try:
                self._live_model.activate(self._widest(raised), self._budget)
                proven = tuple(map(self._proven_rows, stages, raised, self._live_model.previous.stages))
                self._live_model.live.require_running()
                return proven
            except (OutOfTime, BadInput):
                raise
            except HeadwayError as error:
                refusal = refusal or str(error)
                self._live_model.forget_activation()
                # Whatever is wrong with the model as it stands is reported as that.
                self._live_model.activate(self._base, self._budget)
        self._notes.append(f"max_batch_size is not raised, since with a larger one {refusal}")
        return own

    def _find_merging(self, row_limits: tuple[int, ...]) -> Merging | None:
        """The server still runs as `_find_row_limits` left it. Headway's own engines need no probe."""
        live_model, maker, top = (
            self._live_model,
            self._live_model.maker,
            self._parts.served[self._parts.model],
        )
        limit = min(*row_limits, top.max_batch_size if self._parts.is_ensemble else MAX_PROBED_ROWS)
        if limit < 2 or engine_of(top) or not (isinstance(maker, TensorMaker) and may_merge(self._parts)):
            return None
        size, versions = int(live_model.draw(9).prompt_tokens.max()), self._versions()
        address, enough_s = live_model.live.triton.grpc_address, self._layout_s / 2
        proof = prove_independent(address, maker, size, versions, limit, enough_s)
        if not live_model.live.triton.healthy:
            live_model.forget_activation()
            proof = RowsProof(0, "the model died while its rows were compared")
        if not (proof.rows and versions):
            self._notes.append(
                f"the gateway will not merge its requests: {proof.refusal or 'it lists no version'}"
            )
            return None
        self._notes.append(
            f"the gateway may merge its requests: rows got the same answers alone and among {proof.rows}"
            + f"; with more, {proof.refusal}" * bool(proof.refusal)
        )
        return Merging(proof.rows, tuple(versions))

    def _may_batch(self, stage: StageSettings) -> bool:
        if stage.stateful:
            reason = "keeps sequences, whose batching is left alone"
        elif stage.max_rows == 0:
            reason = "cannot batch, since its max_batch_size is 0"
        elif self._parts.streams:
            reason = "is decoupled, so it batches inside itself, if at all"
        else:
            return True
        self._notes.append(f"'{stage.model}' {reason}; the rest is tuned")
        return False

    def _proven_rows(self, stage: StageSettings, limit: int, previous: StageSettings) -> int:
        if not limit:
            return 0
        proof = self._prove(
            stage, limit, max(2, previous.max_rows if previous.max_rows > stage.max_rows else 0)
        )
        # A Python model is handed each request apart, so one that takes only single rows may still batch.
        joins_tensors = self._parts.served[stage.model].backend != "python"
        binding = proof.rows and proof.refusal and joins_tensors and not proof.answers_change
        if proof.rows == 1 and proof.refusal and (binding or stage.max_rows == 1):
            self._notes.append(
                f"'{stage.model}' cannot batch, since it refused two rows ({proof.refusal}); "
                "the rest is tuned"
            )
            return 0
        if proof.refusal:
            took = f"took {proof.rows} rows and no more" if proof.rows else "could not be probed on its own"
            self._notes.append(f"'{stage.model}' {took}: {proof.refusal}")
        return proof.rows if binding else max(proof.rows, stage.max_rows)

    def _prove(self, stage: StageSettings, limit: int, wanted: int) -> RowsProof:
        live_model = self._live_model
        maker, size = live_model.maker, int(live_model.draw(9).prompt_tokens.max())
        enough_s = min(live_model.mix.first_output_s, self._layout_s / 2)
        address, versions = live_model.live.triton.grpc_address, self._versions(stage.model) or [""]
        if stage.model != live_model.job.model or not isinstance(maker, TensorMaker):
            maker, size = TensorMaker(stage.model, self._parts.served[stage.model], Workload()), 1
        while True:
            proof = prove_rows(address, maker, size, versions, limit, enough_s, wanted)
            if proof.rows or maker is live_model.maker or not maker.try_other_values():
                return proof

    def _widest(self, row_limits: tuple[int, ...]) -> BatchSettings:
        stages = tuple(
            stage.batching((), 0, max(limit, stage.max_rows)) if limit else stage
            for stage, limit in zip(self._base.stages, row_limits, strict=True)
        )
        # A preferred size keeps batches within what was proven, where that is under the promised limit.
        capped = (
            replace(stage, preferred_rows=(limit,)) if 0 < limit < stage.max_rows else stage
            for stage, limit in zip(stages, row_limits, strict=True)
        )
        return BatchSettings(tuple(capped))

    def _measure(self, performance: BatcherPerformance, layouts: tuple[Layout, ...]) -> None:
        live_model, settings = self._live_model, self._widest(performance.row_limits).with_layouts(layouts)
        live_model.activate(settings, self._budget)
        with watching(live_model.gpu_metrics_url) as pages:
            measured = measure_costs(live_model, settings, self._layout_s, self._budget, performance.measured)
        if (use := gpu_use(pages)) and use.lacks_headroom and layouts != self._base.layouts:
            raise HeadwayError(
                f"the GPU's memory was {use.memory_share:.0%} full, and {HEADROOM:.0%} must stay free"
            )
        performance.measured.append(measured)
        self._capacities_rps[layouts] = comparable_capacity_rps(measured, performance.measured[0])

    def _other_layouts(self, performance: BatcherPerformance) -> Iterator[tuple[Layout, ...]]:
        """Each is chosen when the one before it has been measured."""
        stages, cores = self._base.stages, self._live_model.job.cores
        costs_s = [float(cost.rows.at(1)) for cost in performance.measured[0].stages]
        heavy = [cost_s >= _LIGHT_SHARE * sum(costs_s) for cost_s in costs_s]
        splits_cores = cores and all(
            stage.thread_parameter for stage, own in zip(stages, heavy, strict=True) if own
        )

        def layouts(instances: int, shared_cores: int | None = cores) -> tuple[Layout, ...]:
            def one(stage: StageSettings) -> Layout:
                if not (shared_cores and stage.thread_parameter):
                    return Layout(instances, stage.layout.threads)
                threads = max(1, shared_cores // instances)
                # Every core is what a backend takes when it is told nothing.
                return Layout(instances, 0 if threads == cores and not stage.layout.threads else threads)

            return tuple(
                one(stage) if own else stage.layout for stage, own in zip(stages, heavy, strict=True)
            )

        def new(*wanted: tuple[Layout, ...]) -> Iterator[tuple[Layout, ...]]:
            return filter(self._fits_in_memory, (own for own in wanted if own not in self._capacities_rps))

        yield from new(self._live_model.previous.layouts)
        if splits_cores and cores:
            yield from new(*(layouts(count) for count in INSTANCE_COUNTS if count <= cores))
            # Half the cores are then left to Triton and the gateway.
            yield from new(layouts(1, max(1, cores // 2)))
            return
        best_rps = 0.0
        gpus = max(self._parts.gpus_of(stage.model) for stage in stages)
        for count in (gpus * per_gpu for per_gpu in INSTANCE_COUNTS):
            yield from new(layouts(count))
            capacity_rps = self._capacities_rps.get(layouts(count), 0)
            if capacity_rps < _WORTHWHILE_GAIN * best_rps:
                return
            best_rps = capacity_rps

    def _fits_in_memory(self, layouts: tuple[Layout, ...]) -> bool:
        """An instance is taken to need twice its files, and only this machine's memory is known."""
        job = self._live_model.job
        if not (job.repository and job.cores):
            return True
        needed_bytes = 0
        for stage, layout in zip(self._base.stages, layouts, strict=True):
            folder = job.repository.root / (self._parts.encoder_of(stage.model) or stage.model)
            size_bytes = sum(file.stat().st_size for file in folder.glob("[0-9]*/**/*") if file.is_file())
            needed_bytes += 2 * size_bytes * (layout.instances - stage.layout.instances)
        return needed_bytes <= (1 - _MEMORY_HEADROOM) * available_memory_bytes()
