"""The models: what each costs, the config that it ships with, its SLA and its traffic."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from control_plane.triton.configs import instance_count, parameter, read_config

ATTAINMENT = 0.99
ROW_VALUES = 16
_NO_LIMIT = 1_000_000


@dataclass(frozen=True)
class Cost:
    batch_ms: float
    row_ms: float = 0
    token_ms: float = 0
    cliff_ms: float = 0  # more, for a batch of over `cliff_rows`
    cliff_rows: int = 0
    row_limits: int = _NO_LIMIT  # a larger batch fails
    devices: int = 1  # how many instances can work at once

    def seconds(self, rows: int, tokens: float) -> float:
        cliff_ms = self.cliff_ms * (rows > self.cliff_rows)
        return (self.batch_ms + self.row_ms * rows + self.token_ms * tokens + cliff_ms) / 1000

    def __str__(self) -> str:
        parts = [
            f"{self.batch_ms:g} ms a batch",
            self.row_ms and f"{self.row_ms:g} ms a row",
            self.token_ms and f"{self.token_ms:g} ms a token",
            self.cliff_ms and f"{self.cliff_ms:g} ms past {self.cliff_rows} rows",
        ]
        limit = f", and fails past {self.row_limits} rows" * (self.row_limits < _NO_LIMIT)
        devices = f", on {self.devices} devices" * (self.devices > 1)
        return " + ".join(filter(None, parts)) + limit + devices


@dataclass(frozen=True)
class Batcher:
    rows: int
    delay_ms: float = 0
    instances: int = 1
    batches: bool = True

    @property
    def row_limits(self) -> int:
        """In a batch of requests that have one each."""
        return self.rows if self.batches else 1


@dataclass(frozen=True)
class Config:
    batchers: tuple[Batcher, ...]  # one for each stage
    in_flight: int = 0  # 0 leaves the limit to the gateway

    def __str__(self) -> str:
        stages = (
            (f"{batcher.rows} rows, {batcher.delay_ms:g} ms delay" if batcher.batches else "no batcher")
            + f", {batcher.instances} instances" * (batcher.instances > 1)
            for batcher in self.batchers
        )
        return " then ".join(stages) + f", {self.in_flight} in flight" * bool(self.in_flight)


@dataclass(frozen=True)
class Case:
    name: str
    target_ms: int
    costs: tuple[Cost, ...]  # several make an ensemble
    shipped: Config
    bursty: bool = False
    lengths: tuple[int, int] | None = None  # the median and the p95
    # Its goodput is the machine's and not the model's, so no ideal queue gives a truth for it.
    outruns_machine: bool = False

    @property
    def target_s(self) -> float:
        return self.target_ms / 1000

    @property
    def stages(self) -> list[str]:
        count = len(self.costs)
        return [self.name] if count == 1 else [f"{self.name}_{index + 1}" for index in range(count)]


def _single(name: str, target_ms: int, cost: Cost, shipped: Batcher, **traffic: object) -> Case:
    return Case(name, target_ms, (cost,), Config((shipped,)), **traffic)


CASES = {
    case.name: case
    for case in (
        _single("rows", 500, Cost(30, 20), Batcher(8)),
        _single("wide", 250, Cost(45, 2), Batcher(4, batches=False)),
        _single("fixed", 600, Cost(160, row_limits=8), Batcher(4)),
        _single("cliff", 600, Cost(60, 12, cliff_ms=150, cliff_rows=6), Batcher(16)),
        _single("lengths", 500, Cost(30, token_ms=0.4), Batcher(2), lengths=(32, 96)),
        _single("two_devices", 700, Cost(40, 35, devices=2), Batcher(8)),
        _single("one_device", 500, Cost(80, 14), Batcher(16, instances=2)),
        Case("ensemble", 600, (Cost(5, 8), Cost(70, 12)), Config((Batcher(4), Batcher(4)))),
        _single("bursty", 400, Cost(40, 10), Batcher(4, delay_ms=50), bursty=True),
        _single("quick", 50, Cost(2), Batcher(128), outruns_machine=True),
    )
}


def lay_out(case: Case, folder: Path) -> None:
    """A fresh `repo/` with the shipped config, `sla.yaml` and `workload.yaml`."""
    shutil.rmtree(folder / "repo", ignore_errors=True)
    for model, text in config_texts(case, case.shipped).items():
        (folder / "repo" / model / "1").mkdir(parents=True)
        (folder / "repo" / model / "config.pbtxt").write_text(text)
    for stage, cost in zip(case.stages, case.costs, strict=True):
        version = folder / "repo" / stage / "1"
        shutil.copy(Path(__file__).with_name("sleeping_model.py"), version / "model.py")
        (version / "cost.json").write_text(json.dumps(asdict(cost)) + "\n")
        for device in range(cost.devices):
            (version / f"device{device}.lock").touch()
    (folder / "sla.yaml").write_text(f"latency: {case.target_ms}ms\nattainment: {ATTAINMENT:.0%}\n")
    workload = f"arrivals: {'bursty' if case.bursty else 'poisson'}\n"
    if case.lengths:
        workload += f"prompt_tokens: {{median: {case.lengths[0]}, p95: {case.lengths[1]}}}\n"
    (folder / "workload.yaml").write_text(workload)


def write_as_tuned(case: Case, config: Config, folder: Path) -> None:
    """Where `headway serve --sla sla.yaml` looks for a tune's result."""
    for model, text in config_texts(case, config).items():
        (folder / "repo" / model / "configs").mkdir(exist_ok=True)
        (folder / "repo" / model / "configs/sla.pbtxt").write_text(text)


def read_tuned(case: Case, folder: Path) -> Config:
    """What is served from a folder: a model without a tuned config keeps its shipped one."""
    configs = {}
    for model in {case.name, *case.stages}:
        tuned = folder / "repo" / model / "configs/sla.pbtxt"
        configs[model] = read_config(tuned if tuned.exists() else folder / "repo" / model / "config.pbtxt")
    batchers = tuple(
        Batcher(
            max(config.dynamic_batching.preferred_batch_size, default=config.max_batch_size),
            config.dynamic_batching.max_queue_delay_microseconds / 1000,
            instance_count(config),
            config.HasField("dynamic_batching"),
        )
        for config in map(configs.get, case.stages)
    )
    return Config(batchers, int(parameter(configs[case.name], "max_in_flight") or 0))


def config_texts(case: Case, config: Config) -> dict[str, str]:
    """As a tune does, a smaller batch is a preferred size, and `max_batch_size` is never lowered."""
    width, ragged = (-1, " allow_ragged_batch: true") if case.lengths else (ROW_VALUES, "")
    tensors = (
        f'input [{{ name: "x" data_type: TYPE_FP32 dims: [{width}]{ragged} }}]\n'
        f'output [{{ name: "y" data_type: TYPE_FP32 dims: [{width}] }}]\n'
    )
    texts = {}
    for stage, batcher, shipped in zip(case.stages, config.batchers, case.shipped.batchers, strict=True):
        settings = f" preferred_batch_size: [{batcher.rows}]" * (batcher.rows < shipped.rows)
        if batcher.delay_ms:
            settings += f" max_queue_delay_microseconds: {round(batcher.delay_ms * 1000)}"
        texts[stage] = (
            f'backend: "python"\nmax_batch_size: {max(batcher.rows, shipped.rows)}\n{tensors}'
            + f"dynamic_batching {{{settings} }}\n" * batcher.batches
            + f"instance_group [{{ count: {batcher.instances} kind: KIND_CPU }}]\n"
        )
    if len(case.stages) > 1:
        texts[case.name] = _ensemble_text(case, tensors)
    if config.in_flight:
        limit = f'{{ key: "max_in_flight" value {{ string_value: "{config.in_flight}" }} }}'
        texts[case.name] += f"parameters {limit}\n"
    return texts


def _ensemble_text(case: Case, tensors: str) -> str:
    names = ["x", *(f"after_{stage}" for stage in case.stages[:-1]), "y"]
    steps = "".join(
        f'  step {{ model_name: "{stage}" model_version: -1 input_map {{ key: "x" value: "{given}" }}'
        f' output_map {{ key: "y" value: "{made}" }} }}\n'
        for stage, given, made in zip(case.stages, names, names[1:], strict=False)
    )
    rows = min(batcher.rows for batcher in case.shipped.batchers)
    return f'platform: "ensemble"\nmax_batch_size: {rows}\n{tensors}ensemble_scheduling {{\n{steps}}}\n'
