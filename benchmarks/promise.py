"""How long tuning takes, and whether the goodput that it reports holds."""

import contextlib
import json
import shutil
import sys
import time
from collections.abc import Iterator

import psutil
import uvloop

from benchmarks.rig import HEADWAY, REPOSITORY, RESULTS, Row, Traffic, gateway, machine_gflops, tuned
from control_plane.load.driver import Server, closed_loop
from control_plane.processes import Child
from control_plane.spec.mix import Mix
from control_plane.tuning.live.trial import run_trial

MIN_RUN_S = 30


def tune() -> Iterator[Row]:
    """In an empty folder, so the time includes both exports."""
    shutil.rmtree(REPOSITORY, ignore_errors=True)
    started_at, peak_bytes = time.monotonic(), 0
    command = [HEADWAY, "tune", "--sla", "chat", "--json"]
    with (
        (RESULTS / "tuned.json").open("w") as output,
        Child(command, cwd=RESULTS, stdout=output, stderr=None) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak_bytes = max(
                    peak_bytes, sum(p.memory_info().rss for p in (root, *root.children(recursive=True)))
                )
            time.sleep(0.5)
    if process.returncode:
        (RESULTS / "tuned.json").unlink()
        sys.exit("the tune failed")
    yield {"seconds": time.monotonic() - started_at, "peak_resident_gb": peak_bytes / 1e9}
    for model in json.loads((RESULTS / "tuned.json").read_text())["models"]:
        fields = ("model", "goodput_rps", "predicted_rps", "attainment", "requests", "seconds", "settings")
        yield {key: model[key] for key in fields} | {"unbatched_rps": model["unbatched"]["goodput_rps"]}


def promise(model: str) -> Iterator[Row]:
    traffic = Traffic(model)
    with gateway(f"--model={model}") as served:
        uvloop.run(closed_loop(Server(served.address), traffic.draw(4)[1], 1, send_s=10, limit_s=60))
        for share in (0.9, 1.3):
            rate_rps = share * tuned(model)["goodput_rps"]
            schedule, calls = traffic.draw(max(300, int(rate_rps * MIN_RUN_S)), rate_rps)
            speed = machine_gflops()
            trial, _ = run_trial(
                Server(served.address),
                schedule,
                calls,
                Mix.single(traffic.targets),
                schedule.duration_s + 60,
                streaming=model == "chat",
            )
            yield {
                "model": model,
                "share_of_goodput": share,
                "rate_rps": rate_rps,
                "requests": trial.requests,
                "attainment": trial.attainment,
                "sla_met": trial.passed,
                "core_gflops": (round(speed), round(machine_gflops())),
            }
