"""What the gateway costs, on a model that does nothing."""

import asyncio
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import uvloop

from benchmarks.rig import ANALYTICS, Row, Started, Traffic, gateway, started, triton
from control_plane.load.driver import closed_loop
from control_plane.triton.host import free_ports

ROUNDS = 5


def overhead() -> Iterator[Row]:
    _, calls = Traffic("noop").endless()
    latencies_ms, rates = defaultdict(list), defaultdict(list)
    (port,) = free_ports(1)
    with (
        triton("noop") as server,
        gateway(behind=server) as front,
        started(
            [sys.executable, "-m", "benchmarks.proxy", str(port), server.grpc_address],
            f"127.0.0.1:{port}",
            "ready",
        ) as proxy,
    ):
        addresses = {"bare": server.grpc_address, "proxy": proxy.address, "gateway": front.address}
        for _, (through, address) in itertools.product(range(ROUNDS), addresses.items()):
            serial = uvloop.run(closed_loop(address, calls, 1, send_s=1.5, limit_s=30))
            latencies_ms[through].append(median(each.first_output_s for each in serial.outcomes) * 1e3)
            busy = uvloop.run(closed_loop(address, calls, 32, send_s=2.5, limit_s=30))
            rates[through].append(sum(each.finished for each in busy.outcomes) / busy.seconds)
    for through in addresses:
        yield {
            "through": through,
            "median_ms": median(latencies_ms[through]),
            "added_ms": median(latencies_ms[through]) - median(latencies_ms["bare"]),
            "calls_a_second": median(rates[through]),
            "share_of_proxy": median(rates[through]) / median(rates["proxy"]),
        }


async def _cpu_us_a_request(front: Started, tenants: int, queued: int) -> float:
    """The gateway's own CPU time, once the backlog stands."""
    traffic = Traffic("sleeper")
    calls = [
        traffic.draw(1, metadata=(*ANALYTICS, ("authorization", f"Bearer k{n}")))[1][0]
        for n in range(tenants)
    ]
    warm_s, seconds = 2 + queued / 1500, 6
    load = asyncio.create_task(
        closed_loop(
            front.address, itertools.cycle(calls), queued + 16, send_s=60, limit_s=warm_s + seconds + 1
        )
    )
    readings = []
    for wait_s in (warm_s, seconds):
        await asyncio.sleep(wait_s)
        readings.append((time.perf_counter(), sum(front.process.cpu_times()[:2])))
    (since, cpu_before_s), (until, cpu_after_s) = readings
    run = await load
    assert not any(each.error for each in run.outcomes)
    return (
        (cpu_after_s - cpu_before_s)
        / sum(each.finished and since <= each.last_at < until for each in run.outcomes)
        * 1e6
    )


def scaling() -> Iterator[Row]:
    """On the sleeper, so that the backlog really stands in the gateway."""
    cases = [(10, 100), (10, 10_000), (10, 2000), (1000, 2000)]
    costs_us = defaultdict(list)
    for _, (tenants, queued) in itertools.product(range(3), cases):
        config = {"tenants": {f"t{n}": {"key": f"k{n}"} for n in range(tenants)}}
        with triton("sleeper") as server, gateway(behind=server, config=config) as front:
            costs_us[tenants, queued].append(uvloop.run(_cpu_us_a_request(front, tenants, queued)))
    for (tenants, queued), costs in costs_us.items():
        yield {
            "tenants": tenants,
            "queued": queued,
            "cpu_us_a_request": median(costs),
            "rounds": [round(each) for each in costs],
        }
