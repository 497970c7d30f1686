"""A model under tuning: its settings, how to put them live, and how to predict them."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import uvloop

from control_plane.engine.manifest import TOKENIZER_FILE
from control_plane.errors import HeadwayError
from control_plane.load.calls import Call, Metadata
from control_plane.load.driver import Run, closed_loop
from control_plane.load.schedule import LengthLimits, Schedule, draw_schedule
from control_plane.load.statistics import Timings
from control_plane.load.texts import TextMaker
from control_plane.spec.sla import Targets
from control_plane.spec.workload import Workload
from control_plane.triton.configs import ModelConfig
from control_plane.triton.repository import Repository
from control_plane.tuning.budget import Budget
from control_plane.tuning.deployment import PROBE_METADATA, Deployment
from control_plane.tuning.trial import Trial, run_trial

Settings = TypeVar("Settings", bound=Hashable)
_WARM_UP = Workload.model_validate({"prompt_tokens": 6, "output_tokens": 2})
_DRAWS = 7
# Past this many requests, one draw is much like another.
_LARGE_SAMPLE = 3000


@dataclass(frozen=True)
class Job:
    repository: Repository
    model: str
    targets: Targets
    workload: Workload
    config_name: str
    triton_binary: Path | None = None
    seed: int | None = None


class Subject(ABC, Generic[Settings]):
    generates: bool
    limits: LengthLimits
    live: Deployment
    # Long enough for a backlog to show, and for a slow spell of the machine to be met.
    trial_s: float

    def __init__(self, job: Job) -> None:
        self.job = job
        self.random = np.random.default_rng(job.seed)
        self.triton_version = ""
        self._trials = 0
        self.texts = TextMaker(job.repository.weights_folder(job.model) / TOKENIZER_FILE)
        self._stack = ExitStack()
        self._live_settings: Settings | None = None
        self._start_s = 0.0

    @abstractmethod
    def profile(self, budget: Budget) -> None:
        """Measures the live model, and fits its cost model."""

    @abstractmethod
    def candidates(self) -> list[Settings]:
        """The existing settings come first, and win ties."""

    def admits(self, settings: Settings) -> bool:
        """Whether these settings can keep the SLA when other classes share the model."""
        return True

    @abstractmethod
    def unbatched(self, settings: Settings) -> Settings: ...

    @abstractmethod
    def family(self, settings: Settings) -> Hashable:
        """Settings of one family behave much alike, so the search keeps only its best few."""

    @abstractmethod
    def shares_costs(self, one: Settings, other: Settings) -> bool:
        """Whether one cost model predicts both, so that a failure of one speaks against the other."""

    @abstractmethod
    def configs(self, settings: Settings) -> dict[str, ModelConfig]:
        """By model, each after the one it calls."""

    @abstractmethod
    def describe(self, settings: Settings) -> dict[str, object]: ...

    @abstractmethod
    def simulate(self, settings: Settings, schedule: Schedule) -> Timings: ...

    @abstractmethod
    def calls(self, schedule: Schedule, metadata: Metadata = ()) -> list[Call]: ...

    @abstractmethod
    def learn(self, settings: Settings, schedule: Schedule, run: Run) -> None:
        """Corrects the cost model by a live run."""

    def draw(self, count: int, rate_rps: float = 1.0) -> Schedule:
        return draw_schedule(self.job.workload, self.limits, count, rate_rps, self.random)

    def activation_s(self, settings: Settings) -> float:
        """About how long `activate` would take."""
        return 0.0 if self._is_live(settings) else 1.25 * self._start_s

    def activate(self, settings: Settings, budget: Budget) -> None:
        """Starts afresh, since a reload would hold two copies of the model, and an unload can hang."""
        if self._is_live(settings):
            return
        started_at = time.monotonic()
        self.close()
        job = self.job
        self.live = self._stack.enter_context(
            Deployment(job.repository.root, self.configs(settings), job.targets, job.triton_binary)
        )
        self._live_settings, self.triton_version = settings, self.live.triton.version
        self._warm_up(budget)
        self._start_s = max(self._start_s, time.monotonic() - started_at)

    def try_live(
        self,
        settings: Settings,
        rate_rps: float,
        count: int,
        budget: Budget,
        limit_s: float,
        *,
        stop_early: bool,
    ) -> tuple[Trial, Timings]:
        self.activate(settings, budget)
        self._trials += 1
        if self.job.seed is not None:
            # How much the search drew depends on the machine's speed, and must not show in a trial.
            self.random = np.random.default_rng([self.job.seed, self._trials])
        schedule = self._typical_schedule(settings, count, rate_rps)
        calls = self.calls(schedule)
        limit_s = min(limit_s, budget.left_s - 0.3)
        trial, run = run_trial(
            self.live.address, schedule, calls, self.job.targets, limit_s, stop_early=stop_early
        )
        self.live.require_running()
        self.learn(settings, schedule, run)
        return trial, Timings.of(run)

    def _typical_schedule(self, settings: Settings, count: int, rate_rps: float) -> Schedule:
        """The middling one of several draws, so that a trial is neither lucky nor unlucky."""
        if count > _LARGE_SAMPLE:
            return self.draw(count, rate_rps)
        draws = [self.draw(count, rate_rps) for _ in range(_DRAWS)]
        draws.sort(key=lambda draw: self.simulate(settings, draw).strain_at_share(self.job.targets))
        return draws[_DRAWS // 2]

    def close(self) -> None:
        self._live_settings = None
        self._stack.close()

    def _is_live(self, settings: Settings) -> bool:
        return settings == self._live_settings

    def _warm_up(self, budget: Budget) -> None:
        """A model's first runs are slow, while its memory is faulted in."""
        schedule = draw_schedule(_WARM_UP, LengthLimits(8, self.generates), 4, 1, self.random)
        self.probe(self.calls(schedule, PROBE_METADATA), len(schedule), budget)

    def probe(self, calls: Iterable[Call], callers: int, budget: Budget, send_s: float = math.inf) -> Run:
        """A closed-loop run, in which nothing excuses an error."""
        run = uvloop.run(closed_loop(self.live.address, calls, callers, send_s=send_s, limit_s=budget.left_s))
        if error := next((outcome.error for outcome in run.outcomes if outcome.error), None):
            self.live.require_running()
            raise HeadwayError(f"'{self.job.model}' failed a request of the workload: {error[:400]}")
        if run.cut_short:
            raise budget.exhausted("was measured")
        return run
