"""Priority, overload, deadlines and disconnects, against a model that holds still until it is let go."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import Stream, chat_inputs, eventually, generate, greedy, tensor


def post(path, body):
    return f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


def test_a_higher_class_goes_first(gateway, holds):
    path, _ = holds.occupy(gateway)
    classes = ["analytics", "analytics", "patient", "patient"]
    answers = [holds.queue(gateway, sla=name) for name in classes]
    path.touch()
    assert np.argsort([answer.result().json()["turn"] for answer in answers]).tolist() == [2, 3, 0, 1]


def test_the_class_can_come_from_tritons_priority_or_openais_service_tier(gateway):
    def served(sla):
        return gateway.metric("headway_requests_total", model="embed", sla=sla, outcome="ok")

    before = {sla: served(sla) for sla in ("documents", "analytics")}
    gateway.request("/v2/models/embed/generate", {"text": "bus", "parameters": {"priority": 2}})
    gateway.request("/v2/models/embed/generate", {"text": "bus", "parameters": {"priority": 99}})
    gateway.request("/v1/embeddings", {"model": "embed", "input": "bus", "service_tier": "flex"})
    assert {sla: served(sla) - count for sla, count in before.items()} == {"documents": 1, "analytics": 2}


def test_deadlines_fire_while_the_model_is_busy_and_the_work_never_runs(gateway, holds):
    path, held = holds.occupy(gateway)
    late = holds.path(released=True)
    assert holds.send(gateway, late, x_headway_timeout_ms=50).result().status == 504
    client, inputs = gateway.grpc(), [tensor("path", np.array([str(late)], object))]
    # The second is ended by the gateway, which has by then seen the first on the same connection.
    for options in ({"client_timeout": 0.05}, {"headers": {"x-headway-timeout-ms": "50"}}):
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer("holder", inputs, **options)
    eventually(lambda: gateway.metric("headway_queued_requests") == 0)
    path.touch()
    assert held.result().status == 200 and not late.with_suffix(".began").exists()


def test_a_disconnect_cancels_the_work_in_triton(gateway, holds):
    path = holds.path()
    body = json.dumps({"path": str(path)})
    with socket.create_connection(("127.0.0.1", gateway.ports.http)) as client:
        client.sendall(post("/v2/models/holder/generate", body))
        eventually(path.with_suffix(".began").exists)
    eventually(path.with_suffix(".cancelled").exists)

    path = holds.path()
    call = gateway.grpc().async_infer(
        "holder", [tensor("path", np.array([str(path)], object))], lambda result, error: None
    )
    eventually(path.with_suffix(".began").exists)
    call.cancel()
    eventually(path.with_suffix(".cancelled").exists)
    eventually(lambda: gateway.metric("headway_in_flight_rows") == 0)


def test_a_stream_that_is_cancelled_or_never_read_holds_nothing(gateway):
    def ended(outcome):
        return gateway.metric("headway_requests_total", model="chat", outcome=outcome)

    cancelled, finished = ended("cancelled"), ended("ok")
    stream = Stream(gateway.grpc_address, chat_inputs([5], greedy(4000)))
    stream.read()
    stream.cancel()
    eventually(
        lambda: ended("cancelled") == cancelled + 1 and gateway.metric("headway_llm_kv_used_tokens") == 0
    )

    body = json.dumps({"model": "chat", "prompt": "the", "stream": True} | greedy(1500))
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", gateway.ports.http))
        deaf.sendall(post("/v1/completions", body))
        assert generate(gateway.grpc_address, "the", greedy(3)).finish_reason == "length"
        eventually(lambda: ended("ok") == finished + 2)
        assert gateway.metric("headway_in_flight_rows") == 0


def test_a_requests_class_reaches_the_step_scheduler(gateway, reference):
    """Its model runs one request at a time, and its cache holds just one of these."""
    address, model, whole_cache = gateway.grpc_address, "chat_tight", [7, 8, 9, 10] * 500
    alone, expected = generate(address, [5, 6], greedy(2000), model), reference.greedy(whole_cache, 5)
    bulk = Stream(address, chat_inputs([5, 6], greedy(2000)), model, {"x-headway-sla": "analytics"})
    bulk.read()
    assert generate(address, whole_cache, greedy(5), model).ids == expected
    assert bulk.finish().ids == alone.ids
    eventually(lambda: gateway.metric("headway_llm_evictions_total", model=model) == 1)


def test_overload_is_refused_with_retry_after_while_best_effort_waits(in_front, holds):
    config = {"limits": {"queue_requests": 2}, "models": {"holder": {"max_in_flight": 1}}}
    with in_front(config) as gateway:
        path, _ = holds.occupy(gateway)
        waiting = [holds.queue(gateway, sla="analytics") for _ in range(2)]
        full = holds.send(gateway, holds.path(), sla="analytics").result()
        missed = holds.send(gateway, holds.path(), sla="chat").result()
        assert [(each.status, int(each.headers["retry-after"]) > 0) for each in (full, missed)] == [
            (429, True)
        ] * 2
        assert "queue is full" in full.json()["error"] and "miss its target" in missed.json()["error"]
        path.touch()
        assert [answer.result().status for answer in waiting] == [200, 200]
        assert [gateway.metric("headway_refusals_total", reason=r) for r in ("queue_full", "would_miss")] == [
            1,
            1,
        ]


def test_a_model_too_slow_for_the_target_is_served_and_counted_as_missing(in_front):
    with in_front(None, "--sla", "chat") as gateway, ThreadPoolExecutor(4) as pool:

        def ask(_):
            return gateway.request("/v2/models/sleeper/generate", {"seconds": 0.55}).status

        assert [ask(0), *pool.map(ask, range(4))] == [200] * 5
        assert gateway.metric("headway_sla_requests_total", met="false") == 5
