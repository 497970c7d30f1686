"""A quick search in the simulator, from the settings in force, for the designer and for a new plan."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from control_plane.spec.mix import SlaMix
from control_plane.spec.workload import Workload
from control_plane.triton.configs import config_text, parameters, parse_config, set_parameters
from control_plane.triton.provenance import portable
from control_plane.tuning.kinds.batcher.configs import configs_with, read_settings
from control_plane.tuning.kinds.external_llm.live import read_sequences, write_sequences
from control_plane.tuning.kinds.external_llm.performance import ExternalLlmPerformance
from control_plane.tuning.kinds.llm.performance import LlmPerformance, StepSettings
from control_plane.tuning.live.parts import Parts
from control_plane.tuning.result import Described
from control_plane.tuning.search.estimate import Forecast
from control_plane.tuning.search.simulator import IDLE_SHARE, Simulator
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.performance_model import PerformanceModel
from control_plane.tuning.storage.bundled_profiles import BUNDLED_PROFILES
from control_plane.tuning.storage.profiles import read_performance

_EFFORT, _GAIN = 0.05, 1.08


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
    profile = question.profile
    performance: Any = _read_profile(profile, profile.stat().st_mtime_ns if isinstance(profile, Path) else 0)
    mix = question.sla_mix.checked_mix(question.model, streaming=performance.streams)
    performance.limits.refuse_oversized(question.workload, question.model)
    configs = {name: portable(parse_config(text, name)) for name, text in question.configs.items()}
    parts, own = Parts(configs, configs), configs[question.model]
    present: Any = performance.base
    if isinstance(profile, Path):
        loaded = _loaded_settings(performance, parts)
        present = loaded if performance.knows(loaded) else performance.base
    simulator = Simulator(performance, question.workload, mix, _EFFORT * question.thoroughness)
    count = simulator.long_run_requests
    forecast = simulator.forecast(present, count)
    best, best_forecast = _best(simulator, present, forecast)
    schedule = simulator.schedule(present, count)
    if isinstance(performance, LlmPerformance):
        set_parameters(own, **best.describe())
    elif isinstance(performance, ExternalLlmPerformance):
        write_sequences(own, best)
    else:
        configs = configs_with(parts, best, mix)
    return Design(
        best.describe(),
        {name: config_text(config) for name, config in configs.items()},
        best_forecast.margin * best_forecast.goodput_rps,
        forecast.margin * forecast.goodput_rps,
        0.0 if performance.limits.sizes else float(schedule.prompt_tokens.mean()),
        float(schedule.output_tokens.mean()),
    )


def _loaded_settings(performance: PerformanceModel[Any], parts: Parts) -> Any:
    own = parts.served[parts.model]
    if isinstance(performance, LlmPerformance):
        return StepSettings.read(parameters(own))
    return read_sequences(own) if isinstance(performance, ExternalLlmPerformance) else read_settings(parts)


def _best(simulator: Simulator[Settings], present: Settings, forecast: Forecast) -> tuple[Settings, Forecast]:
    """Each rival gets one run, a little above the best rate so far, and more only if it passes."""
    best, count = present, simulator.long_run_requests
    for rival in simulator.performance.rivals(present, simulator.mix):
        rate_rps = _GAIN * forecast.goodput_rps or 4 * IDLE_SHARE * forecast.capacity_rps
        if simulator.run(rival, rate_rps, count).miss_ratio <= 1:
            theirs = simulator.forecast(rival, count, replace(forecast, goodput_rps=_GAIN * rate_rps))
            best, forecast = (
                (rival, theirs) if theirs.goodput_rps > forecast.goodput_rps else (best, forecast)
            )
    return best, forecast


@functools.lru_cache(maxsize=16)
def _read_profile(profile: Path | str, changed_at: int) -> PerformanceModel[Any]:
    return read_performance(profile) if isinstance(profile, Path) else BUNDLED_PROFILES[profile]()
