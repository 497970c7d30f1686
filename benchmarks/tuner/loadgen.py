"""MLPerf's LoadGen, in its Server scenario, at the full rate that a tune promised."""

import json
import secrets
import threading
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from benchmarks.rig import Row
from benchmarks.tuner.models import ATTAINMENT, Case
from benchmarks.tuner.running import feedback_changes, load, save, served
from benchmarks.tuner.traffic import draw, encoded_request

_INFER = "/inference.GRPCInferenceService/ModelInfer"
_SAMPLES, _WARM_CALLS = 4096, 5
_MIN_RUN_S, _CALL_TIMEOUT_S = 60, 30


def check(case: Case, folder: Path, promised_rps: float, queries: int) -> Row:
    lengths = draw(case, _SAMPLES, 1, np.random.default_rng()).lengths.tolist()
    requests = [encoded_request(case, length) for length in lengths]
    queries = max(queries, round(_MIN_RUN_S * promised_rps))
    with served(case, folder) as server, grpc.insecure_channel(server.address) as channel:
        infer = channel.unary_unary(_INFER)
        for request in requests[:_WARM_CALLS]:
            infer(request, timeout=_CALL_TIMEOUT_S)
        refused = _run(case, infer, requests, promised_rps, queries, folder)
    said = _read_log(folder / "mlperf_log_detail.txt")
    p99_ms = said["result_99.00_percentile_latency_ns"] / 1e6
    result = {
        "model": case.name,
        "tune": folder.name,
        "promised_rps": promised_rps,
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


def _run(case: Case, infer: Any, requests: list[bytes], rate_rps: float, queries: int, folder: Path) -> int:
    """Returns how many queries were refused, or failed."""
    # Only this stage needs it, so the other benchmarks run without.
    import mlperf_loadgen as lg

    refused: list[int] = []

    def complete(query: int) -> None:
        lg.QuerySamplesComplete([lg.QuerySampleResponse(query, 0, 0)])

    def answered(query: int, call: grpc.Future) -> None:
        if call.code() == grpc.StatusCode.OK:
            complete(query)
        else:
            # LoadGen knows no failure, and would take a quick refusal for a quick answer.
            refused.append(query)
            threading.Timer(2 * case.target_s, complete, [query]).start()

    def issue(samples: list[Any]) -> None:
        for sample in samples:
            call = infer.future(requests[sample.index], timeout=_CALL_TIMEOUT_S)
            call.add_done_callback(partial(answered, sample.id))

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
    library = lg.ConstructQSL(len(requests), len(requests), lambda _: None, lambda _: None)
    lg.StartTestWithLogSettings(system, library, settings, logs)
    lg.DestroyQSL(library)
    lg.DestroySUT(system)
    return len(refused)


def _read_log(path: Path) -> Row:
    entries = (json.loads(line.removeprefix(":::MLLOG ")) for line in path.read_text().splitlines())
    return {entry["key"]: entry["value"] for entry in entries}
