"""What the gateway carries of a model that takes 2 ms a batch, by outside load tools: wrk and h2load.

With HEADWAY_BASELINE set to another version's `headway` command, that one is measured in the same rounds.
"""

import itertools
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

import psutil
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2

from benchmarks.rig import RESULTS, Row, Started, gateway, triton

ROUNDS, SECONDS, CALLERS = 5, 4, 128
KEY = "bench"
SETTINGS = {"tenants": {"bench": {"key": KEY}}}
MERGING = SETTINGS | {"models": {"quick": {"merge_requests": True}}}
VALUES = [0.25 * n for n in range(16)]
_UNITS_MS = {"us": 1e-3, "ms": 1.0, "s": 1e3}


def baseline_command() -> str | None:
    return os.environ.get("HEADWAY_BASELINE")


def run_tool(*command: str) -> str:
    if not shutil.which(command[0]):
        sys.exit(f"this benchmark needs {command[0]}: on Debian, install wrk and nghttp2-client")
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def wrk(address: str, callers: int, seconds: int, key: str = KEY, model: str = "quick") -> Row:
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": VALUES}]})
    (script := RESULTS / "post.lua").write_text(f'wrk.method = "POST"\nwrk.body = [[{body}]]\n')
    load = [
        "-t1",
        f"-c{callers}",
        f"-d{seconds}s",
        "--latency",
        "--timeout=60s",
        f"-s{script}",
        f"-Hauthorization: Bearer {key}",
    ]
    said = run_tool("wrk", *load, f"http://{address}/v2/models/{model}/infer")
    refused = int(found[1]) if (found := re.search(r"Non-2xx or 3xx responses: (\d+)", said)) else 0
    answered = int(re.search(r"(\d+) requests in", said)[1]) - refused

    def time_ms(before: str) -> float:
        value, unit = re.search(before + r"\s+([\d.]+)(\w+)", said).groups()
        return float(value) * _UNITS_MS[unit]

    times = {"median_ms": time_ms("50%"), "longest_ms": time_ms(r"Latency\s+\S+\s+\S+")}
    return {"answered": answered, "refused": refused, **times}


def h2load(address: str, callers: int, seconds: int) -> Row:
    """It cannot see gRPC's status, so a gateway's count of answers is taken from its metrics."""
    request = service_pb2.ModelInferRequest(
        model_name="quick", raw_input_contents=[struct.pack("16f", *VALUES)]
    )
    request.inputs.add(name="x", datatype="FP32", shape=[1, 16])
    message, log = request.SerializeToString(), RESULTS / "h2load.log"
    (body := RESULTS / "request.grpc").write_bytes(struct.pack(">BI", 0, len(message)) + message)
    headers = ["content-type: application/grpc", "te: trailers", f"authorization: Bearer {KEY}"]
    connections = min(callers, 16)
    log.unlink(missing_ok=True)
    run_tool(
        "h2load",
        *(
            f"-c{connections}",
            f"-m{callers // connections}",
            f"-D{seconds}",
            f"-d{body}",
            f"--log-file={log}",
        ),
        *(f"--header={header}" for header in headers),
        f"http://{address}/inference.GRPCInferenceService/ModelInfer",
    )
    times_us = [int(line.split()[2]) for line in log.read_text().splitlines()]
    return {"answered": len(times_us), "refused": 0, "median_ms": median(times_us) / 1e3}


def cpu_s(process: psutil.Process) -> float:
    return sum(sum(one.cpu_times()[:2]) for one in (process, *process.children(recursive=True)))


def requests_ended(front: Started, outcome: str) -> float:
    with urllib.request.urlopen(f"http://{front.http_address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == "headway_requests_total" and sample.labels["outcome"] == outcome
    )


def ceiling() -> Iterator[Row]:
    figures: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        server = stack.enter_context(triton("quick"))
        fronts: dict[str, Started | None] = {"bare": None}
        if baseline := baseline_command():
            fronts["baseline"] = stack.enter_context(
                gateway(behind=server, config=SETTINGS, command=baseline)
            )
        fronts["not merging"] = stack.enter_context(gateway(behind=server, config=SETTINGS))
        fronts["gateway"] = stack.enter_context(gateway(behind=server, config=MERGING))
        fronts["two workers"] = stack.enter_context(gateway("--workers=2", behind=server, config=MERGING))
        for _, protocol, (through, front) in itertools.product(
            range(ROUNDS), ("http", "grpc"), fronts.items()
        ):
            tool, own = (wrk if protocol == "http" else h2load), figures[protocol, through]
            addresses = (
                (front.http_address, front.address) if front else (server.http_address, server.grpc_address)
            )
            address = addresses[protocol == "grpc"]
            own["lone_ms"].append(tool(address, 1, 1)["median_ms"])
            if not front:
                own["a_second"].append(tool(address, CALLERS, SECONDS)["answered"] / SECONDS)
                continue
            answered, spent_s = -requests_ended(front, "ok"), -cpu_s(front.process)
            tool(address, CALLERS, SECONDS)
            spent_s += cpu_s(front.process)
            answered += requests_ended(front, "ok")
            own["a_second"].append(answered / SECONDS)
            own["cpu_us"].append(1e6 * spent_s / answered)
    for (protocol, through), own in figures.items():
        row, bare = {key: median(values) for key, values in own.items()}, figures[protocol, "bare"]
        yield {"protocol": protocol, "through": through, **row} | {
            "share_of_bare": row["a_second"] / median(bare["a_second"]),
            "added_ms": row["lone_ms"] - median(bare["lone_ms"]),
            "rounds": [round(rate) for rate in own["a_second"]],
        }
