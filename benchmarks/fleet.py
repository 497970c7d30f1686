"""Several replicas and gateways: scaling, failures, rollouts and a shared quota."""

import asyncio
import collections
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import psutil
import uvloop

from benchmarks.rig import (
    ANALYTICS,
    HEADWAY,
    RESULTS,
    SLOW_RPS,
    Row,
    Traffic,
    attainment,
    gateway,
    repository,
    triton,
)
from control_plane.load.driver import Run, Server, open_loop
from control_plane.load.statistics import Timings
from control_plane.triton.configs import config_text, set_parameters
from tests.support.commands import process_of
from tests.support.programs import redis_server

TRIAL_S, RUNG = 12, 1.025


async def _load(address: str, model: str, rate_rps: float, seconds: float, metadata=()) -> Run:
    schedule, calls = Traffic(model).draw(round(rate_rps * seconds), rate_rps, metadata)
    return await open_loop(Server(address), schedule.at_s.tolist(), calls, limit_s=seconds + 60)


def _errors(outcomes) -> dict[str, int]:
    return dict(
        collections.Counter(
            (outcome.error or "unanswered")[:70] for outcome in outcomes if not outcome.finished
        )
    )


def replicas() -> Iterator[Row]:
    """From a little over the exact capacity down to the first rate that passes, with Poisson arrivals."""
    traffic, goodputs_rps = Traffic("slow"), {}
    with ExitStack() as stack:
        servers = [stack.enter_context(triton("slow")) for _ in range(4)]
        for count in (1, 2, 4):
            with gateway(behind=servers[:count]) as front:
                rate_rps = count * SLOW_RPS
                while not Timings.of(uvloop.run(_load(front.address, "slow", rate_rps, TRIAL_S))).passes(
                    traffic.targets
                ):
                    rate_rps /= RUNG
            goodputs_rps[count] = rate_rps
            yield {"replicas": count, "goodput_rps": rate_rps, "over_one": rate_rps / goodputs_rps[1]}


def failover() -> Iterator[Row]:
    """The streams are best effort, so that none is shed."""
    for name, harm in (("killed", psutil.Process.kill), ("frozen", psutil.Process.suspend)):
        with (
            triton("chat", also=["sleeper"]) as one,
            triton("chat", also=["sleeper"]) as other,
            gateway(behind=[one, other]) as front,
        ):
            victim = process_of(one)

            async def run(harm=harm, victim=victim, front=front):
                asyncio.get_running_loop().call_later(8, harm, victim)
                return await asyncio.gather(
                    _load(front.address, "sleeper", 60, 20), _load(front.address, "chat", 2, 20, ANALYTICS)
                )

            runs = uvloop.run(run())
            one.stop(at_once=True)
        for model, run in zip(("sleeper", "chat"), runs, strict=True):
            yield {
                "replica": name,
                "model": model,
                "requests": len(run.outcomes),
                "lost_before_the_first_byte": _errors(
                    outcome for outcome in run.outcomes if outcome.first_at is None
                ),
                "broken_streams": _errors(
                    outcome for outcome in run.outcomes if outcome.first_at is not None
                ),
            }


def _apply(front, model: str, config, *options: str) -> tuple[Row, float]:
    (path := RESULTS / "applied.pbtxt").write_text(config_text(config))
    command = [
        HEADWAY,
        "apply",
        "--json",
        f"--model={model}",
        f"--file={path}",
        f"--server={front.address}",
        *options,
    ]
    started_at = time.monotonic()
    return json.loads(
        subprocess.run(command, capture_output=True, check=False).stdout
    ), time.monotonic() - started_at


async def _under_load(front, model: str, rate_rps: float, metadata, work: Callable[[], object]):
    """Load goes on, in stretches that overlap, until the work is done."""
    working, loads = asyncio.create_task(asyncio.to_thread(lambda: time.sleep(5) or work())), []
    while not working.done():
        loads.append(asyncio.create_task(_load(front.address, model, rate_rps, 5, metadata)))
        await asyncio.sleep(5)
    return working.result(), [outcome for run in await asyncio.gather(*loads) for outcome in run.outcomes]


def rollouts() -> Iterator[Row]:
    for model, count, rate_rps, spoil in (
        ("sleeper", 2, 60, lambda config: config.ClearField("dynamic_batching")),
        ("chat", 1, 1.6, lambda config: set_parameters(config, step_token_budget=2, max_running_requests=1)),
    ):
        with ExitStack() as stack:
            servers = [stack.enter_context(triton(model)) for _ in range(count)]
            front = stack.enter_context(gateway(behind=servers))
            config = repository().config(model, "chat")

            def twenty(front=front, model=model, config=config):
                return [_apply(front, model, config, "--probation=0.5s")[0]["outcome"] for _ in range(20)]

            outcomes, served = uvloop.run(_under_load(front, model, rate_rps, ANALYTICS, twenty))
            yield {
                "model": model,
                "replicas": count,
                "applies": dict(collections.Counter(outcomes)),
                "requests": len(served),
                "lost": _errors(served),
            }
            spoil(config)
            with gateway(behind=servers[0]) as alone:
                spoiling = partial(_apply, alone, model, config)
                (result, seconds), _ = uvloop.run(_under_load(alone, model, rate_rps, (), spoiling))
                after = uvloop.run(_load(alone.address, model, rate_rps, 10)).outcomes
            yield {
                "model": model,
                "bad_config": result["outcome"],
                "seconds": seconds,
                "reason": result["reason"],
                "attainment_after": attainment(after, Traffic(model).targets),
            }


def shared_quota() -> Iterator[Row]:
    """The quota for a run is a minute's allowance, which may be spent at once, and what refills."""
    per_minute, seconds = 600, 40
    tenants = {"tenants": {"acme": {"key": "acme", "requests_per_minute": per_minute}}}
    with redis_server() as redis, triton("noop") as server:
        config = tenants | {"redis": redis.url}
        with gateway(behind=server, config=config) as one, gateway(behind=server, config=config) as other:

            async def run():
                key = (("authorization", "Bearer acme"),)
                return await asyncio.gather(
                    _load(one.address, "noop", 60, seconds, key),
                    _load(other.address, "noop", 30, seconds, key),
                )

            served = [sum(outcome.finished for outcome in run.outcomes) for run in uvloop.run(run())]
    yield {
        "offered": 90 * seconds,
        "served": served,
        "over_quota": sum(served) / (per_minute * (1 + seconds / 60)),
    }
