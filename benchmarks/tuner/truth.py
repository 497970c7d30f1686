"""The goodput of a case's best config and of its shipped one, from long live runs."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import uvloop

from benchmarks.rig import Row, Started
from benchmarks.tuner import ideal
from benchmarks.tuner.fit import Block, blocks_of, crossing_rps, interval_rps
from benchmarks.tuner.models import Batcher, Case, Config, lay_out, write_as_tuned
from benchmarks.tuner.running import load, save, served, tree_cpu_s
from benchmarks.tuner.traffic import Arrivals, draw, encoded_request
from control_plane.load.calls import Message, call_for
from control_plane.load.driver import Run, Server, open_loop
from control_plane.machine import describe_hardware

# Long beside the second or two in which a queue forgets that it began empty.
_RUN_S, _BLOCK_S, _WARM_S = 60, 10, 3
# The rates of a round aim at these multiples of the misses that the SLA allows.
_MISS_MULTIPLES = (1, 0.5, 2)
# Past this, a quick model's figure is closer than a slow one's can be, and its load only disturbs the rest.
_ENOUGH_REQUESTS = 120_000
KINDS = ("best", "shipped")


def stored(case: Case, output: Path, kind: str) -> Row | None:
    """What has been planned and measured so far, unless the case has changed since."""
    document = load(_path(case, output, kind))
    return document if document and document["case"] == repr(case) else None


def plan(case: Case, output: Path, kind: str) -> None:
    """Stores the config to run, and what the ideal queue expects of it."""
    config = ideal.best_config(case) if kind == "best" else case.shipped
    ideal_rps, steepness = ideal.figure(case, config)
    document = {"schema": 1, "model": case.name, "case": repr(case), "hardware": describe_hardware()}
    document |= {"config": asdict(config), "ideal_rps": ideal_rps, "steepness": steepness, "runs": []}
    save(_path(case, output, kind), document)


def is_complete(document: Row, minutes: int) -> bool:
    runs = document["runs"]
    enough = len(runs) * _RUN_S >= 60 * minutes or sum(run["requests"] for run in runs) >= _ENOUGH_REQUESTS
    return enough and len(runs) >= len(_MISS_MULTIPLES)


def measure(case: Case, output: Path, kind: str, minutes: int) -> None:
    """Adds runs to those that are stored, and stores each as it ends."""
    document, folder = stored(case, output, kind), _path(case, output, kind).with_suffix("")
    config, runs, steepness = _config(document), document["runs"], document["steepness"]
    random = np.random.default_rng()
    lay_out(case, folder)
    if kind == "best":
        write_as_tuned(case, config, folder)
    # The loop would answer a run that is past the goodput by changing the config for the runs after it.
    with served(case, folder, "--no-feedback") as server:
        warm_rps = document["ideal_rps"] / 2
        _send(case, server, draw(case, round(_WARM_S * warm_rps), warm_rps, random))
        while not is_complete(document, minutes):
            place = len(runs) % len(_MISS_MULTIPLES)
            # Rates follow the live figure, so that a wrong guess does not leave the fit to extrapolate.
            rounds = runs[: len(runs) - place]
            centre_rps = crossing_rps(_blocks(rounds), steepness) if rounds else document["ideal_rps"]
            rate_rps = centre_rps * _MISS_MULTIPLES[place] ** (1 / steepness)
            arrivals = draw(case, round(_RUN_S * rate_rps), rate_rps, random)
            run = _observe(case, server, arrivals)
            runs.append(run | {"ideally_missed": ideal.misses(case, config, arrivals)})
            save(_path(case, output, kind), document)


def figures(case: Case, output: Path, kind: str) -> Row | None:
    document = stored(case, output, kind)
    if not document or len(runs := document["runs"]) < len(_MISS_MULTIPLES):
        return None
    return {
        "model": case.name,
        kind: str(_config(document)),
        "goodput_rps": crossing_rps(_blocks(runs)),
        "interval_rps": [round(bound, 1) for bound in interval_rps(_blocks(runs))],
        "ideal_rps": document["ideal_rps"],
        # Apart from `ideal_rps` by the arrivals' luck, and from the live figure by all that is not ideal.
        "ideal_on_these_arrivals_rps": crossing_rps(_blocks(runs, "ideally_missed")),
        **{key: sum(run[key] for run in runs) for key in ("requests", "failed")},
        "misses": sum(len(run["missed"]) for run in runs),
        "send_lag_p99_ms": max(run["send_lag_p99_ms"] for run in runs),
        "cores": median(run["cores"] for run in runs),
    }


def _path(case: Case, output: Path, kind: str) -> Path:
    return output / "truth" / case.name / f"{kind}.json"


def _config(document: Row) -> Config:
    config = document["config"]
    return Config(tuple(Batcher(**batcher) for batcher in config["batchers"]), config["in_flight"])


def _blocks(runs: Sequence[Row], key: str = "missed") -> list[Block]:
    return [
        block for run in runs for block in blocks_of(run["rate_rps"], run["requests"], run[key], _BLOCK_S)
    ]


def _observe(case: Case, server: Started, arrivals: Arrivals) -> Row:
    """The indices of the misses, and what tells whether the run was disturbed."""
    cpu_before_s, machine_before = tree_cpu_s(server.process), psutil.cpu_times()
    run = _send(case, server, arrivals)
    machine = psutil.cpu_times()
    if run.cut_short:
        raise RuntimeError(f"'{case.name}' left requests unanswered")
    missed = [index for index, outcome in enumerate(run.outcomes) if outcome.first_output_s > case.target_s]
    lags_ms = [1000 * (outcome.sent_at - outcome.scheduled_at) for outcome in run.outcomes]
    return {
        "ended_at": time.time(),
        "rate_rps": arrivals.rate_rps,
        "requests": len(run.outcomes),
        "missed": missed,
        "refused": sum(bool(outcome.error) and not outcome.failure for outcome in run.outcomes),
        "failed": sum(bool(outcome.failure) for outcome in run.outcomes),
        "send_lag_p99_ms": float(np.percentile(lags_ms, 99)),
        "send_lag_max_ms": max(lags_ms),
        "cores": (tree_cpu_s(server.process) - cpu_before_s + run.driver_cpu_s) / run.seconds,
        "load_average": os.getloadavg()[0],
        "machine_idle_cores": (machine.idle - machine_before.idle) / run.seconds,
        "machine_stolen_cores": (machine.steal - machine_before.steal) / run.seconds,
    }


def _send(case: Case, server: Started, arrivals: Arrivals) -> Run:
    calls = [call_for(Message(encoded_request(case, length))) for length in arrivals.lengths.tolist()]
    at_s = arrivals.at_s.tolist()
    return uvloop.run(open_loop(Server(server.address), at_s, calls, limit_s=at_s[-1] + 30))
