"""Tuning models as plain Triton ones: beside an exhaustive sweep, Model Analyzer and `perf_analyzer`."""

import itertools
import json
import math
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import analyzer_peer
from benchmarks.rig import RESULTS, Row, headway_json, machine_gflops, repository
from control_plane.export.install import export_missing, export_model
from control_plane.load.schedule import Schedule, draw_schedule
from control_plane.spec.input_data import load_input_data
from control_plane.spec.mix import load_sla_mix
from control_plane.spec.workload import Workload
from control_plane.triton.configs import config_text
from control_plane.triton.repository import Repository
from control_plane.triton.server.process import TritonServer
from control_plane.tuning.budget import UNLIMITED, Budget
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.opening import opened
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.request import TuneRequest
from control_plane.tuning.result import Trial

SAMPLE, TOKENS = 300, 16
STEP = 1.05
BISECTIONS = 4
UNBOUNDED = Budget("benchmark", UNLIMITED)
_CORE_SPLITS = [
    {"instance_count": n, "intra_op_thread_count": threads} for n, threads in ((2, 1), (1, 2), (1, 1))
]


def _grid(layouts: list[Row], batchers: list[Row]) -> list[dict[str, str]]:
    return [{k: str(v) for k, v in (a | b).items()} for a, b in itertools.product(layouts, batchers)]


def _batchers(sizes: tuple[int, ...], delay_us: int, limit: int) -> list[Row]:
    return [
        {"max_batch_size": limit, "preferred_batch_size": rows, "max_queue_delay_microseconds": delay}
        for rows in sizes
        for delay in ((0, delay_us) if rows > 1 else (0,))
    ]


@dataclass(frozen=True)
class Case:
    model: str
    latency_ms: int
    grid: list[dict[str, str]]
    shapes: dict[str, list[int]] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return RESULTS / self.model

    @property
    def data(self) -> Path | None:
        """Token ids must be valid, so both tools read the same file."""
        return self.folder / "inputs.json" if self.shapes else None

    def options(self) -> list[str]:
        data = [f"--input-data={self.data}"] if self.data else []
        return [f"--model={self.model}", f"--sla={self.folder / 'sla.yaml'}", "--json", *data]

    def job(self, tool: str) -> Job:
        order = TuneRequest(
            load_sla_mix([str(self.folder / "sla.yaml")]),
            repository=Repository(self.folder / tool),
            input_data=load_input_data(self.data) if self.data else None,
        )
        return Job(order, self.model)


CASES = {
    "minilm": Case(
        "embed_encoder",
        100,
        _grid(_CORE_SPLITS, _batchers((1, 4, 8, 32), 5000, 64)),
        {"input_ids": [TOKENS], "attention_mask": [TOKENS]},
    ),
    "resnet": Case("resnet", 1000, _grid(_CORE_SPLITS, _batchers((1, 4), 50_000, 32))),
    "costly": Case(
        "costly",
        500,
        _grid([{"instance_count": n} for n in (2, 1, 4)], _batchers((16, 48, 128), 25_000, 128)),
    ),
}


def compare(name: str) -> Iterator[Row]:
    case = CASES[name]
    _lay_out(case)
    started_at = time.monotonic()
    (tuned,) = headway_json("tune", *case.options(), f"--repository={case.folder / 'headway'}")["models"]
    seconds, goodput_rps = time.monotonic() - started_at, tuned["goodput_rps"]
    yield {
        "tool": "headway",
        "seconds": seconds,
        "promised_rps": goodput_rps,
        "predicted_over_measured": tuned["predicted_rps"] / goodput_rps,
        "seen_attainment": _kept(case, "headway", goodput_rps),
        "settings": tuned["settings"],
        "core_gflops": machine_gflops(),
    }
    yield _exhaustive(case, goodput_rps)

    root = case.folder / "analyzer"
    analysis = analyzer_peer.quick_search(root, case.model, case.latency_ms, case.shapes, case.data)
    (root / case.model / "config.pbtxt").write_text(config_text(analysis.config))
    yield {
        "tool": "model analyzer",
        "seconds": analysis.seconds,
        "headway_time_share": seconds / analysis.seconds,
        "measurements": analysis.measurements,
        "promised_rps": analysis.promised_rps,
        "promised_p99_ms": analysis.promised_p99_ms,
        "seen_attainment": _kept(case, "analyzer", analysis.promised_rps),
        "core_gflops": machine_gflops(),
    }
    yield from _side_by_side(case, goodput_rps)
    yield from _agreement(case, goodput_rps / 2)


def _lay_out(case: Case) -> None:
    source = repository()
    if case.model == "resnet" and "resnet" not in source.models():
        export_model(source, "resnet", "microsoft/resnet-50", print)
    export_missing(source, [source.owner(case.model)], print)
    shutil.rmtree(case.folder, ignore_errors=True)
    for tool in ("headway", "analyzer"):
        results = shutil.ignore_patterns("configs", "reports", "profiles")
        shutil.copytree(source.root / case.model, case.folder / tool / case.model, ignore=results)
    (case.folder / "sla.yaml").write_text(f"latency: {case.latency_ms}ms\n")
    if case.data:
        rows = np.random.default_rng(0).integers(1000, 20_000, (256, TOKENS)).tolist()
        tensors = [{"input_ids": ids, "attention_mask": [1] * TOKENS} for ids in rows]
        shaped = [
            {name: {"content": cell, "shape": [TOKENS]} for name, cell in row.items()} for row in tensors
        ]
        case.data.write_text(json.dumps({"data": shaped}))


def _draw(live_model: LiveModel, rate_rps: float, seconds: float, arrivals: str = "poisson") -> Schedule:
    count = max(SAMPLE, round(rate_rps * seconds))
    return draw_schedule(
        Workload(arrivals=arrivals), live_model.maker.limits, count, rate_rps, live_model.random
    )


def _try(live_model: LiveModel, schedule: Schedule, *, stop_early: bool = True) -> Trial:
    allowed = [live_model.mix.classes[0].targets.allowed_misses(len(schedule))] * stop_early
    return live_model.try_rate(schedule, lambda: schedule.duration_s + 30, allowed)[0]


def _kept(case: Case, tool: str, rate_rps: float) -> float:
    """The attainment at a tool's promised rate, on the path that the tool itself measured."""
    with opened(case.job(tool), UNBOUNDED, bare=tool == "analyzer") as live_model:
        live_model.activate(live_model.previous, UNBOUNDED)
        return _try(live_model, _draw(live_model, rate_rps, 15), stop_early=False).attainment


def _exhaustive(case: Case, goodput_rps: float) -> Row:
    """Every config tries to beat the best rate so far, and climbs for as long as it passes."""
    best_rps, best = goodput_rps, None
    with opened(case.job("headway"), UNBOUNDED) as live_model:
        schedule = _draw(live_model, goodput_rps, 15)
        for settings in (live_model.previous, *map(live_model.base.changed, case.grid)):
            live_model.activate(settings, UNBOUNDED)
            while _try(live_model, schedule.at_rate(STEP * best_rps)).passed:
                best_rps, best = STEP * best_rps, settings.describe()
    return {
        "tool": "exhaustive sweep",
        "configs": 1 + len(case.grid),
        "best_rps": best_rps,
        "headway_share": goodput_rps / best_rps,
        "settings": best or "none passed above Headway's goodput",
        "core_gflops": machine_gflops(),
    }


def _side_by_side(case: Case, around_rps: float) -> Iterator[Row]:
    """Each config's goodput through the gateway, by bisection on the same arrivals, in alternate trials."""
    with opened(case.job("headway"), UNBOUNDED) as ours, opened(case.job("analyzer"), UNBOUNDED) as theirs:
        for live_model in (ours, theirs):
            live_model.activate(live_model.previous, UNBOUNDED)
        for arrivals, shares in (("poisson", (0.55, 1.35)), ("bursty", (0.35, 1.1))):
            schedule = _draw(ours, around_rps * shares[0], 12, arrivals)
            bounds = {live_model: [share * around_rps for share in shares] for live_model in (ours, theirs)}
            for _, (live_model, own) in itertools.product(range(BISECTIONS), bounds.items()):
                middle_rps = math.sqrt(own[0] * own[1])
                own[not _try(live_model, schedule.at_rate(middle_rps)).passed] = middle_rps
            lowest_rps = shares[0] * around_rps
            passed_rps = [low if low > lowest_rps else f"under {high:.3g}" for low, high in bounds.values()]
            yield {
                "arrivals": arrivals,
                "headway_rps": passed_rps[0],
                "analyzer_rps": passed_rps[1],
                "resolution": bounds[ours][1] / bounds[ours][0],
                "analyzer_settings": theirs.previous.describe(),
            }


def _agreement(case: Case, rate_rps: float) -> Iterator[Row]:
    """`headway sweep` and `perf_analyzer` in turns, on one bare server with the tuned config."""
    # The peer's seeded arrivals come 12% too slowly at 200 requests, and are right from 300.
    seconds, runs = max(8, 320 / rate_rps), {"sweep": [], "perf_analyzer": []}
    with TritonServer(case.folder / "headway", config_name="sla") as server:
        server.load(case.model)
        where = [f"--triton={server.grpc_address}", f"--output={case.folder / 'sweeps'}", "--bare"]
        for _ in range(3):
            load = [f"--rate={rate_rps}", f"--duration={seconds}s"]
            (point,) = headway_json("sweep", *case.options(), *where, *load)["points"]
            ours_ms = [point["latencies_ms"][f"latency_{name}"] for name in ("mean", "p50", "p95")]
            runs["sweep"].append([point["throughput_rps"], *ours_ms])
            peer = analyzer_peer.perf_analyzer(
                server.grpc_address, case.model, rate_rps, seconds, case.shapes, case.data
            )
            runs["perf_analyzer"].append([peer.throughput_rps, peer.mean_ms, peer.p50_ms, peer.p95_ms])
    for index, figure in enumerate(("throughput_rps", "mean_ms", "p50_ms", "p95_ms")):
        ours, theirs = ([round(run[index], 2) for run in own] for own in runs.values())
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        yield {"figure": figure, "sweep": ours, "perf_analyzer": theirs, "ratio": ratio}
