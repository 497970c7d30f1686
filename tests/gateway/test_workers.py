"""Two processes that must act as one gateway: its workers, or two gateways that share Redis."""

import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

from tests.support.clients import eventually, tensor
from tests.support.commands import assert_refused, descendants, headway, wait_until_gone
from tests.support.gateway import Answer, waiting_in_triton
from tests.support.programs import redis_server

CONFIG = {
    "admin_key": "admin",
    "tenants": {
        "free": {"key": "free"},
        "counted": {"key": "counted"},
        "few": {"key": "few", "requests_per_minute": 3},
        "single": {"key": "single", "max_concurrent": 1},
    },
    "cache": {},
    "models": {"holder": {"max_in_flight": 2, "cache": False}, "sleeper": {"cache": False}},
}


def workers_of(gateway):
    def listens(process):
        ports = {one.laddr.port for one in process.net_connections() if one.status == psutil.CONN_LISTEN}
        return gateway.ports.http in ports

    return [process for process in descendants(gateway.process) if listens(process)]


def connect(gateway, worker):
    """The kernel chooses the worker, so this connects until it has chosen the one that is wanted."""
    while True:
        connection = http.client.HTTPConnection(gateway.http_address, timeout=120)
        connection.request("GET", "/v2/health/live")
        connection.getresponse().read()
        if any(one.raddr == connection.sock.getsockname() for one in worker.net_connections()):
            return connection
        connection.close()


def ask(gateway, worker, model, body, key="free", sla="patient"):
    with closing(connect(gateway, worker)) as connection:
        headers = {"authorization": f"Bearer {key}", "x-headway-sla": sla}
        connection.request("POST", f"/v2/models/{model}/generate", json.dumps(body), headers)
        return Answer(connection.getresponse())


def sleep(gateway, worker, key="free"):
    return ask(gateway, worker, "sleeper", {"seconds": 0}, key).status


@pytest.fixture(scope="module")
def pool(in_front):
    with in_front(CONFIG, "--workers=2") as started:
        yield started
    assert "Traceback" not in started.log


@pytest.fixture
def threads(holds):
    """They are left to end by themselves, once `holds` has let their requests go."""
    yield (executor := ThreadPoolExecutor(16))
    executor.shutdown(wait=False)


def test_a_replica_gets_one_limit_from_all_workers(pool, backend, holds, threads):
    def hold(worker, path, sla="patient"):
        return threads.submit(ask, pool, worker, "holder", {"path": str(path)}, sla=sla)

    one, other = workers_of(pool)
    first = hold(one, path := holds.path())
    eventually(path.with_suffix(".began").exists)
    hold(one, holds.path(released=True))
    eventually(lambda: waiting_in_triton(backend))
    bulk = [hold(one, holds.path(released=True), "analytics") for _ in range(4)]
    urgent = [hold(other, holds.path(released=True)) for _ in range(6)]
    eventually(lambda: pool.metric("headway_queued_requests", model="holder") == 10)
    assert (waiting_in_triton(backend), pool.metric("headway_in_flight_rows", model="holder")) == (1, 2)
    path.touch()
    assert {answer.result().status for answer in (first, *bulk, *urgent)} == {200}


def test_gateways_that_share_redis_share_the_limit(in_front, backend, holds):
    with redis_server() as redis, ExitStack() as stack:
        config = {"redis": f"{redis.url}?socket_timeout=600", "models": {"holder": {"max_in_flight": 1}}}
        one, other = (stack.enter_context(in_front(config)) for _ in range(2))
        path, held = holds.occupy(one)
        queued = [holds.queue(other) for _ in range(3)]
        assert (waiting_in_triton(backend), other.metric("headway_in_flight_rows")) == (0, 0)
        path.touch()
        assert {answer.result().status for answer in (held, *queued)} == {200}


def test_quotas_count_the_requests_of_all_workers(pool, holds, threads):
    one, other = workers_of(pool)
    assert [sleep(pool, worker, "few") for worker in (one, other, one, other)] == [200, 200, 200, 429]
    held = threads.submit(ask, pool, one, "holder", {"path": str(path := holds.path())}, "single")
    eventually(path.with_suffix(".began").exists)
    assert sleep(pool, other, "single") == 429
    path.touch()
    assert (held.result().status, sleep(pool, other, "single")) == (200, 200)


def test_metrics_status_and_the_dashboard_speak_for_all(pool):
    assert [sleep(pool, worker, "counted") for worker in workers_of(pool) * 2] == [200] * 4
    inputs = [tensor("seconds", np.float32([[0]]))]
    pool.grpc().infer("sleeper", inputs, headers={"authorization": "Bearer counted"})
    for _ in range(4):
        assert pool.metric("headway_requests_total", tenant="counted", outcome="ok") == 5
    assert pool.metric("headway_workers") == 2
    status = headway("status", "--server", pool.grpc_address, env={"HEADWAY_ADMIN_KEY": "admin"})
    assert "sleeper" in status.stdout, status.stderr
    assert_refused(headway("status", "--server", pool.grpc_address, env={}), 1, "HEADWAY_ADMIN_KEY")
    assert pool.request("/headway/dashboard", key="admin").status == 200


def test_a_sequence_belongs_to_its_tenant_in_every_worker(pool):
    def step(worker, key, **flags):
        return ask(pool, worker, "stateful", {"seconds": 0, "sequence_id": 91} | flags, key).status

    one, other = workers_of(pool)
    steps = [step(one, "free", sequence_start=True), step(other, "counted"), step(other, "free")]
    assert [*steps, step(one, "free", sequence_end=True)] == [200, 403, 200, 200]


def test_clearing_the_cache_reaches_every_worker(pool):
    def sources():
        answers = (ask(pool, worker, "embed", {"text": "bus"}) for worker in workers_of(pool))
        return [answer.headers["x-headway-cache"] for answer in answers]

    assert [sources(), sources()] == [["miss", "miss"], ["hit", "hit"]]
    assert pool.request("/headway/cache/clear", {}, key="free").status == 403
    assert pool.request("/headway/cache/clear", {}, key="admin").json() == {"cleared": 2}
    assert sources() == ["miss", "miss"]


def test_a_worker_that_dies_is_replaced_and_frees_what_it_held(in_front, holds, threads):
    with in_front(CONFIG | {"models": {"holder": {"max_in_flight": 1}}}, "--workers=2") as gateway:
        doomed, other = workers_of(gateway)
        threads.submit(ask, gateway, doomed, "holder", {"path": str(path := holds.path())}, "single")
        eventually(path.with_suffix(".began").exists)
        doomed.kill()
        eventually(lambda: "starting another" in gateway.log)
        body = {"path": str(holds.path(released=True))}
        assert ask(gateway, other, "holder", body, "single").status == 200
        eventually(lambda: gateway.metric("headway_workers") == 2)
        assert [sleep(gateway, worker) for worker in workers_of(gateway)] == [200, 200]


def test_new_settings_and_sigterm_reach_every_worker(in_front, holds, threads):
    with in_front(CONFIG, "--workers=2") as gateway:
        workers = workers_of(gateway)
        gateway.write_settings(json.dumps({"tenants": {"new": {"key": "new", "requests_per_minute": 99}}}))
        for worker in workers:
            eventually(lambda worker=worker: sleep(gateway, worker, "new") == 200)
            assert sleep(gateway, worker) == 401
        held = threads.submit(ask, gateway, workers[0], "holder", {"path": str(path := holds.path())}, "new")
        eventually(path.with_suffix(".began").exists)
        gateway.process.send_signal(signal.SIGTERM)
        eventually(lambda: sleep(gateway, workers[1], "new") == 503)
        path.touch()
        assert (held.result().status, gateway.process.wait()) == (200, 0)
        wait_until_gone(workers)
