"""What the gateway does for vLLM's clients, and what it costs them."""

import asyncio
import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean

import numpy as np
import uvloop

from benchmarks.rig import RESULTS, Row, attainment
from benchmarks.vllm.rig import Requests, drawn, gateway, live_goodput_rps, vllm
from control_plane.load.driver import Run, Server, closed_loop, open_loop
from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings
from control_plane.spec.mix import load_sla_mix
from control_plane.spec.workload import Lengths, Workload
from tests.support.vllm import WITH_HEADWAY

CHAT = load_sla_mix(["chat"]).mix("small", streaming=True)
BOTH = load_sla_mix(["chat", "analytics"]).mix("small", streaming=True)
BEST_EFFORT = load_sla_mix(["analytics"]).mix("small", streaming=True)
# Summaries, say: four times chat's prompts, and twice its answers.
BULK = Workload(prompt_tokens=Lengths(median=128, p95=256), output_tokens=Lengths(median=48, p95=128))
FLOOD_CALLERS, FLOOD_REQUESTS = 256, 400
# Chat is under way when the flood comes.
LEAD_S, LIMIT_S = 5, 900


def _chat_goodput_rps(url: str) -> float:
    """Of bare vLLM as it comes. It is found once, for all these benchmarks."""
    if not (path := RESULTS / "vllm-chat-goodput.json").exists():
        path.write_text(
            json.dumps(live_goodput_rps(Requests(CHAT), url, drawn(Workload(), CHAT, 300), 12, 0.06))
        )
    return json.loads(path.read_text())


def _tokens_per_s(run: Run, schedule: Schedule, since: float, until: float) -> float:
    """An answer's tokens are spread evenly over its time."""
    tokens = 0.0
    for outcome, prompt_tokens in zip(run.outcomes, schedule.prompt_tokens.tolist(), strict=False):
        if outcome.first_at:
            tokens += prompt_tokens * (since <= outcome.first_at < until)
            within_s = min(outcome.last_at, until) - max(outcome.first_at, since)
            tokens += outcome.tokens * max(within_s, 0) / (outcome.last_at - outcome.first_at or 1)
    return tokens / (until - since)


def _beside_a_flood(url: str, told: str, chats: Schedule | None, workload: Workload = BULK) -> Row:
    """From its start until nine tenths of it have ended.

    A window within a flood would hold more prompts or more answers, by chance, and their tokens cost unlike.
    """
    requests, bulk = Requests(BOTH, told), drawn(workload, BOTH, FLOOD_REQUESTS)
    bulk_calls = requests.of(replace(bulk, classes=np.ones(len(bulk), np.int64)))
    chat_calls, server = requests.of(chats) if chats else [], Server(url, drain_s=30)

    async def send_flood() -> Run:
        await asyncio.sleep(LEAD_S if chats else 0)
        return await closed_loop(server, bulk_calls, FLOOD_CALLERS, send_s=LIMIT_S, limit_s=LIMIT_S)

    async def run() -> tuple[Run | None, Run]:
        flooding = asyncio.create_task(send_flood())
        chat = chats and await open_loop(
            server, chats.at_s.tolist(), chat_calls, limit_s=LIMIT_S, should_stop=lambda _: flooding.done()
        )
        return chat, await flooding

    chat, flood = uvloop.run(run())
    assert len(flood.finished) == FLOOD_REQUESTS
    since, until = flood.outcomes[0].scheduled_at, np.quantile([one.last_at for one in flood.outcomes], 0.9)
    row: Row = {"flood_tokens_per_s": _tokens_per_s(flood, bulk, since, until)}
    if chat:
        row["chat_tokens_per_s"] = _tokens_per_s(chat, chats, since, until)
        chat = replace(chat, outcomes=[one for one in chat.outcomes if since <= one.scheduled_at < until])
        percentiles = Timings.of(chat).percentiles_ms(streaming=True)
        row |= {"chats": len(chat.outcomes), "attainment": attainment(chat.outcomes, CHAT.classes[0].targets)}
        row |= {key: percentiles.get(key) for key in ("ttft_p99", "tpot_p99")}
    return row


def flood() -> Iterator[Row]:
    """Chat at 40% of its goodput, beside callers who each keep a best-effort request open."""
    with vllm() as server:
        rate_rps = 0.4 * _chat_goodput_rps(server.url)
        chats = drawn(Workload(), CHAT, round(LIMIT_S * rate_rps)).at_rate(rate_rps)
        alone, chat_alone = (
            _beside_a_flood(server.url, "nothing", None, own)["flood_tokens_per_s"]
            for own in (BULK, Workload())
        )
        yield {"chat_rps": rate_rps, "flood_alone_tokens_per_s": alone, "with_chats_lengths": chat_alone}

        def row(way: str, url: str, told: str) -> Row:
            measured = _beside_a_flood(url, told, chats)
            own, chat = measured["flood_tokens_per_s"], measured["chat_tokens_per_s"]
            shares = {"tokens_of_the_flood_alone": (own + chat) / alone}
            # More of chat's tokens are answers', which cost more.
            return {
                "way": way,
                **measured,
                **shares,
                "work_of_the_flood_alone": own / alone + chat / chat_alone,
            }

        with gateway(server.url) as url:
            yield row("the gateway", url, "nothing")
        yield row("bare vLLM, first come first served", server.url, "nothing")
    with vllm(*WITH_HEADWAY) as server, gateway(server.url) as url:
        yield row("the gateway and Headway's scheduler", url, "nothing")
    with vllm("--scheduling-policy=priority") as server:
        yield row("bare vLLM, its priority policy", server.url, "priority")


def _ratio(straight_s: Sequence[float], through_s: Sequence[float]) -> Row:
    """Of pairs."""
    error = np.std(np.subtract(through_s, straight_s), ddof=1) / len(through_s) ** 0.5 / fmean(straight_s)
    ratio = fmean(through_s) / fmean(straight_s)
    return {
        "pairs": len(through_s),
        "tpot_ms": 1e3 * fmean(straight_s),
        "ratio": ratio,
        "standard_error": error,
    }


def overhead() -> Iterator[Row]:
    """TPOT through the gateway over TPOT straight to vLLM. Whole runs differ too much to show 3%."""
    # In a best-effort class, so that the gateway does not lighten its own load by shedding.
    with vllm() as server, gateway(server.url, sla="analytics") as url:
        requests, rate_rps = Requests(BEST_EFFORT), 0.8 * _chat_goodput_rps(server.url)
        half = drawn(Workload(), CHAT, round(30 * rate_rps)).at_rate(rate_rps / 2)
        calls = {target: requests.of(half) for target in (server.url, url)}

        async def twins() -> list[Run]:
            # Either may come first, and be slowed by the other's prompt.
            starts = (np.maximum.accumulate(half.at_s + random.uniform(0, 0.05, len(half))) for _ in calls)
            return await asyncio.gather(
                *(
                    open_loop(Server(target), at_s.tolist(), own, limit_s=120)
                    for at_s, (target, own) in zip(starts, calls.items(), strict=True)
                )
            )

        random = np.random.default_rng(0)
        pairs = list(zip(*(run.outcomes for run in uvloop.run(twins())), strict=True))
        both = [(one.tpot_s, other.tpot_s) for one, other in pairs if one.finished and other.finished]
        yield {
            "way": "at 80% load, a twin each way",
            "shed": len(pairs) - len(both),
            **_ratio(*np.transpose(both)),
        }

        # Twins share their steps, so they would hide any time that the gateway takes from vLLM.
        batch = drawn(Workload(prompt_tokens=8, output_tokens=24), CHAT, 16)
        tpots_s: dict[str, list[float]] = {server.url: [], url: []}
        for target in itertools.chain.from_iterable([(server.url, url, url, server.url)] * 20):
            run = uvloop.run(closed_loop(Server(target), requests.of(batch), 16, send_s=60, limit_s=60))
            tpots_s[target].append(fmean(one.tpot_s for one in run.outcomes))
        yield {"way": "16 at once, by turns", **_ratio(*tpots_s.values())}


def failover() -> Iterator[Row]:
    """One of two servers is killed while it holds requests that have begun their answers, and others."""
    with ExitStack() as stack:
        doomed, spare = (stack.enter_context(vllm("--max-num-seqs=4")) for _ in range(2))
        url = stack.enter_context(gateway(doomed.url, spare.url))
        requests = Requests(BEST_EFFORT)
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
