"""What the gateway does for vLLM's clients, and what it costs them."""

import asyncio
import itertools
import json
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean

import numpy as np
import uvloop

from benchmarks.rig import RESULTS, Row, attainment
from benchmarks.vllm.rig import Requests, drawn, gateway, live_goodput_rps, vllm
from control_plane.load.driver import Server, closed_loop, open_loop
from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings
from control_plane.spec.mix import load_sla_mix
from control_plane.spec.workload import Lengths, Workload
from tests.support.vllm import WITH_HEADWAY

CHAT = load_sla_mix(["chat"]).mix("small", streaming=True)
BOTH = load_sla_mix(["chat", "analytics"]).mix("small", streaming=True)
# Summaries, say: four times chat's prompts, and twice its answers.
BULK = Workload(prompt_tokens=Lengths(median=128, p95=256), output_tokens=Lengths(median=48, p95=128))
FLOOD_CALLERS, WARM_S, FLOOD_S, CHATS = 256, 25, 40, 400


def _chat_goodput_rps(url: str) -> float:
    """Of bare vLLM as it comes. It is found once, for all these benchmarks."""
    if not (path := RESULTS / "vllm-chat-goodput.json").exists():
        path.write_text(
            json.dumps(live_goodput_rps(Requests(CHAT), url, drawn(Workload(), CHAT, 300), 12, 0.06))
        )
    return json.loads(path.read_text())


def _beside_a_flood(url: str, told: str, chats: Schedule | None) -> Row:
    requests, bulk = Requests(BOTH, told), drawn(BULK, BOTH, 6000)
    bulk_calls = requests.of(replace(bulk, classes=np.ones(len(bulk), np.int64)))
    chat_calls, seconds = (requests.of(chats), chats.duration_s) if chats else ([], FLOOD_S)

    async def run():
        total_s = WARM_S + seconds
        flood = asyncio.create_task(
            closed_loop(Server(url), bulk_calls, FLOOD_CALLERS, send_s=total_s, limit_s=total_s + 1)
        )
        await asyncio.sleep(WARM_S)
        since = time.perf_counter()
        chat = chats and await open_loop(Server(url), chats.at_s.tolist(), chat_calls, limit_s=seconds + 10)
        return since, chat, await flood

    since, chat, flood = uvloop.run(run())
    # Each request's tokens are spread over its time, since few of a flood's end within any one window.
    tokens = 0.0
    for outcome, prompt_tokens in zip(flood.outcomes, bulk.prompt_tokens.tolist(), strict=False):
        if outcome.first_at:
            tokens += prompt_tokens * (since <= outcome.first_at < since + seconds)
            within_s = min(outcome.last_at, since + seconds) - max(outcome.first_at, since)
            tokens += outcome.tokens * max(within_s, 0) / (outcome.last_at - outcome.first_at or 1)
    row: Row = {"flood_tokens_per_s": tokens / seconds}
    if chat:
        percentiles = Timings.of(chat).percentiles_ms(streaming=True)
        row |= {"chats": len(chat.outcomes), "attainment": attainment(chat.outcomes, CHAT.classes[0].targets)}
        row["chat_tokens_per_s"] = (chats.prompt_tokens + chats.output_tokens).sum() / seconds
        row |= {key: percentiles.get(key) for key in ("ttft_p99", "tpot_p99")}
    return row


def flood() -> Iterator[Row]:
    """Chat at 40% of its goodput, beside callers who each keep a best-effort request open."""
    with vllm() as server:
        chats = drawn(Workload(), CHAT, CHATS).at_rate(0.4 * _chat_goodput_rps(server.url))
        alone = _beside_a_flood(server.url, "nothing", None)["flood_tokens_per_s"]
        yield {
            "way": "the flood alone, on bare vLLM",
            "chat_rps": chats.rate_rps,
            "flood_tokens_per_s": alone,
        }

        def row(way: str, url: str, told: str, schedule: Schedule) -> Row:
            measured = _beside_a_flood(url, told, schedule)
            both = measured["flood_tokens_per_s"] + measured["chat_tokens_per_s"]
            return {"way": way, **measured, "all_tokens_of_the_flood_alone": both / alone}

        # Where nearly all miss, fewer requests show it.
        few = chats.first(CHATS // 2)
        yield row("bare vLLM, first come first served", server.url, "nothing", few)
        with gateway(server.url) as url:
            yield row("the gateway", url, "nothing", chats)
    with vllm("--scheduling-policy=priority") as server:
        yield row("bare vLLM, its priority policy", server.url, "priority", few)
    with vllm(*WITH_HEADWAY) as server, gateway(server.url) as url:
        yield row("the gateway and Headway's scheduler", url, "nothing", chats)


def overhead() -> Iterator[Row]:
    """The same arrivals at 80% of chat's goodput, by turns straight to vLLM and through the gateway."""
    with vllm() as server, gateway(server.url) as url:
        requests, rate_rps = Requests(CHAT), 0.8 * _chat_goodput_rps(server.url)
        schedule = drawn(Workload(), CHAT, round(15 * rate_rps)).at_rate(rate_rps)
        tpots_ms: dict[str, list[float]] = {server.url: [], url: []}
        for target in itertools.chain.from_iterable([(server.url, url, url, server.url)] * 3):
            tpots_ms[target].append(
                1e3 * fmean(one.tpot_s for one in requests.run(target, schedule).finished)
            )
    for way, own in zip(("straight", "through the gateway"), tpots_ms.values(), strict=True):
        yield {
            "way": way,
            "mean_tpot_ms": fmean(own),
            "of_straight": fmean(own) / fmean(tpots_ms[server.url]),
            "runs": [round(ms, 1) for ms in own],
        }


def failover() -> Iterator[Row]:
    """One of two servers is killed while it holds requests that have begun their answers, and others."""
    with ExitStack() as stack:
        doomed, spare = (stack.enter_context(vllm("--max-num-seqs=4")) for _ in range(2))
        url = stack.enter_context(gateway(doomed.url, spare.url))
        requests = Requests(load_sla_mix(["analytics"]).mix("small", streaming=True))
        calls = requests.of(drawn(Workload(), requests.mix, 2000))
        (killing := threading.Timer(12, doomed.kill)).start()
        run = uvloop.run(closed_loop(Server(url), calls, 32, send_s=24, limit_s=90))
        killing.join()
    failed = [outcome for outcome in run.outcomes if not outcome.finished]
    yield {
        "requests": len(run.outcomes),
        "lost_before_their_answer": sum(outcome.first_at is None for outcome in failed),
        "broken_off": sum(outcome.first_at is not None for outcome in failed),
    }
