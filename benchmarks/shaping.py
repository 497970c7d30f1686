"""Priority, overload and fairness: through the gateway, and on bare Triton."""

import asyncio
import time
from collections.abc import Iterator

import uvloop

from benchmarks.rig import ANALYTICS, SLEEP_S, SLEEPER_ROWS, Row, Traffic, gateway, triton, tuned
from control_plane.load.driver import Server, closed_loop, open_loop
from control_plane.load.statistics import Timings, driver_trouble

# Until a flood is in its steady state.
WARM_S = {"chat": 12, "embed": 2, "sleeper": 2}
RUN_S = {"chat": 40, "embed": 15, "sleeper": 15}
# `embed` is merged without being asked.
MERGING = {"models": {"sleeper": {"merge_requests": True}}}


def runs_at_once(model: str) -> int:
    settings = tuned(model)["settings"]
    return (
        settings.get("max_running_requests")
        or max(settings["preferred_batch_size"]) * settings["instance_count"]
    )


async def _flooded(
    traffic: Traffic, address: str, rate_rps: float, seconds: float
) -> tuple[float, float | None, int]:
    """Total throughput under a standing backlog, and the chat requests' attainment and count."""
    warm_s = WARM_S[traffic.model]
    bulk, bulk_calls = traffic.endless(ANALYTICS)
    urgent, urgent_calls = traffic.draw(max(1, round(rate_rps * seconds)), rate_rps or 1)
    total_s = warm_s + seconds + (warm_s / 2 if rate_rps else 0)
    backlog = 3 * runs_at_once(traffic.model)
    flood = asyncio.create_task(
        closed_loop(Server(address), bulk_calls, backlog, send_s=total_s, limit_s=total_s)
    )
    await asyncio.sleep(warm_s)
    since = time.perf_counter()
    done, attainment, count = 0.0, None, 0
    if rate_rps:
        run = await open_loop(Server(address), urgent.at_s.tolist(), urgent_calls, limit_s=total_s - warm_s)
        done = traffic.done_per_second(urgent, run, since, since + seconds)
        count = len(run.outcomes)
        attainment = 1 - Timings.of(run).misses(traffic.targets) / count
    return done + traffic.done_per_second(bulk, await flood, since, since + seconds), attainment, count


def flood(model: str) -> Iterator[Row]:
    traffic, rate_rps = Traffic(model), 0.4 * tuned(model)["goodput_rps"]
    seconds = max(300 / rate_rps, 2 * RUN_S[model])
    with triton(model) as server, gateway(behind=server) as front:
        # The flood alone runs on bare Triton, before and after, since the machine's speed drifts.
        before, _, _ = uvloop.run(_flooded(traffic, server.grpc_address, 0, RUN_S[model]))
        mixed = {"gateway": uvloop.run(_flooded(traffic, front.address, rate_rps, seconds))}
        after, _, _ = uvloop.run(_flooded(traffic, server.grpc_address, 0, RUN_S[model]))
        mixed["bare"] = uvloop.run(_flooded(traffic, server.grpc_address, rate_rps, RUN_S[model] / 2))
    for through, (done, attainment, count) in mixed.items():
        yield {
            "model": model,
            "through": through,
            "chat_requests": count,
            "attainment": attainment,
            "throughput": done,
            "flood_alone": (round(before), round(after)),
            "share_of_flood_alone": done / ((before + after) / 2),
        }


def overload() -> Iterator[Row]:
    # The sleeper's capacity is exact, and no goodput can be higher.
    for model, goodput_rps in (("chat", tuned("chat")["goodput_rps"]), ("sleeper", SLEEPER_ROWS / SLEEP_S)):
        traffic = Traffic(model)
        with triton(model) as server, gateway(behind=server, config=MERGING) as front:
            for through, address, seconds in (
                ("gateway", front.address, 2 * RUN_S[model]),
                ("bare", server.grpc_address, RUN_S[model] / 2),
            ):
                schedule, calls = traffic.draw(round(3 * goodput_rps * seconds), 3 * goodput_rps)
                resident_mb: list[float] = []

                async def run_and_watch(
                    address=address, schedule=schedule, calls=calls, resident_mb=resident_mb
                ):
                    load = asyncio.create_task(
                        open_loop(
                            Server(address), schedule.at_s.tolist(), calls, limit_s=schedule.duration_s + 6
                        )
                    )
                    for _ in range(4):
                        await asyncio.sleep(schedule.duration_s / 4)
                        resident_mb.append(round(front.process.memory_info().rss / 1e6, 1))
                    return await load

                run = uvloop.run(run_and_watch())
                met_rps = (len(run.outcomes) - Timings.of(run).misses(traffic.targets)) / seconds
                yield {
                    "model": model,
                    "through": through,
                    "within_sla_rps": met_rps,
                    "share_of_goodput": met_rps / goodput_rps,
                    "refused": sum("RESOURCE_EXHAUSTED" in (outcome.error or "") for outcome in run.outcomes)
                    / len(run.outcomes),
                    "gateway_mb_by_quarter": resident_mb if through == "gateway" else None,
                    "driver": driver_trouble(run, traffic.targets.first_output_s),
                }


async def _two_tenants(traffic: Traffic, address: str, seconds: float) -> float:
    """The work done for the tenant of weight 2, over that for one of weight 1 who sends ten times more."""
    total_s = WARM_S[traffic.model] + seconds
    loads = {
        callers: traffic.endless((*ANALYTICS, ("authorization", f"Bearer {key}")))
        for key, callers in (("two", 48), ("one", 480))
    }
    until = time.perf_counter() + total_s
    runs = await asyncio.gather(
        *(
            closed_loop(Server(address), calls, n, send_s=total_s, limit_s=total_s)
            for n, (_, calls) in loads.items()
        )
    )
    two, one = (
        traffic.done_per_second(schedule, run, until - seconds, until, output_weight=2)
        for (schedule, _), run in zip(loads.values(), runs, strict=True)
    )
    return two / one


def fairness() -> Iterator[Row]:
    config = MERGING | {"tenants": {"two": {"key": "two", "weight": 2}, "one": {"key": "one"}}}
    for model in ("chat", "sleeper"):
        traffic = Traffic(model)
        with triton(model) as server, gateway(behind=server, config=config) as front:
            for through, address, seconds in (
                ("gateway", front.address, 1.5 * RUN_S[model]),
                ("bare", server.grpc_address, RUN_S[model] / 2),
            ):
                yield {
                    "model": model,
                    "through": through,
                    "served_ratio": uvloop.run(_two_tenants(traffic, address, seconds)),
                }
