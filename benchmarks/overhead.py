"""What the gateway costs with a long backlog or many tenants, and how it drains a burst."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import uvloop

from benchmarks.rig import ANALYTICS, SLEEP_S, SLEEPER_ROWS, Row, Started, Traffic, gateway, triton
from control_plane.load.driver import Server, closed_loop


async def _cpu_us_per_request(front: Started, tenants: int, queued: int) -> float:
    """The gateway's own CPU time, once the backlog stands."""
    traffic = Traffic("sleeper")
    calls = [
        traffic.draw(1, metadata=(*ANALYTICS, ("authorization", f"Bearer k{n}")))[1][0]
        for n in range(tenants)
    ]
    # A tenant's first answer creates its metric series, once and for all.
    warm_s, seconds = 2 + max(queued / 1500, tenants * SLEEP_S / SLEEPER_ROWS), 6
    load = asyncio.create_task(
        closed_loop(
            Server(front.address),
            itertools.cycle(calls),
            queued + 16,
            send_s=60,
            limit_s=warm_s + seconds + 1,
        )
    )
    readings = []
    for wait_s in (warm_s, seconds):
        await asyncio.sleep(wait_s)
        readings.append((time.perf_counter(), sum(front.process.cpu_times()[:2])))
    (since, cpu_before_s), (until, cpu_after_s) = readings
    run = await load
    assert not any(outcome.error for outcome in run.outcomes)
    return (
        (cpu_after_s - cpu_before_s)
        / sum(outcome.finished and since <= outcome.last_at < until for outcome in run.outcomes)
        * 1e6
    )


def scaling() -> Iterator[Row]:
    """On the sleeper, so that the backlog really stands in the gateway."""
    cases = [(10, 100), (10, 10_000), (10, 2000), (1000, 2000)]
    costs_us = defaultdict(list)
    for _, (tenants, queued) in itertools.product(range(2), cases):
        config = {"tenants": {f"t{n}": {"key": f"k{n}"} for n in range(tenants)}}
        with triton("sleeper") as server, gateway(behind=server, config=config) as front:
            costs_us[tenants, queued].append(uvloop.run(_cpu_us_per_request(front, tenants, queued)))
    for (tenants, queued), costs in costs_us.items():
        yield {
            "tenants": tenants,
            "queued": queued,
            "cpu_us_a_request": median(costs),
            "rounds": [round(cost) for cost in costs],
        }


def stall() -> Iterator[Row]:
    """How long a burst of 20 takes to drain, at 20 ms for a batch of 4, with and without priority levels."""
    for model in ("plain", "levelled"):
        with triton(model) as server, gateway(behind=server) as front, gateway(f"--model={model}") as own:
            paths = {"bare": server.grpc_address, "serve --triton": front.address, "serve": own.address}
            for through, address in paths.items():
                calls = Traffic(model).draw(20, metadata=ANALYTICS)[1]
                bursts_s = [
                    uvloop.run(closed_loop(Server(address), calls, 20, send_s=0, limit_s=30)).seconds
                    for _ in range(41)
                ][1:]
                yield {
                    "model": model,
                    "through": through,
                    "median_s": median(bursts_s),
                    "longest_s": max(bursts_s),
                    "stalled": sum(seconds > 0.5 for seconds in bursts_s),
                }
