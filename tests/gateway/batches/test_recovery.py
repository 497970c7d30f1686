"""Batches that are cut off. Their server holds lines until a test lets them go, and counts them."""

import json
import threading
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from control_plane.gateway.batches.store import Store
from tests.support.batches import ended, lines_of, once, results, start
from tests.support.clients import eventually
from tests.support.commands import headway
from tests.support.gateway import serving
from tests.support.scripted import says_hello, scripted_server

LINES = lines_of([{"model": "far", "messages": [], "line": at} for at in range(40)])


@pytest.fixture
def server():
    def answer(route, body):
        if "line" in body:
            turns.acquire()
            computed[body["line"]] += not started.errors
        return started.errors.pop() if started.errors and "line" in body else says_hello(route, body)

    turns, computed = threading.Semaphore(0), Counter()
    with scripted_server(answer, "vllm", slots=4) as started:
        started.let_go, started.computed, started.errors = turns.release, computed, []
        yield started
        turns.release(1000)


@pytest.fixture
def serve(server, tmp_path_factory):
    """Each gateway has the same state."""
    state = tmp_path_factory.mktemp("state")

    def started(*more, **config):
        folder = tmp_path_factory.mktemp("gateway")
        config = {"limits": {"hang_timeout": "1h"}} | config
        return stack.enter_context(
            serving(folder, "--url", server.url, f"--state={state}", *more, config=config)
        )

    started.store = Store(state)
    with ExitStack() as stack:
        yield started


def a_quarter_done(server, client):
    batch = start(client, LINES)
    server.let_go(10)
    return once(client, batch, lambda seen: seen.request_counts.completed == 10)


def test_after_a_kill_each_line_is_there_once_and_no_finished_one_is_computed_again(server, serve):
    doomed = serve()
    batch = a_quarter_done(server, doomed.openai())
    finished = list(server.computed)
    doomed.process.kill()
    # As if it had died in the middle of an append.
    (stored,) = serve.store.open_batches()
    with (serve.store.folder / stored.result_id("output")).open("a") as file:
        file.write('{"custom_id": "39", "resp')
    client = serve().openai()
    server.let_go(1000)
    assert len(results(client, ended(client, batch))[0]) == 40
    assert [server.computed[line] for line in finished] == [1] * 10


def test_of_several_gateways_and_workers_only_one_runs_a_line(server, serve):
    first, second = serve("--workers=2"), serve()
    batch = a_quarter_done(server, first.openai())
    status = json.loads(headway("status", "--json", f"--server={second.grpc_address}").stdout)
    (shown,) = status["batches"]
    assert (shown["id"], shown["completed"], shown["total"]) == (batch.id, 10, 40)
    assert "10 of 40 done" in headway("status", f"--server={first.grpc_address}").stdout
    eventually(lambda: second.request("/headway/dashboard").json()["batches"][0]["expected_end"])
    server.let_go(1000)
    assert len(results(second.openai(), ended(second.openai(), batch))[0]) == 40
    assert server.computed == dict.fromkeys(range(40), 1)


@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_what_was_finished_is_kept(server, serve, status):
    client = serve().openai()
    batch, waiting = a_quarter_done(server, client), start(client, LINES)
    once(client, waiting, lambda seen: seen.status == "in_progress")
    for one, finished in ((waiting, 0), (batch, 10)):
        if status == "cancelled":
            assert client.batches.cancel(one.id).status == "cancelling"
        else:
            serve.store.change(one.id, lambda stored: setattr(stored, "expires_at", stored.created_at))
        output, errors = results(client, last := ended(client, one))
        assert (last.status, len(output)) == (status, finished) and getattr(last, f"{status}_at")
        assert {(row["response"], row["error"]["code"]) for row in errors.values()} == {
            (None, f"batch_{status}")
        }


def test_overload_and_outage_are_tried_again_and_a_lines_own_failure_is_recorded(server, serve):
    client = serve().openai()
    server.errors = [(status, {"error": {"message": "no"}}) for status in (429, 503, 502, 404, 500, 400)]
    server.let_go(1000)
    _, errors = results(client, ended(client, start(client, LINES)))
    assert [row["response"]["status_code"] for row in errors.values()] == [400]


def test_a_full_disk_loses_nothing(server, serve):
    gateway = serve()
    client, process = gateway.openai(), psutil.Process(gateway.process.pid)
    batch = a_quarter_done(server, client)
    (stored,), limits = serve.store.open_batches(), process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (stored.output_bytes + 50, limits[1]))
    eventually(lambda: server.let_go() or "batches are held up" in gateway.log)
    assert gateway.request("/v1/files", b"", content_type="multipart/form-data; boundary=x").status == 503
    process.rlimit(psutil.RLIMIT_FSIZE, limits)
    server.let_go(1000)
    assert len(results(client, ended(client, batch))[0]) == 40
    assert server.computed == dict.fromkeys(range(40), 1)


def test_lines_go_below_every_class_until_their_batch_is_late(server, serve):
    gateway = serve()
    batch = a_quarter_done(server, gateway.openai())

    def priorities():
        return [body["vllm_xargs"]["headway_priority"] for body in server.seen if "line" in body]

    # No more are in flight than the server takes.
    eventually(lambda: priorities() == [4] * (10 + 6))
    gateway.process.kill()

    def make_late(stored):
        stored.created_at, stored.expires_at, stored.total = stored.expires_at - 1, stored.expires_at, 10**9

    serve.store.change(batch.id, make_late)
    serve()
    eventually(lambda: serve.store.open_batches()[0].is_raised)
    eventually(lambda: server.let_go() or 3 in priorities())
