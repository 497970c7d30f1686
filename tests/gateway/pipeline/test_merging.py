"""Requests that leave the queue together, through a real Triton."""

import asyncio
import random
from contextlib import asynccontextmanager

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor

from tests.support.clients import eventually
from tests.support.gateway import waiting_in_triton

LIMIT_ROWS = 16
TENANTS = {name: {"key": name} for name in "abc"} | {"few": {"key": "few", "requests_per_minute": 3}}


@pytest.fixture(scope="module")
def merging(in_front):
    asked = {"merge_requests": True, "max_in_flight": LIMIT_ROWS}
    with in_front({"tenants": TENANTS, "models": {"rowwise": asked, "pooling": asked}}) as started:
        yield started


def message(name, x, model="rowwise", outputs=(), **parameters):
    x = np.array(x, np.float32, ndmin=2)
    tags = np.array([[name if name[0] == "/" else f"{name}.{row}"] for row in range(len(x))], object)
    request = service_pb2.ModelInferRequest(model_name=model, id=name)
    request.inputs.add(name="x", datatype="FP32", shape=x.shape)
    request.inputs.add(name="tag", datatype="BYTES", shape=tags.shape)
    request.raw_input_contents.extend([x.tobytes(), serialize_byte_tensor(tags).item()])
    for output in outputs:
        request.outputs.add(name=output)
    for key, value in parameters.items():
        request.parameters[key].string_param = value
    return request


@asynccontextmanager
async def sender(address):
    async with grpc.aio.insecure_channel(address) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer

        async def answer(request, key):
            try:
                return await infer(request, metadata=[("authorization", f"Bearer {key}")])
            except grpc.aio.AioRpcError as error:
                return error

        yield lambda request, key="a": asyncio.create_task(answer(request, key))


def from_one_backlog(gateway, path, requests, keys=None, cancelled=(), refused=0):
    """The answers to requests that all wait in the gateway before any is sent."""
    model = requests[0].model_name

    async def queued(count):
        await asyncio.to_thread(
            eventually, lambda: gateway.metric("headway_queued_requests", model=model) == count
        )

    async def run():
        async with sender(gateway.grpc_address) as send:
            held = send(message(str(path), [[0]] * LIMIT_ROWS, model))
            await asyncio.to_thread(eventually, path.with_suffix(".began").exists)
            calls = list(map(send, requests, keys or "a" * len(requests)))
            await queued(len(calls) - refused)
            for index in cancelled:
                calls[index].cancel()
            await queued(len(calls) - refused - len(cancelled))
            path.touch()
            await held
            return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(run())


def values(answer, name):
    return InferResult(answer).as_numpy(name).tolist()


def essence(answer):
    if isinstance(answer, grpc.aio.AioRpcError):
        return answer.details().removesuffix(" [failed]")
    names = {output.name for output in answer.outputs} - {"together"}
    return answer.id, answer.model_version, {name: values(answer, name) for name in names}


def drawn_request(draw, name):
    rows, width = draw.choice([1, 1, 1, 2, 5, LIMIT_ROWS]), draw.choice([2, 2, 2, 3])
    x = np.array([[draw.random() for _ in range(width)] for _ in range(rows)])
    x[-1] *= -1 if draw.random() < 0.1 else 1
    request = message(name, x, outputs=draw.choice([(), (), (), ("label", "together")]))
    if draw.random() < 0.1:
        spoilt = draw.randrange(2)
        request.raw_input_contents[spoilt] = request.raw_input_contents[spoilt][:-4]
    return request


@pytest.mark.parametrize("seed", range(4))
def test_each_merged_answer_equals_the_lone_one(merging, holds, seed):
    draw = random.Random(seed)
    requests = [drawn_request(draw, f"r{n}") for n in range(60)]
    keys, cancelled = draw.choices("abc", k=60), draw.sample(range(60), 8)

    async def one_by_one():
        async with sender(merging.grpc_address) as send:
            return [essence(await send(request)) for request in requests]

    async def all_at_once():
        async with sender(merging.grpc_address) as send:
            calls = list(map(send, requests, keys))
            await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            for index in cancelled:
                calls[index].cancel()
            return await asyncio.gather(*calls, return_exceptions=True)

    lone = asyncio.run(one_by_one())
    # Broken strings are refused before the queue.
    refused = {index for index, answer in enumerate(lone) if "strings of its shape" in answer}
    cancelled = [index for index in cancelled if index not in refused]
    waited = from_one_backlog(merging, holds.path(), requests, keys, cancelled, len(refused))
    for answers in (waited, asyncio.run(all_at_once())):
        kept = [index for index in range(60) if index not in cancelled]
        assert [essence(answers[index]) for index in kept] == [lone[index] for index in kept]
    assert {type(answer) for answer in lone} == {tuple, str}
    shares = [values(one, "together") for one in waited if not isinstance(one, BaseException)]
    assert any(rows[0][0] > len(rows) for rows in shares)
    eventually(lambda: merging.metric("headway_in_flight_rows", model="rowwise") == 0)


def test_a_bad_request_fails_alone_and_nobody_hears_of_anothers(merging, holds):
    requests = [message(f"r{n}", [-1 if n in (2, 5) else n]) for n in range(8)]
    answers = from_one_backlog(merging, holds.path(), requests, "abcabcab")
    for n, answer in enumerate(answers):
        assert f"r{n}.0 is negative" in answer.details() if n in (2, 5) else values(answer, "y") == [[n]]


def test_a_bad_request_fails_alone_when_it_is_triton_that_batches_it(merging, backend, holds):
    async def run(path):
        async with sender(merging.grpc_address) as send:
            calls = [send(message(str(path), [0]))]
            await asyncio.to_thread(eventually, path.with_suffix(".began").exists)
            for count, value in enumerate([1, -np.inf, 3], 1):
                calls.append(send(message("r", [value])))
                await asyncio.to_thread(
                    eventually, lambda n=count: waiting_in_triton(backend, "rowwise") == n
                )
            path.touch()
            return await asyncio.gather(*calls)

    _, before, bad, after = asyncio.run(run(holds.path()))
    assert "the whole batch fails" in bad.details()
    assert [values(before, "y"), values(after, "y")] == [[[1]], [[3]]]


def test_only_requests_of_one_shape_version_parameters_and_outputs_go_together(merging, holds):
    kinds = [
        message("plain", [1]),
        message("wide", [1, 2]),
        message("asks", [1], outputs=["together"]),
        message("says", [1], mood="calm"),
        message("says more", [1], mood="wild"),
        message("pinned", [1]),
    ]
    kinds[-1].model_version = "1"
    answers = from_one_backlog(merging, holds.path(), kinds * 2, "a" * 6 + "b" * 6)
    assert [values(answer, "together") for answer in answers] == [[[2]]] * 12


def test_each_request_spends_its_own_tenants_quota(merging, holds):
    answers = from_one_backlog(merging, holds.path(), [message("r", [1])] * 6, ["few"] * 5 + ["a"], refused=2)
    served = [values(answer, "together") for answer in answers if not isinstance(answer, BaseException)]
    assert served == [[[4]]] * 4
    assert merging.metric("headway_requests_total", tenant="few", outcome="ok") == 3


def test_an_answer_without_a_row_for_each_row_is_not_split(merging, holds):
    answers = from_one_backlog(merging, holds.path(), [message(f"r{n}", [n], "pooling") for n in range(4)])
    assert [values(answer, "y") for answer in answers] == [[[n]] for n in range(4)]
    eventually(lambda: "pooling: its answers lack a row" in merging.log)


def test_a_users_model_is_not_merged_unless_it_is_asked_for(in_front, holds):
    with in_front({"models": {"rowwise": {"max_in_flight": LIMIT_ROWS}}}) as gateway:
        answers = from_one_backlog(gateway, holds.path(), [message("r", [1])] * 4)
    assert [values(answer, "together") for answer in answers] == [[[1]]] * 4


def test_the_bundled_embedder_is_merged_by_default(gateway, backend):
    def calls():
        with gateway.grpc() as client:
            return client.get_inference_statistics("embed").model_stats[0].inference_stats.success.count

    texts = [f"text number {n} " * (1 + n % 3) for n in range(24)]
    client, before = gateway.openai(), calls()
    together = client.embeddings.create(model="embed", input=texts).data
    assert calls() - before < len(texts) / 2
    for text, vector in zip(texts, together, strict=True):
        alone = client.embeddings.create(model="embed", input=text).data[0]
        assert vector.embedding == pytest.approx(alone.embedding, abs=1e-4)
