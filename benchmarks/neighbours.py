"""What callers and workers do to one another: large JSON beside small requests, and limits across workers."""

import json
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import numpy as np

from benchmarks.ceiling import CALLERS, KEY, ROUNDS, SETTINGS, baseline_command, wrk
from benchmarks.rig import HEADWAY, IMAGE_SHAPE, Row, Started, gateway, triton

QUOTA_RPS, LIMIT_ROWS, SECONDS = 200, 16, 8


def _send_images(front: Started, body: bytes, until: float) -> int:
    headers, count = {"authorization": f"Bearer {KEY}", "x-headway-sla": "analytics"}, 0
    request = urllib.request.Request(f"http://{front.http_address}/v2/models/image/infer", body, headers)
    while time.monotonic() < until:
        with urllib.request.urlopen(request, timeout=60) as answer:
            assert len(answer.read()) > np.prod(IMAGE_SHAPE)
        count += 1
    return count


def large_json() -> Iterator[Row]:
    """One caller of small requests, beside two that send images as JSON and get them back."""
    values = np.random.default_rng().random(IMAGE_SHAPE, np.float32).ravel().tolist()
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, *IMAGE_SHAPE], "data": values}
    body = json.dumps({"inputs": [tensor]}).encode()
    with triton("quick", also=["image"]) as server, ThreadPoolExecutor() as threads:
        for through, command in (("gateway", HEADWAY), ("baseline", baseline_command())):
            if not command:
                continue
            with gateway(behind=server, config=SETTINGS, command=command) as front:
                rounds, images = [], 0
                for _ in range(ROUNDS if command == HEADWAY else 1):
                    until = time.monotonic() + SECONDS
                    senders = [threads.submit(_send_images, front, body, until) for _ in range(2)]
                    rounds.append(wrk(front.http_address, 1, SECONDS))
                    images += sum(sender.result() for sender in senders)
            yield {
                "through": through,
                "images": images,
                "small_requests": sum(one["answered"] for one in rounds),
                "refused": sum(one["refused"] for one in rounds),
                "median_ms": median(one["median_ms"] for one in rounds),
                "longest_ms": median(one["longest_ms"] for one in rounds),
                "rounds": [round(one["longest_ms"]) for one in rounds],
            }


def _largest_batch(address: str) -> int:
    with urllib.request.urlopen(f"http://{address}/v2/models/gathering/stats") as page:
        batches = json.load(page)["model_stats"][0]["batch_stats"]
    return max(int(batch["batch_size"]) for batch in batches)


def workers() -> Iterator[Row]:
    """`gathering` waits to fill its batches, so its largest shows the most rows that Triton held at once."""
    config = {
        "tenants": {"bench": {"key": KEY}, "few": {"key": "few", "requests_per_minute": 60 * QUOTA_RPS}},
        "models": {"gathering": {"max_in_flight": LIMIT_ROWS, "merge_requests": True}},
    }
    # Gateways that share nothing show that the figures can come out wrong.
    for through, gateways, count in (("two workers", 1, 2), ("two separate gateways", 2, 1)):
        with ExitStack() as stack, ThreadPoolExecutor() as threads:
            server = stack.enter_context(triton("gathering", also=["quick"]))
            fronts = [
                stack.enter_context(gateway(f"--workers={count}", behind=server, config=config))
                for _ in range(gateways)
            ]

            def load(key: str, model: str, fronts: list[Started] = fronts) -> float:
                runs = [threads.submit(wrk, one.http_address, CALLERS, SECONDS, key, model) for one in fronts]
                return sum(run.result()["answered"] for run in runs) / SECONDS

            limited_rps = load(KEY, "gathering")
            # A tenant may spend a minute's quota at once, so that goes first.
            quota_rps = [load("few", "quick") for _ in range(5)][2:]
            yield {
                "through": through,
                "share_of_quota": median(quota_rps) / QUOTA_RPS,
                "most_rows_in_triton": _largest_batch(server.http_address),
                "limit_rows": LIMIT_ROWS,
                "a_second_at_that_limit": limited_rps,
            }
