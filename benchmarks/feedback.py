"""The feedback loop beside a fixed config, and priority across models."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

import uvloop

from benchmarks.rig import ANALYTICS, Row, Traffic, attainment, gateway, headway_json, triton, tuned
from control_plane.load.driver import Server, closed_loop, open_loop
from control_plane.processes import Child
from control_plane.spec.workload import Workload

BEFORE_S, ALLOWED_S, AFTER_S = 15, 30, 50
_SHORT, _LONG = (Workload(prompt_tokens={"median": n, "p95": 2 * n}) for n in (16, 48))
# Half of every 20 ms, after a wait.
_THIEF = """
import sys, time
time.sleep(float(sys.argv[1]))
while True:
    until = time.process_time() + 0.01
    began = time.monotonic()
    while time.process_time() < until:
        pass
    time.sleep(max(0, began + 0.02 - time.monotonic()))
"""


def _changes(front) -> list[str]:
    changes = headway_json("status", "--json", "--changes=100", f"--server={front.address}")["changes"]
    return [change["summary"] for change in reversed(changes)]


def _disturbed(before: Workload, after: Workload, *, steals: bool, **parameters: str) -> Iterator[Row]:
    rate_rps = 0.5 * tuned("chat")["goodput_rps"]
    first, first_calls = Traffic("chat", before).draw(round(rate_rps * BEFORE_S), rate_rps)
    second, second_calls = Traffic("chat", after).draw(round(rate_rps * (ALLOWED_S + AFTER_S)), rate_rps)
    at_s = [*first.at_s.tolist(), *(second.at_s + BEFORE_S).tolist()]
    for loop in ("--feedback", "--no-feedback"):
        with (
            triton("chat", **parameters) as server,
            gateway(loop, behind=server) as front,
            ExitStack() as stack,
        ):
            if steals:
                command = [sys.executable, "-c", _THIEF, str(BEFORE_S)]
                stack.enter_context(Child(command, process_group=0))
            run = uvloop.run(
                open_loop(Server(front.address), at_s, first_calls + second_calls, limit_s=at_s[-1] + 20)
            )
            stack.close()
            stretches = {
                "before": (0, BEFORE_S),
                "first_30s": (BEFORE_S, BEFORE_S + ALLOWED_S),
                "after": (BEFORE_S + ALLOWED_S, 1e9),
            }
            row = {"config": parameters or "tuned", "loop": loop, "rate_rps": rate_rps}
            for name, (since, until) in stretches.items():
                own = [outcome for outcome, at in zip(run.outcomes, at_s, strict=True) if since <= at < until]
                row[name] = f"{attainment(own, Traffic('chat').targets):.1%} of {len(own)}"
            yield row | {"changes": _changes(front)}


def longer_prompts() -> Iterator[Row]:
    """With the tuned config, and with a step budget that suits only the short prompts."""
    yield from _disturbed(_SHORT, _LONG, steals=False, step_token_budget="12", max_running_requests="12")
    yield from _disturbed(_SHORT, _LONG, steals=False)


def stolen_core() -> Iterator[Row]:
    yield from _disturbed(Workload(), Workload(), steals=True)


def steady() -> Iterator[Row]:
    """The same requests at the goodput, with the loop and without."""
    for model, seconds in (("chat", 75), ("embed", 20)):
        traffic, rate_rps = Traffic(model), tuned(model)["goodput_rps"]
        schedule, calls = traffic.draw(round(rate_rps * seconds), rate_rps)
        for loop in ("--feedback", "--no-feedback"):
            with triton(model) as server, gateway(loop, behind=server) as front:
                run = uvloop.run(
                    open_loop(Server(front.address), schedule.at_s.tolist(), calls, limit_s=seconds + 20)
                )
                share = attainment(run.outcomes, traffic.targets)
                yield {
                    "model": model,
                    "loop": loop,
                    "within_sla_rps": share * rate_rps,
                    "attainment": share,
                    "changes": _changes(front),
                }


async def _beside_a_backlog(address: str, urgent: Traffic, bulk: Traffic, count: int) -> Row:
    rate_rps = 0.4 * tuned(urgent.model)["goodput_rps"]
    schedule, calls = urgent.draw(count, rate_rps)
    bulk_schedule, bulk_calls = bulk.endless(ANALYTICS)
    warm_s, callers = 8, 96 if bulk.model == "embed" else 48
    total_s = warm_s + schedule.duration_s + 2
    flood = asyncio.create_task(
        closed_loop(Server(address), bulk_calls, callers, send_s=total_s, limit_s=total_s)
    )
    await asyncio.sleep(warm_s)
    since = time.perf_counter()
    run = await open_loop(Server(address), schedule.at_s.tolist(), calls, limit_s=schedule.duration_s + 10)
    return {
        "urgent_requests": count,
        "attainment": attainment(run.outcomes, urgent.targets),
        "bulk_a_second": bulk.done_per_second(bulk_schedule, await flood, since, since + schedule.duration_s),
    }


def across_models() -> Iterator[Row]:
    chat, embed = Traffic("chat"), Traffic("embed")
    with triton("chat", also=["embed"]) as server:
        for urgent, bulk, count in ((chat, embed, 300), (embed, chat, 1500)):
            with gateway(behind=server) as front:
                row = uvloop.run(_beside_a_backlog(front.address, urgent, bulk, count))
            yield {"urgent": urgent.model, "through": "gateway", **row}
            row = uvloop.run(_beside_a_backlog(server.grpc_address, urgent, bulk, count // 6))
            yield {"urgent": urgent.model, "through": "bare", **row}
