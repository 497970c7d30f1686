"""A live model under measurement: its settings, how to put them in force, and how to load it."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import uvloop

from control_plane.errors import BadInput
from control_plane.load.calls import Call
from control_plane.load.driver import Ramp, Run, Server, closed_loop, ramped_loop
from control_plane.load.schedule import Schedule
from control_plane.load.spread import spread_closed_loop
from control_plane.triton.configs import read_config
from control_plane.tuning.budget import Budget
from control_plane.tuning.gpu_watch import gpu_use, watching
from control_plane.tuning.live.deployment import TOLERATED_FAILURES, Deployment
from control_plane.tuning.live.endpoint import Endpoint
from control_plane.tuning.live.trial_gateway import PROBE_METADATA, class_metadata
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.result import ServerSetup, Trial
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.overheads import Overheads, Usage
from control_plane.tuning.simulation.performance_model import PerformanceModel

_MIN_OVERHEAD_RUN_S = 0.4
_MIN_LOAD_TIMEOUT_S = 20
# Given a run, says how many batches had each size, and the mean request's milliseconds by stage.
Breakdown = Callable[[Run], tuple[dict[int, int], dict[str, float]]]


class LiveModel(Endpoint[Settings]):
    base: Settings  # those of config.pbtxt, or of the running server

    def __init__(self, live: Deployment, parts: Parts, *, bare: bool = False) -> None:
        super().__init__(live.job, streaming=parts.streams)
        self.live, self.parts = live, parts
        self.triton_version = live.triton_version
        self.overheads = Overheads()
        self._light: Usage | None = None  # of the run on this route that was merged least
        self._bare = bare
        self._live_settings: Settings | None = None
        self._start_s = 0.0

    @abstractmethod
    def profile(self, budget: Budget) -> PerformanceModel[Settings]:
        """Measures the live model, and fits its cost model."""

    @abstractmethod
    def configs(self, settings: Settings) -> Configs: ...

    @abstractmethod
    def _watch(self) -> Breakdown:
        """For use just before a run."""

    @abstractmethod
    def _warm_up(self, settings: Settings, budget: Budget) -> None:
        """A model's first runs are slow, while its memory is faulted in."""

    @property
    def gpu_metrics_url(self) -> str | None:
        """None for a model on the CPU, where a GPU's figures would be some other program's."""
        groups = [group for config in self.parts.served.values() for group in config.instance_group]
        is_on_gpu = any(group.kind in (group.KIND_GPU, group.KIND_MODEL) for group in groups)
        return self.live.metrics_url if is_on_gpu else None

    @property
    def merges(self) -> bool:
        """Whether the gateway may send several of its requests as one call."""
        return False

    @property
    def has_gateway(self) -> bool:
        return bool(self.live.gateway) and self.overheads.route.way != "triton"

    def find_route(self, performance: PerformanceModel[Settings], budget: Budget) -> Overheads:
        """The overheads of the route that its trials should take."""
        return performance.overheads

    def take_route(self, overheads: Overheads) -> None:
        if overheads.route != self.overheads.route:
            self._light = None
        self.overheads = overheads
        self.live.use_workers(overheads.route.workers, self.mix)

    def adopt(self, performance: PerformanceModel[Settings]) -> None:
        """Puts in force what a profile found."""
        self.maker.limits = performance.limits
        self.take_route(performance.overheads)

    def watch_costs(
        self, performance: PerformanceModel[Settings], settings: Settings
    ) -> Callable[[Run], None]:
        """For use just before a trial. What it returns refits the costs to that trial."""
        return lambda _: None

    def survives_bursts(self, settings: Settings, budget: Budget) -> bool:
        return True

    def hand_over(self, settings: Settings) -> ServerSetup | None:
        """Writes whatever is needed to serve with them, beyond their configs."""
        return None

    def earlier_configs(self) -> Configs:
        """A running server's own config is the one before, whatever lies on disk."""
        paths = {
            name: self.job.tuned_path(name) for name in self.parts.written if not self.job.request.triton
        }
        if not (paths and paths[self.job.model].exists()):
            return {}
        try:
            return {name: read_config(path) for name, path in paths.items() if path.exists()}
        except BadInput as error:
            if not self.job.request.fresh:
                raise BadInput(f"{error}\nMend or remove that tuned config, or pass --fresh.") from None
            self.notes.append(f"its earlier tuned config is damaged, and was ignored: {error}")
            return {}

    def calls(self, schedule: Schedule) -> list[Call]:
        return self.maker.calls(schedule, self.random, class_metadata(self.mix))

    def probe_calls(self, schedule: Schedule) -> list[Call]:
        return self.maker.calls(schedule, self.random, [PROBE_METADATA] * len(self.mix.classes))

    def activation_s(self, settings: Settings) -> float:
        """About how long `activate` would take."""
        return 0.0 if settings == self._live_settings else 1.25 * self._start_s

    def activate(self, settings: Settings, budget: Budget, configs: Configs | None = None) -> None:
        """`configs` are loaded as they are, in place of those that the settings make."""
        if settings == self._live_settings:
            return
        started_at, self._live_settings = time.monotonic(), None
        timeout_s = load_timeout_s(self.job.request.load_timeout_s, budget)
        self.live.deploy(configs or self.configs(settings), None if self._bare else self.mix, timeout_s)
        self._warm_up(settings, budget)
        self._live_settings = settings
        self._start_s = max(self._start_s, time.monotonic() - started_at)

    def forget_activation(self) -> None:
        self._live_settings = None

    def probe(self, calls: Iterable[Call], callers: int, budget: Budget, send_s: float = math.inf) -> Run:
        """A closed-loop run, in which nothing excuses an error."""
        count_overheads = self._watch_overheads()
        run = uvloop.run(closed_loop(self.server(), calls, callers, send_s=send_s, limit_s=budget.left_s))
        self._require_whole(run, budget)
        count_overheads(run)
        return run

    def saturate(self, calls: Sequence[Call], callers: int, budget: Budget, send_s: float) -> Run:
        """A probe from all the route's processes, whose callers are connected before it starts."""
        server, count_overheads = replace(self.server(), warm_connections=callers), self._watch_overheads()
        run = uvloop.run(spread_closed_loop(server, calls, callers, send_s=send_s, limit_s=budget.left_s))
        self._require_whole(run, budget)
        count_overheads(run)
        return run

    def ramp(
        self, calls: Iterable[Call], ramp: Ramp, budget: Budget, *, bare: bool = False
    ) -> tuple[Run, int]:
        """A probe whose callers multiply. Also gives how many it reached."""
        server = replace(self.server(), address=self.live.triton.grpc_address) if bare else self.server()
        count_overheads = self._watch_overheads()
        run, callers = uvloop.run(ramped_loop(server, calls, ramp, budget.left_s))
        self._require_whole(run, budget)
        if not bare:
            count_overheads(run)
        return run, callers

    def require_sound(self, run: Run, tolerated: float = TOLERATED_FAILURES) -> None:
        self.live.require_sound(run, self.mix, tolerated)

    def server(self) -> Server:
        return self.live.server(self.mix, self.overheads.route)

    def _require_whole(self, run: Run, budget: Budget) -> None:
        self.require_sound(run, tolerated=0)
        if run.cut_short:
            raise budget.exhausted("was measured")

    def _calls_made(self) -> int | None:
        """To the model so far, where they may be fewer than the requests."""
        return None

    def _watch_overheads(self) -> Callable[[Run], None]:
        gateway = self.live.gateway
        before_s, calls_before = gateway.cpu_s if gateway else 0.0, self._calls_made()

        def count(run: Run) -> None:
            # A refusal costs less than an answer, and a brief run's CPU time is too coarse to use.
            answers = len(run.finished)
            is_telling = run.seconds >= _MIN_OVERHEAD_RUN_S and answers >= 0.9 * len(run.outcomes) > 0
            if not (gateway and is_telling):
                return
            gateway_s = max(gateway.cpu_s - before_s, 0) / answers if self.has_gateway else 0.0
            usage = Usage(answers / run.seconds, gateway_s, run.driver_cpu_s / answers)
            if calls_before is not None and (calls := self._calls_made()):
                usage = replace(usage, calls=min(max(calls - calls_before, 1) / answers, 1.0))
            self.overheads = self.overheads.refitted(usage, self._light)
            if not self._light or usage.calls > self._light.calls:
                self._light = usage

        return count

    def _watched(self, send: Callable[[], tuple[Trial, Run]]) -> tuple[Trial, Run]:
        breakdown, count_overheads = self._watch(), self._watch_overheads()
        gateway = self.live.gateway if self.has_gateway else None
        before_s = gateway.cpu_s if gateway else 0.0
        with watching(self.gpu_metrics_url) as pages:
            trial, run = send()
        # After a run that is cut short, the gateway works on for a time that the run does not count.
        if gateway and run.seconds >= _MIN_OVERHEAD_RUN_S and not run.cut_short:
            load = max(gateway.cpu_s - before_s, 0) / run.seconds / self.overheads.route.workers
            trial = replace(trial, gateway_load=round(load, 3))
        count_overheads(run)
        trial = replace(trial, gpu=gpu_use(pages))
        if run.went_silent or not run.finished or not self.live.is_healthy:
            return trial, run
        batch_sizes, time_ms = breakdown(run)
        rounded_ms = {stage: round(max(ms, 0.0), 3) for stage, ms in time_ms.items()}
        return replace(trial, batch_sizes=dict(sorted(batch_sizes.items())), time_ms=rounded_ms), run


def load_timeout_s(allowed_s: float, budget: Budget) -> float:
    return min(allowed_s, max(budget.left_s, _MIN_LOAD_TIMEOUT_S))
