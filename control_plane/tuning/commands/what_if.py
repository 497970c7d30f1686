"""Answers "what if" from a stored profile, with no server and no load."""

from typing import Any

from control_plane.errors import BadInput, HeadwayError
from control_plane.tuning.job import Job
from control_plane.tuning.request import TuneRequest, check_rate
from control_plane.tuning.result import Simulation
from control_plane.tuning.search.candidates import finalists
from control_plane.tuning.search.simulator import IDLE_SHARE, Simulator
from control_plane.tuning.storage.stored import stored_profile

# Of a tune's, since a caller waits for the answer.
_EFFORT = 0.2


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
    performance: Any = profile.twin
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
