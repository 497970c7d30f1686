"""Half an hour of mixed classes, cancellations, bad requests and killed replicas."""

import asyncio
import collections
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack

import grpc
import uvloop
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.rig import Row, Traffic, gateway, triton
from control_plane.load.calls import Outcome
from control_plane.triton.connection import Address
from control_plane.triton.metrics import read_page, samples
from tests.support.commands import process_of

SECONDS, RATE_RPS, KILL_EVERY_S, READINGS = 1800, 25, 150, 6
_KINDS = {"plain": 85, "cancelled": 7, "bad": 7, "stream": 1}


async def _ask(channel, kind: str, number: int, stream_call) -> str:
    """A plain answer must be the echo of its own request, under its own id."""
    metadata = (("x-headway-sla", ("chat", "documents", "analytics")[number % 3]),)
    if kind == "stream":
        await stream_call(channel, outcome := Outcome(0))
        return "ok" if outcome.finished else "error" if outcome.error else "WRONG"
    payload = number.to_bytes(64, "little")
    request = service_pb2.ModelInferRequest(
        model_name="sleeper", id=str(number), raw_input_contents=[payload]
    )
    request.inputs.add(name="z" if kind == "bad" else "x", datatype="FP32", shape=[1, 16])
    call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, metadata=metadata)
    if kind == "cancelled":
        await asyncio.sleep(0.04)
        if call.cancel():
            return "cancelled"
    answer = await call
    return "ok" if (answer.id, list(answer.raw_output_contents)) == (str(number), [payload]) else "WRONG"


async def _drive(front, kill_one) -> tuple[collections.Counter, list[Row]]:
    ended, readings, draw = collections.Counter(), [], random.Random(0)
    _, streams = Traffic("chat").endless((("x-headway-sla", "analytics"),))

    async def send(kind: str, number: int) -> None:
        try:
            async with asyncio.timeout(120):
                result = await _ask(channel, kind, number, next(streams))
        except grpc.aio.AioRpcError as error:
            result = error.code().name
        except TimeoutError:
            result = "UNANSWERED"
        ended[f"{kind}: {result}"] += 1

    async def kill_now_and_then() -> None:
        for turn in range(SECONDS // KILL_EVERY_S - 1):
            await asyncio.sleep(began_at + (turn + 1) * KILL_EVERY_S - time.monotonic())
            await asyncio.to_thread(kill_one, turn % 2)

    async def read_now_and_then() -> None:
        for _ in range(READINGS):
            await asyncio.sleep(SECONDS / READINGS)
            readings.append((round(front.process.memory_info().rss / 1e6, 1), front.process.num_fds()))

    began_at = time.monotonic()
    async with Address.parse(front.address).channel() as channel, asyncio.TaskGroup() as group:
        group.create_task(kill_now_and_then())
        group.create_task(read_now_and_then())
        due_at = began_at
        for number in range(SECONDS * RATE_RPS):
            await asyncio.sleep((due_at := due_at + draw.expovariate(RATE_RPS)) - time.monotonic())
            group.create_task(send(*draw.choices(list(_KINDS), list(_KINDS.values())), number))
    return ended, readings


def fleet_soak() -> Iterator[Row]:
    with ExitStack() as stack:
        servers = [stack.enter_context(triton("chat", also=["sleeper"])) for _ in range(2)]
        front = stack.enter_context(gateway(behind=servers))

        def kill_one(index: int) -> None:
            process_of(servers[index]).kill()
            servers[index].stop(at_once=True)
            time.sleep(5)
            servers[index] = stack.enter_context(triton("chat", also=["sleeper"], ports=servers[index].ports))

        ended, readings = uvloop.run(_drive(front, kill_one))
        time.sleep(1)
        counted = collections.Counter()
        names = (
            "headway_requests_total",
            "headway_open_requests",
            "headway_in_flight_rows",
            "headway_retries_total",
        )
        for sample in samples(read_page(f"http://{front.http_address}/metrics"), names):
            counted[sample.name] += round(sample.value)
    yield {"sent": SECONDS * RATE_RPS, "ended": ended.total(), **dict(sorted(ended.items()))}
    yield {**counted, "gateway_mb_and_files": readings}
