"""A live model under measurement: its settings, how to put them in force, and how to load it."""

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Generic

import numpy as np
import uvloop

from control_plane.engine.manifest import TOKENIZER_FILE
from control_plane.errors import HeadwayError
from control_plane.load.calls import Call
from control_plane.load.driver import Run, Server, closed_loop, open_loop
from control_plane.load.makers import RequestMaker
from control_plane.load.schedule import Schedule, draw_schedule
from control_plane.load.texts import NO_TOKENIZER, TextMaker
from control_plane.spec.units import format_duration
from control_plane.triton.configs import read_config
from control_plane.triton.connection import model_error
from control_plane.tuning.budget import Budget
from control_plane.tuning.gpu_watch import gpu_use, watching
from control_plane.tuning.kinds.batcher.configs import Configs, Parts
from control_plane.tuning.live.deployment import Deployment
from control_plane.tuning.live.trial import run_callers, run_trial
from control_plane.tuning.live.trial_gateway import PROBE_METADATA, class_metadata
from control_plane.tuning.result import Trial
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.performance_model import PerformanceModel

# A model is taken to hang after a silence of a few times its target, within these bounds.
_PATIENCE_S = (30.0, 120.0)
_MIN_LOAD_TIMEOUT_S = 20
# Given a run, says how many batches had each size, and the mean request's milliseconds by stage.
Breakdown = Callable[[Run], tuple[dict[int, int], dict[str, float]]]


class Rejected(HeadwayError):
    """The model answered with an error, and is still running."""


class LiveModel(ABC, Generic[Settings]):
    maker: RequestMaker
    base: Settings  # those of config.pbtxt, or of the running server
    previous: Settings  # those of an earlier tune, if there was one

    def __init__(self, live: Deployment, parts: Parts, *, bare: bool = False) -> None:
        self.job, self.live, self.parts = live.job, live, parts
        self.mix = self.job.mix(streaming=parts.streams)
        self.random = np.random.default_rng(self.job.request.seed)
        self.triton_version = live.triton.version
        self.notes: list[str] = []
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

    def survives_bursts(self, settings: Settings, budget: Budget) -> bool:
        return True

    def earlier_configs(self) -> Configs:
        """A running server's own config is the one before, whatever lies on disk."""
        paths = (
            {}
            if self.job.request.triton
            else {name: self.job.tuned_path(name) for name in self.parts.written}
        )
        own = paths.get(self.job.model)
        return {
            name: read_config(path) for name, path in paths.items() if own and own.exists() and path.exists()
        }

    def texts(self) -> TextMaker:
        if not (repository := self.job.exported):
            self.notes.append(NO_TOKENIZER)
        return TextMaker(repository.weights_folder(self.job.model) / TOKENIZER_FILE if repository else None)

    def draw(self, count: int, rate_rps: float = 1.0) -> Schedule:
        shares = [each.share for each in self.mix.classes]
        return draw_schedule(self.job.workload, self.maker.limits, count, rate_rps, self.random, shares)

    def probe_calls(self, schedule: Schedule) -> list[Call]:
        return self.maker.calls(schedule, self.random, [PROBE_METADATA] * len(self.mix.classes))

    def activation_s(self, settings: Settings) -> float:
        """About how long `activate` would take."""
        return 0.0 if settings == self._live_settings else 1.25 * self._start_s

    def activate(self, settings: Settings, budget: Budget) -> None:
        if settings == self._live_settings:
            return
        started_at, self._live_settings = time.monotonic(), None
        timeout_s = load_timeout_s(self.job.request.load_timeout_s, budget)
        self.live.deploy(self.configs(settings), None if self._bare else self.mix, timeout_s)
        self._warm_up(settings, budget)
        self._live_settings = settings
        self._start_s = max(self._start_s, time.monotonic() - started_at)

    def forget_activation(self) -> None:
        self._live_settings = None

    def try_rate(self, schedule: Schedule, limit_s: float, *, stop_early: bool) -> tuple[Trial, Run]:
        """Call `require_sound` next."""
        calls = self.maker.calls(schedule, self.random, class_metadata(self.mix))
        breakdown = self._watch()
        with watching(self.gpu_metrics_url) as pages:
            trial, run = run_trial(
                self._server(),
                schedule,
                calls,
                self.mix,
                limit_s,
                streaming=self.maker.streams,
                stop_early=stop_early,
            )
        return self._explained(replace(trial, gpu=gpu_use(pages)), run, breakdown), run

    def try_callers(self, callers: int, seconds: float) -> tuple[Trial, Run]:
        """Callers that wait for their answers cannot overload a model, so none is refused."""
        calls, breakdown = itertools.cycle(self.probe_calls(self.draw(max(2000, callers)))), self._watch()
        server = self._server()
        trial, run = run_callers(
            server,
            calls,
            callers,
            self.mix,
            seconds,
            seconds + server.patience_s,
            streaming=self.maker.streams,
        )
        return self._explained(trial, run, breakdown), run

    def probe(self, calls: Iterable[Call], callers: int, budget: Budget, send_s: float = math.inf) -> Run:
        """A closed-loop run, in which nothing excuses an error."""
        run = uvloop.run(closed_loop(self._server(), calls, callers, send_s=send_s, limit_s=budget.left_s))
        self.require_sound(run, tolerated=0)
        if run.cut_short:
            raise budget.exhausted("was measured")
        return run

    def rehearse(self, schedule: Schedule, budget: Budget) -> Run:
        """An open-loop run that is not judged. It shows the costs that only real arrivals have."""
        limit_s = min(2 * schedule.duration_s + 5, budget.left_s)
        calls = self.probe_calls(schedule)
        run = uvloop.run(open_loop(self._server(), schedule.at_s.tolist(), calls, limit_s=limit_s))
        self.require_sound(run)
        return run

    def require_sound(self, run: Run, tolerated: float = 0.25) -> None:
        """Raises if the model has crashed or hangs, or failed more than this share of requests."""
        failures = [each.failure for each in run.outcomes if each.failure]
        said = model_error(failures[0])[:400] if failures else ""
        try:
            self.live.require_running()
        except HeadwayError as error:
            raise HeadwayError(f"{error}; a request got: {said}" if said else str(error)) from None
        if run.went_silent:
            silence = format_duration(self._server().patience_s)
            raise HeadwayError(f"'{self.job.model}' hangs: it answered nothing for {silence}. {said}".strip())
        if len(failures) > tolerated * len(run.outcomes):
            raise Rejected(
                f"'{self.job.model}' failed {len(failures)} of {len(run.outcomes)} requests: {said}"
            )

    def _explained(self, trial: Trial, run: Run, breakdown: Breakdown) -> Trial:
        if run.went_silent or not any(each.finished for each in run.outcomes) or not self.live.triton.healthy:
            return trial
        batch_sizes, time_ms = breakdown(run)
        rounded_ms = {stage: round(max(ms, 0.0), 3) for stage, ms in time_ms.items()}
        return replace(trial, batch_sizes=dict(sorted(batch_sizes.items())), time_ms=rounded_ms)

    def _server(self) -> Server:
        least_s, most_s = _PATIENCE_S
        patience_s = min(max(3 * self.mix.first_output_s, least_s), most_s)
        return Server(self.live.address, patience_s, lambda: self.live.triton.healthy, self.live.drain_s)


def load_timeout_s(allowed_s: float, budget: Budget) -> float:
    return min(allowed_s, max(budget.left_s, _MIN_LOAD_TIMEOUT_S))
