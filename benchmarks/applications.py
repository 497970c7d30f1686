"""What structured output costs, and what a batch gets of the model and takes from chat and the gateway."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

import numpy as np
import openai
import psutil
import uvloop

from benchmarks.rig import RESULTS, Row, Traffic, attainment, chat_in, chat_url, gateway, triton, tuned
from benchmarks.shaping import runs_at_once
from control_plane.load.driver import Server, closed_loop, open_loop
from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings
from tests.support.batches import CHAT, lines_of, start
from tests.support.scripted import scripted_server

_COMPLETIONS = "/v1/completions"
_ROUNDS, _LINES, _CHATS = 3, 150, 300
_CALLERS, _ANSWER_TOKENS = 32, 64
_FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["driver", "rider"]}}
_PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
# Too long for any answer to end.
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 50}


def _client(http_address: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"http://{http_address}/v1", api_key="none", max_retries=0)


def constrained() -> Iterator[Row]:
    """Output tokens a second, with short prompts, so that nearly all the work is what a schema adds to."""
    ways = {
        "free": {"extra_body": {"ignore_eos": True}},
        "schema": {
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _PEOPLE}}
        },
    }
    for precision in ("fp32", "int8"):
        with chat_url(chat_in(precision), "--sla=analytics") as url, ThreadPoolExecutor(_CALLERS) as pool:
            create = openai.OpenAI(base_url=url, api_key="none").chat.completions.create
            ask = {"model": "chat", "messages": [{"role": "system", "content": "List people."}]}

            def tokens_per_s(options: Row, create=create, ask=ask) -> float:
                began_at = time.perf_counter()
                answers = pool.map(
                    lambda seed: create(**ask, seed=seed, max_tokens=_ANSWER_TOKENS, **options),
                    range(_CALLERS),
                )
                return sum(one.usage.completion_tokens for one in answers) / (time.perf_counter() - began_at)

            free, held = np.transpose([list(map(tokens_per_s, ways.values())) for _ in range(6)][1:])
        ratios = (held / free).round(2).tolist()
        yield {
            "precision": precision,
            "free": median(free),
            "schema": median(held),
            "ratio": median(ratios),
            "rounds": ratios,
        }


def _lines(traffic: Traffic, schedule: Schedule) -> str:
    """Of these lengths, with fresh texts."""
    random = np.random.default_rng()
    sizes = zip(schedule.prompt_tokens.tolist(), schedule.output_tokens.tolist(), strict=True)
    bodies = [
        {
            "model": "chat",
            "prompt": traffic.texts.make(prompt, random),
            "max_tokens": output,
            "ignore_eos": True,
        }
        for prompt, output in sizes
    ]
    return lines_of(bodies, _COMPLETIONS)


def _to_its_end(client: openai.OpenAI, batch, pause_s: float = 0.1):
    while (batch := client.batches.retrieve(batch.id)).status not in ("completed", "failed"):
        time.sleep(pause_s)
    assert batch.request_counts.completed == batch.request_counts.total > 0, batch
    return batch


def batch_alone() -> Iterator[Row]:
    """From its upload to its end, against the same lengths sent straight to Triton."""
    traffic, rounds = Traffic("chat"), []
    with triton("chat") as server, gateway(behind=server) as front:
        client = _client(front.http_address)
        for _ in range(_ROUNDS):
            schedule, calls = traffic.draw(_LINES)
            loop = closed_loop(
                Server(server.grpc_address), calls, 3 * runs_at_once("chat"), send_s=600, limit_s=600
            )
            direct_s, content, began_at = (
                uvloop.run(loop).seconds,
                _lines(traffic, schedule),
                time.perf_counter(),
            )
            tokens = _to_its_end(client, start(client, content, _COMPLETIONS)).usage.total_tokens
            rounds.append((tokens / direct_s, tokens / (time.perf_counter() - began_at)))
    direct, batched = np.transpose(rounds)
    ratios = (batched / direct).round(3).tolist()
    yield {
        "direct_tokens_per_s": median(direct),
        "batch": median(batched),
        "ratio": median(ratios),
        "rounds": ratios,
    }


def batch_beside_chat() -> Iterator[Row]:
    traffic, rate_rps = Traffic("chat"), 0.4 * tuned("chat")["goodput_rps"]
    schedule, calls = traffic.draw(_CHATS, rate_rps)
    with triton("chat") as server, gateway(behind=server) as front:
        client = _client(front.http_address)
        batch = start(client, _lines(traffic, traffic.draw(10_000)[0]), _COMPLETIONS)
        while not (before := client.batches.retrieve(batch.id).usage.total_tokens):
            time.sleep(0.2)
        run = uvloop.run(open_loop(Server(front.address), schedule.at_s.tolist(), calls, limit_s=900))
        tokens = (batch := client.batches.cancel(batch.id)).usage.total_tokens - before
    yield {
        "chat_rps": rate_rps,
        "attainment": attainment(run.outcomes, traffic.targets),
        **{key: Timings.of(run).percentiles_ms(streaming=True)[key] for key in ("ttft_p99", "tpot_p99")},
        "chat_tokens_per_s": (schedule.prompt_tokens + schedule.output_tokens).sum() / run.seconds,
        "batch_tokens_per_s": tokens / run.seconds,
    }


def batch_memory() -> Iterator[Row]:
    """The largest file, from its upload to the download of its results, on a server that answers at once."""
    with (path := RESULTS / "largest.jsonl").open("w") as file:
        for at in range(50_000):
            body = {
                "model": "far",
                "messages": [{"role": "user", "content": f"{at * 7919 % 50_000:05} " * 645}],
            }
            print(json.dumps({"custom_id": str(at), "method": "POST", "url": CHAT, "body": body}), file=file)
    readings, is_over = [], threading.Event()

    def watch(process: psutil.Process) -> None:
        while not (readings and is_over.wait(0.05)):
            with suppress(psutil.Error):
                helpers = sum(one.memory_info().rss for one in process.children(recursive=True))
                readings.append((process.memory_info().rss / 1e6, helpers / 1e6))

    with (
        scripted_server(maker="vllm", slots=4) as server,
        gateway(f"--url={server.url}", repository=False) as front,
    ):
        (watcher := threading.Thread(target=watch, args=[front.process])).start()
        client, began_at = _client(front.http_address), time.perf_counter()
        with path.open("rb") as file:
            stored = client.files.create(file=file, purpose="batch")
        made = client.batches.create(input_file_id=stored.id, endpoint=CHAT, completion_window="24h")
        lines = client.files.content(_to_its_end(client, made, 0.5).output_file_id).text.count("\n")
        seconds = time.perf_counter() - began_at
        client.files.delete(stored.id)
        is_over.set()
        watcher.join()
    path.unlink()
    rises = np.subtract(readings, readings[0])
    yield {
        "file_mb": stored.bytes / 1e6,
        "lines": lines,
        "seconds": seconds,
        "rise_mb": rises[:, 0].max(),
        "with_its_helper_mb": rises.sum(axis=1).max(),
    }
