"""Tunes a fresh copy of a case through the command line."""

import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.rig import HEADWAY, Row
from benchmarks.tuner.models import Case, lay_out, read_tuned
from benchmarks.tuner.running import case_options, ended_children_cpu_s, load, save
from control_plane.processes import Child

_FIELDS = (
    "goodput_interval_rps",
    "evidence",
    "previous_rps",
    "previous_is_live",
    "limited_by",
    "verified_through",
    "gateway_workers",
)


def case_folder(case: Case, output: Path) -> Path:
    return output / "tunes" / case.name


def tune_folder(case: Case, output: Path, seed: int) -> Path:
    return case_folder(case, output) / str(seed)


def tune(case: Case, output: Path, seed: int, budget: str) -> Row:
    folder = tune_folder(case, output, seed)
    shutil.rmtree(folder, ignore_errors=True)
    lay_out(case, folder)
    command = [HEADWAY, "tune", *case_options(case, folder), f"--workload={folder / 'workload.yaml'}"]
    command += [f"--budget={budget}", "--json", f"--seed={seed}"]
    started_at, cpu_before_s, idle_before_s = time.monotonic(), ended_children_cpu_s(), _idle_s()
    with (
        (folder / "tune.json").open("w") as document,
        (folder / "tune.log").open("w") as log,
        Child(command, stdout=document, stderr=log, cwd=folder) as child,
    ):
        status = child.wait()
    seconds = time.monotonic() - started_at
    said = {} if status else json.loads((folder / "tune.json").read_text())["models"][0]
    result = {
        "model": case.name,
        "seed": seed,
        "budget": budget,
        "exit_status": status,
        # A tune that fails has found nothing, and counts as that.
        "goodput_rps": float(said.get("goodput_rps") or 0),
        **{key: said.get(key) for key in _FIELDS},
        "config": str(read_tuned(case, folder)),
        "seconds": seconds,
        "cores": (ended_children_cpu_s() - cpu_before_s) / seconds,
        "machine_idle_cores": (_idle_s() - idle_before_s) / seconds,
    }
    save(folder / "result.json", result)
    return result


def kept(case: Case, output: Path, seeds: Sequence[int]) -> list[Row]:
    return [result for seed in seeds if (result := load(tune_folder(case, output, seed) / "result.json"))]


def has_finished(case: Case, output: Path, seed: int, budget: str) -> bool:
    """One that failed has finished too: to try it again would hide the failure."""
    return any(result["budget"] == budget for result in kept(case, output, [seed]))


def boldest(results: Sequence[Row]) -> Row | None:
    """The highest promise, which is the likeliest to break."""
    promising = (result for result in results if result["goodput_rps"])
    return max(promising, key=lambda config: config["goodput_rps"], default=None)


def _idle_s() -> float:
    return psutil.cpu_times().idle
