"""The servers and traffic that the benchmarks share. Everything runs on loopback, for a bounded time."""

import itertools
import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import psutil
from tritonclient.grpc import service_pb2

from control_plane.export.install import change_precision, export_missing, export_model
from control_plane.load.calls import Call, Message, Metadata, Outcome, call_for
from control_plane.load.driver import Run
from control_plane.load.makers import EmbeddingMaker, GenerationMaker
from control_plane.load.schedule import LengthLimits, Schedule, draw_schedule
from control_plane.load.texts import TextMaker
from control_plane.model_contract.manifest import TOKENIZER_FILE
from control_plane.processes import Child
from control_plane.spec.sla import PRESETS, Targets
from control_plane.spec.workload import Workload
from control_plane.triton.configs import set_parameters
from control_plane.triton.repository import Repository, lay_out_bundled
from control_plane.triton.server.process import Ports, TritonServer

RESULTS = Path("bench-results").resolve()
REPOSITORY = RESULTS / "model_repository"
HEADWAY = str(Path(sys.executable).with_name("headway"))
ANALYTICS: Metadata = (("x-headway-sla", "analytics"),)
LARGER_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
Row = dict[str, Any]

SLEEP_S, SLEEPER_ROWS = 0.05, 8
# What `slow` can do: batches of 4, each in 100 ms.
SLOW_RPS = 40
IMAGE_SHAPE = [3, 640, 640]
_SLEEPER = """
import time
import triton_python_backend_utils as pb_utils

def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass

class TritonPythonModel:
    def execute(self, requests):
        began_at = time.monotonic()
        outputs = (pb_utils.Tensor("y", request.inputs()[0].as_numpy()) for request in requests)
        responses = [pb_utils.InferenceResponse([output]) for output in outputs]
        {work}
        return responses
"""
_SLEEPER_CONFIG = """
backend: "python"
max_batch_size: {rows}
dynamic_batching {{ {batching} }}
instance_group [{{ count: 1 kind: KIND_CPU }}]
input [{{ name: "x" data_type: TYPE_FP32 dims: {dims} }}]
output [{{ name: "y" data_type: TYPE_FP32 dims: {dims} }}]
"""


def repository() -> Repository:
    """The bundled models, with Python ones that sleep or compute for each batch, or do nothing."""
    if not REPOSITORY.exists():
        lay_out_bundled(REPOSITORY)
    stalling = "priority_levels: 2 default_priority_level: 1"
    for name, work, rows, batching in (
        ("sleeper", f"time.sleep({SLEEP_S})", SLEEPER_ROWS, ""),
        ("slow", "time.sleep(0.1)", 4, ""),
        ("quick", "time.sleep(max(0, began_at + 0.002 - time.monotonic()))", 128, ""),
        ("gathering", "pass", 128, "max_queue_delay_microseconds: 5000"),
        ("image", "pass", 1, ""),
        ("noop", "pass", 32, ""),
        ("costly", "burn(0.03 + 0.002 * len(requests))", 8, ""),
        ("plain", "time.sleep(0.02)", 4, ""),
        ("levelled", "time.sleep(0.02)", 4, stalling),
    ):
        (REPOSITORY / name / "1").mkdir(parents=True, exist_ok=True)
        (REPOSITORY / name / "1/model.py").write_text(_SLEEPER.format(work=work))
        dims = IMAGE_SHAPE if name == "image" else [16]
        config = _SLEEPER_CONFIG.format(rows=rows, batching=batching, dims=dims)
        (REPOSITORY / name / "config.pbtxt").write_text(config)
    return Repository(REPOSITORY)


def chat_in(precision: str, checkpoint: str = "") -> Repository:
    """By default with the bundled checkpoint."""
    if precision == "fp32" and not checkpoint:
        models = repository()
    else:
        if not (root := RESULTS / f"{precision}{Path(checkpoint).name}").exists():
            lay_out_bundled(root)
        models = Repository(root)
    if checkpoint and models.needs_export("chat"):
        export_model(models, "chat", checkpoint, print, precision)
    change_precision(models, "chat", precision, print)
    return models


def headway_json(*arguments: str) -> Row:
    return json.loads(subprocess.run([HEADWAY, *arguments], stdout=subprocess.PIPE, check=True).stdout)


def tuned(model: str) -> Row:
    path = RESULTS / "tuned.json"
    if not path.exists():
        sys.exit('this benchmark needs the tuned configs: run `make bench ARGS="tune"` first')
    return next(result for result in json.loads(path.read_text())["models"] if result["model"] == model)


@contextmanager
def triton(
    model: str,
    config_name: str | None = "chat",
    models: Repository | None = None,
    also: Sequence[str] = (),
    ports: Ports | None = None,
    **parameters: str,
) -> Iterator[TritonServer]:
    """`parameters` change the model's own config."""
    models = models or repository()
    export_missing(models, [model, *also], print)
    with TritonServer(models.root, config_name=config_name, ports=ports) as server:
        for name in models.with_dependencies([model, *also]):
            config = models.config(name) if parameters and name == model else None
            if config:
                set_parameters(config, **parameters)
            server.load(name, config)
        yield server


ANY_PORTS = ("--http-port=0", "--grpc-port=0", "--ready-file")
START_S, STOP_S = 600, 60


@dataclass(frozen=True)
class Started:
    address: str
    process: psutil.Process
    http_address: str


@contextmanager
def started(command: list[str], **options: Any) -> Iterator[Started]:
    """A server whose last argument is left to be added: the file that it writes its addresses to."""
    ready_file = (scratch := Path(tempfile.mkdtemp(prefix="headway-bench-"))) / "ready.json"
    with Child([*command, ready_file], STOP_S, scratch, **options) as child:
        deadline = time.monotonic() + START_S
        while not ready_file.exists():
            if child.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{' '.join(command)} did not start:\n{child.output().decode()}")
            time.sleep(0.1)
        addresses = json.loads(ready_file.read_text())
        yield Started(addresses["grpc"], child.program(), addresses.get("http", ""))


def gateway(
    *arguments: str,
    behind: TritonServer | Sequence[TritonServer] = (),
    config: Row | None = None,
    command: str = HEADWAY,
    repository: bool = True,
):
    (folder := RESULTS / "state" / secrets.token_hex(4)).mkdir(parents=True)
    words = [
        command,
        "serve",
        "--sla=chat",
        *[f"--repository={REPOSITORY}"] * repository,
        f"--state={folder}",
        *arguments,
    ]
    for server in [behind] if isinstance(behind, TritonServer) else behind:
        words += [f"--triton={server.grpc_address}", f"--triton-metrics={server.metrics_url}"]
    if config:
        (folder / "gateway.json").write_text(json.dumps(config))
        words.append(f"--config={folder / 'gateway.json'}")
    return started([*words, *ANY_PORTS], process_group=0)


@contextmanager
def chat_url(models: Repository, *arguments: str, **parameters: str) -> Iterator[str]:
    """Of an untuned `chat` behind a gateway. Its prefix cache is off, as its peers' are."""
    with (
        triton("chat", config_name=None, models=models, prefix_cache_size="off", **parameters) as server,
        gateway(*arguments, f"--repository={models.root}", behind=server) as front,
    ):
        yield f"http://{front.http_address}/v1"


class Traffic:
    """Requests for one model, from a fresh seed."""

    def __init__(self, model: str, workload: Workload | None = None) -> None:
        self.model = model
        self.targets: Targets = PRESETS["chat"].targets(model, streaming=model == "chat")
        self._workload = workload or Workload()
        self._random = np.random.default_rng()
        if model in ("chat", "embed"):
            self.texts = TextMaker(repository().weights_folder(model) / TOKENIZER_FILE)

    def draw(self, count: int, rate_rps: float = 1, metadata: Metadata = ()) -> tuple[Schedule, list[Call]]:
        limits = LengthLimits(512, generates=self.model == "chat")
        schedule = draw_schedule(self._workload, limits, count, rate_rps, self._random)
        if self.model in ("chat", "embed"):
            kind = GenerationMaker if self.model == "chat" else EmbeddingMaker
            return schedule, kind(self.model, self.texts, 512).calls(schedule, self._random, [metadata])
        request = service_pb2.ModelInferRequest(model_name=self.model, raw_input_contents=[bytes(64)])
        request.inputs.add(name="x", datatype="FP32", shape=[1, 16])
        return schedule, [call_for(Message(request.SerializeToString()), metadata)] * count

    def endless(self, metadata: Metadata = ()) -> tuple[Schedule, Iterator[Call]]:
        schedule, calls = self.draw(5000, metadata=metadata)
        return schedule, itertools.cycle(calls)

    def done_per_second(
        self, schedule: Schedule, run: Run, since: float, until: float, output_weight: int = 1
    ) -> float:
        """Tokens for `chat`, requests otherwise, of those that ended between two instants."""
        sizes = (
            schedule.prompt_tokens + output_weight * schedule.output_tokens if self.model == "chat" else [1]
        )
        pairs = zip(run.outcomes, itertools.cycle(sizes))
        return float(
            sum(size for outcome, size in pairs if outcome.finished and since <= outcome.last_at < until)
        ) / (until - since)


def attainment(outcomes: Sequence[Outcome], targets: Targets) -> float:
    return fmean(targets.met_by(outcome.first_output_s, outcome.tpot_s) for outcome in outcomes)


def machine_gflops() -> float:
    """One core's speed just now. On a shared machine it moves by a third, and results move with it."""
    matrix, rates = np.ones((512, 512), np.float32), []
    for _ in range(100):
        started_at = time.perf_counter()
        matrix @ matrix
        rates.append(2 * 512**3 / (time.perf_counter() - started_at) / 1e9)
    return float(np.median(rates))
