"""A quick search in the simulator, from the settings in force, for the designer and for a new plan."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from control_plane.load.schedule import Schedule, draw_schedule
from control_plane.spec.mix import Agreements, Mix
from control_plane.spec.workload import Workload
from control_plane.triton.configs import config_text, parameters, parse_config, set_parameters
from control_plane.triton.provenance import portable
from control_plane.tuning.kinds.batcher.configs import Parts
from control_plane.tuning.kinds.external_llm.live import read_sequences, write_sequences
from control_plane.tuning.kinds.external_llm.performance import ExternalLlmPerformance
from control_plane.tuning.kinds.llm.performance import LlmPerformance, StepSettings
from control_plane.tuning.result import Described
from control_plane.tuning.search.candidates import predict
from control_plane.tuning.search.verification import MARGIN
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.performance_model import PerformanceModel
from control_plane.tuning.storage.bundled_profiles import BUNDLED_PROFILES
from control_plane.tuning.storage.profiles import read_performance

_BISECTIONS, _GAIN, _MAX_GAINS = 6, 1.08, 4


@dataclass(frozen=True)
class Question:
    model: str
    profile: Path | str  # or the name of a bundled one
    configs: dict[str, str]  # as now served, the model's own last
    agreements: Agreements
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
    twin: Any = _twin(profile, profile.stat().st_mtime_ns if isinstance(profile, Path) else 0)
    mix = question.agreements.checked_mix(question.model, streaming=twin.streams)
    twin.limits.refuse_oversized(question.workload, question.model)
    configs = {name: portable(parse_config(text, name)) for name, text in question.configs.items()}
    parts, own = Parts(configs, configs), configs[question.model]
    present: Any = twin.base
    if isinstance(profile, Path):
        loaded = _read_settings(twin, parts)
        present = loaded if twin.knows(loaded) else twin.base
    count = question.thoroughness * twin.quick_requests(present)
    shares = [each.share for each in mix.classes]
    schedule = draw_schedule(question.workload, twin.limits, count, 1, np.random.default_rng(0), shares)
    present_rps = predict(twin, present, schedule, mix, _BISECTIONS).goodput_rps
    best, best_rps = _best(twin, present, present_rps, schedule, mix)
    if isinstance(twin, LlmPerformance):
        set_parameters(own, **best.describe())
    elif isinstance(twin, ExternalLlmPerformance):
        write_sequences(own, best)
    else:
        configs = parts.configs(best, mix)
    return Design(
        best.describe(),
        {name: config_text(config) for name, config in configs.items()},
        MARGIN * best_rps,
        MARGIN * present_rps,
        0.0 if twin.limits.sizes else float(schedule.prompt_tokens.mean()),
        float(schedule.output_tokens.mean()),
    )


def _read_settings(twin: PerformanceModel[Any], parts: Parts) -> Any:
    own = parts.served[parts.model]
    if isinstance(twin, LlmPerformance):
        return StepSettings.read(parameters(own))
    return read_sequences(own) if isinstance(twin, ExternalLlmPerformance) else parts.read()


def _best(
    twin: PerformanceModel[Settings], present: Settings, present_rps: float, schedule: Schedule, mix: Mix
) -> tuple[Settings, float]:
    """Each rival gets one run, a little above the best rate so far, and more only while it passes."""
    best, rate_rps = present, present_rps or 0.02 * twin.capacity_rps(present, schedule, mix)
    for rival in twin.rivals(present, mix):
        for _ in range(_MAX_GAINS):
            if not twin.simulate(rival, schedule.at_rate(_GAIN * rate_rps), mix).meets(mix):
                break
            best, rate_rps = rival, _GAIN * rate_rps
    best_rps = present_rps if best == present else predict(twin, best, schedule, mix, _BISECTIONS).goodput_rps
    return (best, best_rps) if best_rps > present_rps else (present, present_rps)


@functools.lru_cache(maxsize=16)
def _twin(profile: Path | str, changed_at: int) -> PerformanceModel[Any]:
    return read_performance(profile) if isinstance(profile, Path) else BUNDLED_PROFILES[profile]()
