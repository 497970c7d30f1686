"""Answers "what if" from a stored profile, with no server and no load."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from control_plane.errors import BadInput, HeadwayError
from control_plane.spec.mix import SlaMix
from control_plane.spec.workload import Workload
from control_plane.triton.configs import config_text, parse_config
from control_plane.triton.provenance import portable
from control_plane.tuning.job import Job
from control_plane.tuning.parts import Parts
from control_plane.tuning.request import TuneRequest, check_rate
from control_plane.tuning.result import Described, Simulation
from control_plane.tuning.search.candidates import finalists
from control_plane.tuning.search.estimate import Forecast
from control_plane.tuning.search.simulator import IDLE_SHARE, Simulator
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.performance_model import PerformanceModel
from control_plane.tuning.storage.profiles import BUNDLED_PROFILES, read_performance
from control_plane.tuning.storage.stored import stored_profile

# A page waits for a design, so its runs are short, and a rival must gain more than their noise.
_DESIGN_EFFORT, _GAIN = 0.05, 1.08
# Of a tune's, since a caller waits for the answer.
_EFFORT = 0.2


@dataclass(frozen=True)
class Question:
    model: str
    profile: Path | str  # or the name of a bundled one
    configs: dict[str, str]  # as now served, the model's own last
    sla_mix: SlaMix
    workload: Workload
    thoroughness: int  # 1 takes about a second


@dataclass(frozen=True)
class Design:
    """Predictions, with the margin that a tune leaves."""

    settings: Described
    configs: dict[str, str]
    goodput_rps: float
    present_rps: float
    prompt_tokens: float
    output_tokens: float


def design(question: Question) -> Design:
    """A quick search from the settings in force, for the designer and for a new plan."""
    profile = question.profile
    performance = _read_profile(profile, profile.stat().st_mtime_ns if isinstance(profile, Path) else 0)
    mix = question.sla_mix.checked_mix(question.model, streaming=performance.streams)
    performance.limits.refuse_oversized(question.workload, question.model)
    configs = {name: portable(parse_config(text, name)) for name, text in question.configs.items()}
    parts, present = Parts(configs, configs), performance.base
    if isinstance(profile, Path) and performance.knows(loaded := performance.settings_in(parts)):
        present = loaded
    simulator = Simulator(performance, question.workload, mix, _DESIGN_EFFORT * question.thoroughness)
    count = simulator.long_run_requests
    forecast = simulator.forecast(present, count)
    best, best_forecast = _best(simulator, present, forecast)
    schedule = simulator.schedule(present, count)
    return Design(
        best.describe(),
        {name: config_text(config) for name, config in performance.configs_with(parts, best, mix).items()},
        best_forecast.margin * best_forecast.goodput_rps,
        forecast.margin * forecast.goodput_rps,
        0.0 if performance.limits.sizes else float(schedule.prompt_tokens.mean()),
        float(schedule.output_tokens.mean()),
    )


def _best(simulator: Simulator[Settings], present: Settings, forecast: Forecast) -> tuple[Settings, Forecast]:
    """Each rival gets one run, a little above the best rate so far, and more only if it passes."""
    best, count = present, simulator.long_run_requests
    for rival in simulator.performance.rivals(present, simulator.mix):
        rate_rps = _GAIN * forecast.goodput_rps or 4 * IDLE_SHARE * forecast.capacity_rps
        if simulator.run(rival, rate_rps, count).miss_ratio <= 1:
            theirs = simulator.forecast(rival, count, replace(forecast, goodput_rps=_GAIN * rate_rps))
            if theirs.goodput_rps > forecast.goodput_rps:
                best, forecast = rival, theirs
    return best, forecast


@functools.lru_cache(maxsize=16)
def _read_profile(profile: Path | str, changed_at: int) -> PerformanceModel[Any]:
    return read_performance(profile) if isinstance(profile, Path) else BUNDLED_PROFILES[profile]()


class NoProfile(HeadwayError):
    pass


def simulate(request: TuneRequest, settings: dict[str, str], rate_rps: float | None) -> Simulation:
    """`settings` change those of the model's own config. With none, the best are searched for."""
    if len(request.models) != 1:
        raise BadInput("a simulation takes one model")
    check_rate(rate_rps)
    job = Job(request, request.models[0])
    if not (profile := stored_profile(job).read()):
        raise NoProfile(f"'{job.model}' has no profile of its present files on this machine: tune it first")
    performance: Any = profile.performance
    mix = job.mix(streaming=performance.streams)
    performance.limits.refuse_oversized(job.workload, job.model)
    simulator = Simulator(performance, job.workload, mix, _EFFORT, request.seed or 0)
    if settings:
        chosen = performance.base.changed(settings)
    else:
        chosen = finalists(simulator, performance.candidates(performance.base, mix))[0]
    forecast = simulator.forecast(chosen, simulator.long_run_requests)
    at_rps = rate_rps or forecast.goodput_rps or IDLE_SHARE * forecast.capacity_rps
    point = simulator.point(chosen, at_rps, simulator.long_run_requests)
    return Simulation(job.model, chosen.describe(), forecast.goodput_rps, point)
