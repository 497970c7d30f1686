"""A model under Triton's own schedulers: any backend, an ensemble, or one of Headway's encoders."""

from collections.abc import Callable
from contextlib import suppress
from statistics import fmean

import uvloop

from control_plane.errors import HeadwayError
from control_plane.load.driver import Run, Server, closed_loop
from control_plane.load.makers import (
    EmbeddingMaker,
    GenerationMaker,
    RequestMaker,
    RerankingMaker,
    SpeechMaker,
)
from control_plane.load.tensor_maker import TensorMaker
from control_plane.load.tensor_values import Fill
from control_plane.spec.trace import MAX_TOKENS
from control_plane.triton.configs import Engine, engine_of
from control_plane.triton.metrics import Activity
from control_plane.tuning.budget import Budget
from control_plane.tuning.kinds.batcher.costing import learn_costs, watch_activity
from control_plane.tuning.kinds.batcher.merging import Merging, write_merging
from control_plane.tuning.kinds.batcher.performance import BatcherPerformance
from control_plane.tuning.kinds.batcher.probes import stalls
from control_plane.tuning.kinds.batcher.profile import Profiler
from control_plane.tuning.kinds.batcher.routes import RouteFinder
from control_plane.tuning.kinds.batcher.settings import BatchSettings, configs_with, read_settings
from control_plane.tuning.live.deployment import Deployment, Rejected
from control_plane.tuning.live.live_model import Breakdown, LiveModel, load_timeout_s
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.simulation.overheads import Overheads
from control_plane.tuning.simulation.performance_model import PerformanceModel

_USUAL_ENCODER_TOKENS = 512
_VLLM_INPUTS = {"text_input", "sampling_parameters", "stream", "return_num_output_tokens"}
_FIRST_REQUESTS = 16
# A stall does not show in every burst, so priority levels must survive several.
_BURSTS = 6
_BATCHES_PER_BURST = 5


class LiveBatcher(LiveModel[BatchSettings]):
    def __init__(self, live: Deployment, parts: Parts, *, bare: bool = False) -> None:
        super().__init__(live, parts, bare=bare)
        self.base = read_settings(parts)
        self.previous = read_settings(parts, self.earlier_configs())
        self.maker = self._maker()
        self.maker.limits.refuse_oversized(self.job.workload, self.job.model)
        self._has_answered = False
        # Until a probe has its say, what `serve` would do.
        self._merging = Merging.recorded_in((parts.written | self.earlier_configs())[parts.model])

    @property
    def merges(self) -> bool:
        return bool(self._merging or engine_of(self.parts.served[self.job.model]))

    def profile(self, budget: Budget) -> BatcherPerformance:
        return Profiler(self, budget, self._merge).profile()

    def adopt(self, performance: PerformanceModel[BatchSettings]) -> None:
        assert isinstance(performance, BatcherPerformance)
        self._merge(performance.merging)
        super().adopt(performance)

    def find_route(self, performance: PerformanceModel[BatchSettings], budget: Budget) -> Overheads:
        assert isinstance(performance, BatcherPerformance)
        if self.maker.streams or self.parts.stateful:
            return performance.overheads
        return RouteFinder(self, performance, budget).find()

    def configs(self, settings: BatchSettings) -> Configs:
        configs = configs_with(self.parts, settings, self.mix)
        write_merging(configs, self.parts, self._merging, batches=all(own.batches for own in settings.stages))
        return configs

    def watch_costs(
        self, performance: PerformanceModel[BatchSettings], settings: BatchSettings
    ) -> Callable[[Run], None]:
        assert isinstance(performance, BatcherPerformance)
        if self.maker.streams:
            return lambda _: None
        read = watch_activity(self, settings)
        return lambda run: learn_costs(performance.costs(settings), settings, len(run.finished), read())

    def survives_bursts(self, settings: BatchSettings, budget: Budget) -> bool:
        """Straight to Triton, with silence after each burst, since steady traffic hides a stall."""
        self.activate(settings, budget)
        (stage,) = settings.stages
        server, full = Server(self.live.triton.grpc_address), stage.rows * stage.layout.instances

        def burst(size: int) -> Run:
            calls = self.probe_calls(self.draw(size))
            run = uvloop.run(closed_loop(server, calls, size, send_s=0, limit_s=budget.left_s))
            self.require_sound(run, tolerated=0)
            return run

        batch_s = min(burst(full).seconds for _ in range(3))
        return not any(stalls(burst(_BATCHES_PER_BURST * full).outcomes, batch_s) for _ in range(_BURSTS))

    def _merge(self, merging: Merging | None) -> None:
        if merging != self._merging:
            self._merging = merging
            self.forget_activation()

    def _calls_made(self) -> int | None:
        with suppress(HeadwayError):
            return Activity.read(self.live.triton, self.job.model).requests if self.merges else None
        return None

    def _maker(self) -> RequestMaker:
        job, config = self.job, self.parts.served[self.job.model]
        engine = None if job.request.input_data else engine_of(config)
        if engine is Engine.TRANSCRIBER:
            return SpeechMaker(job.model, job.workload.audio_length)
        if engine in (Engine.EMBEDDER, Engine.RERANKER):
            max_tokens = (
                job.exported.manifest(job.model).max_tokens if job.exported else _USUAL_ENCODER_TOKENS
            )
            kind = EmbeddingMaker if engine is Engine.EMBEDDER else RerankingMaker
            return kind(job.model, self.texts(), max_tokens)
        streams = self.parts.streams
        takes_prompts = {tensor.name for tensor in config.input} >= _VLLM_INPUTS
        if streams and takes_prompts and not job.request.input_data:
            return GenerationMaker(job.model, self.texts(), MAX_TOKENS)
        maker = TensorMaker(
            job.model,
            config,
            job.workload,
            job.request.input_data,
            streams=streams,
            sequences=self.parts.stateful,
            members=self.parts.served,
        )
        self.notes += maker.notes
        return maker

    def _warm_up(self, settings: BatchSettings, budget: Budget) -> None:
        if not self._has_answered:
            self._find_values(budget)
        instances = max(layout.instances for layout in settings.layouts)
        self.probe(self.probe_calls(self.draw(8 * instances)), 2 * instances, budget, send_s=0.3)

    def _find_values(self, budget: Budget) -> None:
        first_refusal, callees = None, self.live.callees[self.job.model]
        while not self._has_answered:
            try:
                self.probe(self.probe_calls(self.draw(_FIRST_REQUESTS)), 1, budget, send_s=0.5)
                self._has_answered = True
            except Rejected as refusal:
                timeout_s = load_timeout_s(self.job.request.load_timeout_s, budget)
                if callees.load_missing(self.live.triton, str(refusal), timeout_s):
                    continue
                first_refusal = first_refusal or refusal.model_error
                if not self.maker.try_other_values():
                    given = self.job.request.input_data
                    source = f"the inputs of {given.source}" if given else "the generated inputs"
                    fix = "" if given else "\nGive real ones with --input-data, or `shapes` in the workload."
                    raise HeadwayError(
                        f"'{self.job.model}' rejected {source}: {first_refusal}{fix}"
                    ) from None
        self.notes += callees.notes
        if isinstance(self.maker, TensorMaker) and self.maker.fill is not Fill.RANDOM:
            self.notes.append(
                f"it rejected random values ({first_refusal}), so it was sent {self.maker.fill.value}; "
                "if its cost depends on them, give real ones with --input-data"
            )

    def _watch(self) -> Breakdown:
        before = {name: Activity.read(self.live.triton, name) for name in self.parts.stages}

        def breakdown(run: Run) -> tuple[dict[int, int], dict[str, float]]:
            done = {name: Activity.read(self.live.triton, name) - earlier for name, earlier in before.items()}
            inside_ms = {}
            for name, activity in done.items():
                prefix, requests = f"{name}: " if len(done) > 1 else "", max(activity.requests, 1)
                inside_ms[f"{prefix}Triton's queue"] = activity.queue_ns / requests / 1e6
                inside_ms[f"{prefix}compute"] = activity.compute_ns / requests / 1e6
            whole_ms = 1e3 * fmean(outcome.last_at - outcome.scheduled_at for outcome in run.finished)
            outside = "gateway and transport" if self.has_gateway else "transport"
            busiest = max(done.values(), key=lambda activity: activity.busy_s)
            return busiest.batches, {outside: whole_ms - sum(inside_ms.values()), **inside_ms}

        return breakdown
