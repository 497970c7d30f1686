"""NVIDIA's Model Analyzer and `perf_analyzer`, installed apart from Headway and run on the same Triton."""

import contextlib
import csv
import ctypes.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from control_plane.errors import HeadwayError
from control_plane.keeper import clean_up
from control_plane.machine import uninterrupted
from control_plane.processes import Child
from control_plane.triton.configs import ModelConfig, read_config
from control_plane.triton.server.host import Host, require
from control_plane.triton.server.launch import prepare
from control_plane.triton.server.process import Ports

HOME = Path(".peers/analyzer").resolve()
# The client of the embedded server's release. Its wheel holds `perf_analyzer`, which the locked one lacks.
PERF_WHEEL, PERF_HOME = "tritonclient==2.51.0", HOME / "perf"
SEARCH_LIMIT_S = 25 * 60
DRAIN_LIMIT_S = 120
# `perf_analyzer` pools three windows, and each lasts a fifth longer than it is told to.
WINDOWS, WINDOW_STRETCH = 3, 1.2


@dataclass(frozen=True)
class Analysis:
    """The best measurement within the latency budget. If none was within it, `promised_p99_ms` is over."""

    seconds: float
    measurements: int
    config: ModelConfig
    promised_rps: float
    promised_p99_ms: float


@dataclass(frozen=True)
class Measured:
    """Latencies run from the real send, not the scheduled one, and include the client's serialisation."""

    throughput_rps: float
    mean_ms: float
    p50_ms: float
    p95_ms: float
    p99_ms: float


def install() -> None:
    if not ctypes.util.find_library("b64"):
        raise HeadwayError("perf_analyzer needs libb64: install it with `apt-get install libb64-0d`")
    if not shutil.which("setpriv"):
        raise HeadwayError("this benchmark needs setpriv: install it with `apt-get install util-linux`")
    lock = Path(__file__).with_name("analyzer.lock")
    installed = HOME / lock.name
    if installed.exists() and installed.read_text() == lock.read_text():
        return
    host = Host.inspect()
    require(host.checks())
    subprocess.run([sys.executable, "-m", "venv", "--clear", HOME], check=True)
    # Without dependencies: the lock is complete but for CUDA's, which a search on the CPU never imports.
    pip = [HOME / "bin/pip", "install", "-q", "--no-deps"]
    subprocess.run([*pip, "-r", lock], check=True)
    subprocess.run([*pip, "--no-compile", "--target", PERF_HOME, PERF_WHEEL], check=True)
    (cudart,) = (host.triton_files.parent.parent / "nvidia_pytriton.libs").glob("libcudart-*")
    (PERF_HOME / "lib").mkdir()
    shutil.copy(cudart, PERF_HOME / "lib/libcudart.so.12")
    shutil.copy(lock, installed)


def quick_search(
    repository_root: Path,
    model: str,
    latency_budget_ms: int,
    shapes: dict[str, list[int]],
    input_data: Path | None,
    *,
    _settings: dict[str, object] | None = None,
) -> Analysis:
    """Model Analyzer's quick search with its defaults. `_settings` can narrow it, to try this code out."""
    install()
    with _scratch() as scratch, contextlib.ExitStack() as stack:
        unused = shutil.ignore_patterns("configs", "reports")
        shutil.copytree(repository_root / model, scratch / "models" / model, ignore=unused)
        flags: dict[str, object] = {"shape": _shape_words(shapes)} if shapes else {}
        if input_data:
            # Model Analyzer splits its commands at spaces, which the original's path may have.
            flags["input-data"] = str(shutil.copy(input_data, scratch / "input.json"))
        ports = Ports.reserve(stack)
        settings = {
            "model_repository": str(scratch / "models"),
            "profile_models": {model: {"cpu_only": True, "perf_analyzer_flags": flags}},
            "run_config_search_mode": "quick",
            "latency_budget": latency_budget_ms,
            "triton_launch_mode": "local",
            "triton_server_path": str(_triton_script(scratch, ports)),
            "triton_http_endpoint": ports.address(ports.http),
            "triton_grpc_endpoint": ports.address(ports.grpc),
            "triton_metrics_url": f"http://{ports.address(ports.metrics)}/metrics",
            "perf_analyzer_path": str(_perf_script(scratch)),
            "skip_detailed_reports": True,
            **(_settings or {}),
        }
        (scratch / "profile.yaml").write_text(yaml.safe_dump(settings))
        started_at = time.time()
        command = [str(HOME / "bin/model-analyzer"), "profile", "--config-file=profile.yaml"]
        rows = _run(command, scratch, SEARCH_LIMIT_S, table="results/metrics-model-inference.csv")
        # The checkpoint is written when the search ends, before any report is drawn.
        ended_at = max(checkpoint.stat().st_mtime for checkpoint in (scratch / "checkpoints").iterdir())
        # The rows are in Model Analyzer's own order, which may put a config that misses the budget first.
        best = next((row for row in rows if row["Satisfies Constraints"] == "Yes"), rows[0])
        config = read_config(scratch / "output_model_repository" / best["Model Config Path"] / "config.pbtxt")
    config.ClearField("name")
    return Analysis(
        ended_at - started_at,
        len(rows),
        config,
        float(best["Throughput (infer/sec)"]),
        float(best["p99 Latency (ms)"]),
    )


def perf_analyzer(
    grpc_address: str,
    model: str,
    rate_rps: float,
    seconds: float,
    shapes: dict[str, list[int]],
    input_data: Path | None,
) -> Measured:
    """Poisson arrivals, with no warm-up. Its seed is fixed: every run has the same gaps, to scale."""
    install()
    with _scratch() as scratch:
        command = [
            str(_perf_script(scratch)),
            *("-m", model, "-i", "grpc", "-u", grpc_address, "-f", "measured.csv", "--verbose-csv"),
            "--async",
            f"--request-rate-range={rate_rps:f}",
            "--request-distribution=poisson",
            f"--measurement-interval={round(1000 * seconds / WINDOWS / WINDOW_STRETCH)}",
            "--stability-percentage=1000000",  # so that the first three windows always pass
            f"--input-data={input_data.resolve() if input_data else 'random'}",
            *(f"--shape={word}" for word in _shape_words(shapes)),
        ]
        (row,) = _run(command, scratch, seconds + DRAIN_LIMIT_S, table="measured.csv")
    latencies_ms = (float(row[f"{name} latency"]) / 1000 for name in ("Avg", "p50", "p95", "p99"))
    return Measured(float(row["Inferences/Second"]), *latencies_ms)


def _shape_words(shapes: dict[str, list[int]]) -> list[str]:
    return [f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items()]


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    scratch = Path(tempfile.mkdtemp(prefix="headway-analyzer-"))
    try:
        yield scratch
    finally:
        with uninterrupted():
            clean_up(scratch)


def _triton_script(scratch: Path, ports: Ports) -> Path:
    """The server as `TritonServer` starts it. Model Analyzer adds the repository and the ports."""
    command, environment = prepare(None, scratch)
    flags = [
        f"--backend-config=python,shm-region-prefix-name={scratch.name}",
        "--exit-timeout-secs=2",
        "--log-info=false",
        *(f"--{service}-address={ports.host}" for service in ("http", "grpc", "metrics")),
    ]
    changed = {name: value for name, value in environment.items() if value != os.environ.get(name)}
    return _script(scratch / "tritonserver", [*command, *flags], changed)


def _perf_script(scratch: Path) -> Path:
    command = [str(PERF_HOME / "bin/perf_analyzer")]
    return _script(scratch / "perf_analyzer", command, {"LD_LIBRARY_PATH": str(PERF_HOME / "lib")})


def _script(path: Path, command: list[str], variables: dict[str, str]) -> Path:
    # Model Analyzer starts each program in a session of its own, which would outlive it if it were killed.
    words = ["setpriv", "--pdeathsig=KILL", "env", *(f"{n}={v}" for n, v in variables.items()), *command]
    # A killed Triton leaves its stubs running, so its process group is ended after it.
    sweeper = "(tail --pid=$$ -s 0.2 -f /dev/null; kill -KILL -$$) &"
    path.write_text(f'#!/bin/sh\n{sweeper}\nexec {shlex.join(words)} "$@"\n')
    path.chmod(0o700)
    return path


def _run(command: list[str], scratch: Path, limit_s: float, table: str) -> list[dict[str, str]]:
    """The rows of the CSV file that a command writes."""
    name = Path(command[0]).name
    # Some proxy settings would send even loopback calls away.
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    with Child(command, cwd=scratch, env={**environment, "TMPDIR": str(scratch)}) as child:
        try:
            status = child.wait(limit_s)
        except subprocess.TimeoutExpired:
            raise HeadwayError(f"{name} did not end within {limit_s:.0f}s: {_last_words(child)}") from None
        finally:
            child.kill()  # on SIGTERM, both tools would finish their measurement first
        if status or not (scratch / table).exists():
            raise HeadwayError(f"{name} gave no result (status {status}): {_last_words(child)}")
    with (scratch / table).open(newline="") as rows:
        return list(csv.DictReader(rows))


def _last_words(child: Child) -> str:
    return " ".join(child.output().decode(errors="replace").split())[-600:]
