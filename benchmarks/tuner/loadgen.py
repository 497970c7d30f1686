"""MLPerf's LoadGen, in its Server scenario, at the full rate that a tune promised, by the tune's route."""

import json
import math
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from benchmarks.rig import Row
from benchmarks.tuner.clients import Send, over_grpc, over_http
from benchmarks.tuner.models import ATTAINMENT, Case
from benchmarks.tuner.running import feedback_changes, load, save, served
from benchmarks.tuner.traffic import draw
from control_plane.load.kserve_http import TRITON_CONNECTIONS
from control_plane.triton.server.process import TritonServer

_SAMPLES, _WARM_CALLS = 4096, 5
_MIN_RUN_S, _WARM_TIMEOUT_S = 60, 30


def check(case: Case, folder: Path, tuned: Row, queries: int) -> Row:
    promised_rps, way = tuned["goodput_rps"], tuned.get("verified_through") or "gateway_grpc"
    lengths = draw(case, _SAMPLES, 1, np.random.default_rng()).lengths.tolist()
    queries = max(queries, round(_MIN_RUN_S * promised_rps))
    with _client(case, folder, tuned, way, lengths) as send:
        answered = threading.Semaphore(0)
        for index in range(_WARM_CALLS):
            send(index, lambda _: answered.release())
            answered.acquire(timeout=_WARM_TIMEOUT_S)
        refused = _run(case, send, promised_rps, queries, folder)
    said = _read_log(folder / "mlperf_log_detail.txt")
    p99_ms = said["result_99.00_percentile_latency_ns"] / 1e6
    result = {
        "model": case.name,
        "tune": folder.name,
        "promised_rps": promised_rps,
        "through": way,
        "scheduled_rps": said["result_scheduled_samples_per_sec"],
        "queries": said["result_query_count"],
        "past_target": said["result_overlatency_query_count"],
        "refused": refused,
        "p99_ms": p99_ms,
        "target_ms": case.target_ms,
        "within_target": p99_ms <= case.target_ms,
        # Stricter than the p99: it asks for 99% confidence.
        "loadgen_validity": said["result_validity"],
        "feedback_changes": len(feedback_changes(folder)),
    }
    if case.bursty:
        result["note"] = "LoadGen's Poisson arrivals are easier than this workload's"
    save(folder / "loadgen.json", result)
    return result


def kept(folder: Path) -> Row | None:
    return load(folder / "loadgen.json")


@contextmanager
def _client(case: Case, folder: Path, tuned: Row, way: str, lengths: list[int]) -> Iterator[Send]:
    # As many as can be waiting and still in time.
    connections = math.ceil(tuned["goodput_rps"] * case.target_s)
    if way == "gateway_grpc":
        with served(case, folder) as server, over_grpc(server.address, case, lengths) as send:
            yield send
    elif way == "gateway_http":
        workers = f"--workers={tuned['gateway_workers']['http']}"
        with (
            served(case, folder, workers) as server,
            over_http(server.http_address, case, lengths, connections) as send,
        ):
            yield send
    else:
        with TritonServer(folder / "repo", config_name="sla") as triton:
            triton.load(case.name)
            with over_http(triton.http_address, case, lengths, min(connections, TRITON_CONNECTIONS)) as send:
                yield send


def _run(case: Case, send: Send, rate_rps: float, queries: int, folder: Path) -> int:
    """Returns how many queries were refused, or failed."""
    # Only this stage needs it, so the other benchmarks run without.
    import mlperf_loadgen as lg

    refused: list[int] = []
    late: SimpleQueue[tuple[float, int] | None] = SimpleQueue()

    def complete(query: int) -> None:
        lg.QuerySamplesComplete([lg.QuerySampleResponse(query, 0, 0)])

    def complete_late() -> None:
        for due_at, query in iter(late.get, None):
            time.sleep(max(0.0, due_at - time.monotonic()))
            complete(query)

    def answered(query: int, is_ok: bool) -> None:
        if is_ok:
            complete(query)
        else:
            # LoadGen knows no failure, and would take a quick refusal for a quick answer.
            refused.append(query)
            late.put((time.monotonic() + 2 * case.target_s, query))

    def issue(samples: list[Any]) -> None:
        for sample in samples:
            send(sample.index, partial(answered, sample.id))

    settings = lg.TestSettings()
    settings.scenario, settings.mode = lg.TestScenario.Server, lg.TestMode.PerformanceOnly
    settings.server_target_qps = rate_rps
    settings.server_target_latency_ns = case.target_ms * 10**6
    settings.server_target_latency_percentile = ATTAINMENT
    settings.min_query_count = settings.max_query_count = queries
    settings.min_duration_ms = 0
    settings.schedule_rng_seed, settings.sample_index_rng_seed = secrets.randbits(32), secrets.randbits(32)
    logs = lg.LogSettings()
    logs.log_output.outdir, logs.enable_trace = str(folder), False
    system = lg.ConstructSUT(issue, lambda: None)
    library = lg.ConstructQSL(_SAMPLES, _SAMPLES, lambda _: None, lambda _: None)
    threading.Thread(target=complete_late, daemon=True).start()
    lg.StartTestWithLogSettings(system, library, settings, logs)
    late.put(None)
    lg.DestroyQSL(library)
    lg.DestroySUT(system)
    return len(refused)


def _read_log(path: Path) -> Row:
    entries = (json.loads(line.removeprefix(":::MLLOG ")) for line in path.read_text().splitlines())
    return {entry["key"]: entry["value"] for entry in entries}
