"""Answers "what if" from a stored profile, with no server and no load."""

import math
from typing import Any

from control_plane.errors import BadInput, HeadwayError
from control_plane.tuning.budget import Budget
from control_plane.tuning.job import Job
from control_plane.tuning.request import TuneRequest, check_rate
from control_plane.tuning.result import Simulation
from control_plane.tuning.search.candidates import IDLE_SHARE, Search
from control_plane.tuning.storage.stored import stored_profile

_SEARCH_S = 1.0


class NoProfile(HeadwayError):
    pass


def simulate(request: TuneRequest, settings: dict[str, str], rate_rps: float | None) -> Simulation:
    """`settings` change those of the model's own config. With none, the best are searched for."""
    if len(request.models) != 1:
        raise BadInput("a simulation takes one model")
    if rate_rps is not None:
        check_rate(rate_rps)
    job = Job(request, request.models[0])
    if not (profile := stored_profile(job).read()):
        raise NoProfile(f"'{job.model}' has no profile of its present files on this machine: tune it first")
    twin: Any = profile.twin
    mix = job.mix(streaming=twin.streams)
    twin.limits.refuse_oversized(job.workload, job.model)
    search = Search(twin, job.workload, mix, request.seed, _SEARCH_S)
    if settings:
        prediction = search.predict(twin.base.changed(settings))
    else:
        prediction = search.finalists(twin.candidates(twin.base, mix), Budget(job.model, math.inf))[0]
    at_rps = rate_rps or prediction.goodput_rps or IDLE_SHARE * prediction.capacity_rps
    point = search.point(prediction.settings, at_rps)
    return Simulation(job.model, prediction.settings.describe(), prediction.goodput_rps, point)
