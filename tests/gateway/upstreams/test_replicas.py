import asyncio
import json
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import psutil
import pytest

from control_plane.gateway.models import catalog
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import ReplicaAddress
from control_plane.spec.gateway import GatewayFile, load_gateway
from control_plane.triton.connection import Address
from control_plane.triton.metrics import Activity
from tests.support.clients import eventually
from tests.support.commands import process_of
from tests.support.gateway import fetch

SLEEP = ("/v2/models/sleeper/generate", {"seconds": 0.0})


def counts(servers, model="sleeper"):
    return [Activity.read(each, model).requests for each in servers]


def gained(gateway, servers, requests, **headers):
    """How many of so many requests each server got."""

    def since_then():
        return [after - earlier for after, earlier in zip(counts(servers), before, strict=True)]

    before = counts(servers)
    assert {gateway.request(*SLEEP, **headers).status for _ in range(requests)} == {200}
    # Triton counts a request after it has answered it.
    eventually(lambda: sum(since_then()) >= requests)
    return since_then()


def stub_of(server, model):
    alive = (each for each in process_of(server).children() if each.status() != psutil.STATUS_ZOMBIE)
    return next(each for each in alive if f"/{model}/" in " ".join(each.cmdline()))


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def is_up(gateway, server):
    return gateway.metric("headway_replica_up", replica=server.grpc_address)


@pytest.fixture
def gateway(in_front_of, pair, request):
    with in_front_of(pair, {"limits": {"hang_timeout": getattr(request, "param", "10m")}}) as started:
        yield started


def test_requests_are_spread_and_the_limits_add_up(gateway, pair):
    assert gained(gateway, pair, 6) == [3, 3]
    assert gateway.metric("headway_in_flight_limit_rows", model="sleeper") == 16
    for server in pair:
        assert gateway.metric("headway_llm_kv_capacity_tokens", replica=server.grpc_address) > 0
    assert gateway.metric("headway_replicas_needed") == 1


def test_a_conversation_goes_to_the_replica_that_has_its_prefix(gateway):
    client, cached = gateway.openai(), []
    for turn in range(4):
        prompt = [5 + each % 90 for each in range(96 + 32 * turn)]
        cached.append(
            client.completions.create(
                model="chat", prompt=prompt, max_tokens=1
            ).usage.prompt_tokens_details.cached_tokens
        )
    assert cached == [0, 96, 128, 160]


def test_a_frozen_replica_loses_no_request_and_is_taken_back(gateway, pair, traffic):
    with traffic(gateway) as statuses, frozen(process_of(pair[0])):
        eventually(lambda: "is frozen" in gateway.log)
        assert not is_up(gateway, pair[0])
        assert gateway.request("/v2/health/ready").status == 200
        eventually(lambda: len(statuses) > 20)
    assert set(statuses) == {200}
    assert gateway.metric("headway_retries_total") > 0
    eventually(lambda: is_up(gateway, pair[0]))
    assert min(gained(gateway, pair, 4)) > 0


@pytest.mark.parametrize("gateway", ["3s"], indirect=True)
def test_a_model_that_hangs_behind_healthy_probes_is_left_out_until_it_answers(gateway, pair, tmp_path):
    def limit():
        return gateway.metric("headway_in_flight_limit_rows", model="holder")

    def ask():
        return gateway.request("/v2/models/holder/generate", {"path": str(tmp_path)}).status

    with ThreadPoolExecutor() as pool:
        pool.submit(
            fetch,
            f"http://{pair[1].http_address}/v2/models/holder/generate",
            {"path": str(tmp_path / "hold")},
        )
        eventually((tmp_path / "hold.began").exists)
        statuses, lessened = [ask() for _ in range(3)], limit()
        (tmp_path / "hold").touch()
    assert (statuses, lessened) == ([200] * 3, 2)
    assert f"holder on {pair[1].grpc_address} has answered nothing" in gateway.log
    eventually(lambda: ask() == 200 and limit() == 4)


def test_a_killed_replica_moves_waiting_requests_and_breaks_begun_streams_with_an_error(
    in_front_of, pair, start_replica, tmp_path
):
    def open_stream(gateway, tokens):
        body = {"model": "chat", "prompt": "a", "max_tokens": tokens, "ignore_eos": True, "stream": True}
        answer = urllib.request.urlopen(
            f"http://{gateway.http_address}/v1/completions", json.dumps(body).encode()
        )
        assert answer.readline().startswith(b"data: {")
        return answer

    with (
        start_replica() as doomed,
        in_front_of([doomed, pair[0]], {"limits": {"hang_timeout": "3s"}}) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        stub_of(doomed, "sleeper").kill()
        assert [gateway.request(*SLEEP).status for _ in range(4)] == [200] * 4
        held = pool.submit(gateway.request, "/v2/models/holder/generate", {"path": str(tmp_path / "hold")})
        eventually((tmp_path / "hold.began").exists)
        stub, triton = stub_of(doomed, "chat"), process_of(doomed)
        stream = open_stream(gateway, 4000)
        stub.suspend()
        triton.kill()
        stub.kill()
        eventually(lambda: not is_up(gateway, doomed))
        (tmp_path / "hold").touch()
        assert held.result().status == 200
        last = stream.read().strip().splitlines()[-1]
        assert "not available" in json.loads(last.removeprefix(b"data: "))["error"]["message"]
        assert open_stream(gateway, 3).read().strip().endswith(b"[DONE]")


def test_a_reserved_replica_serves_only_its_class_which_can_also_use_the_others(in_front_of, pair):
    reserved = {"reserved": [{"replicas": pair[1].grpc_address, "slas": "documents"}]}
    with in_front_of(pair, reserved) as gateway:
        assert gained(gateway, pair, 4) == [4, 0]
        assert gained(gateway, pair, 4, sla="documents") == [0, 4]
        with frozen(process_of(pair[1])):
            eventually(lambda: "is frozen" in gateway.log)
            assert gateway.request(*SLEEP, sla="documents").status == 200


def test_a_slow_model_is_not_left_out_for_a_replica_that_its_requests_may_not_use():
    fleet = Fleet([], GatewayFile())
    shared, reserved = fleet.replicas = [mock.Mock(pool=pool, hung={}) for pool in (0, 1)]
    assert not fleet.leave_out(shared, "m", "is slow")
    assert fleet.leave_out(reserved, "m", "is slow")


def test_a_model_may_be_unloaded_while_the_catalog_reads_another(pair, monkeypatch):
    async def check():
        fleet = Fleet([ReplicaAddress(Address.parse(pair[0].grpc_address))], GatewayFile())
        models = catalog.Catalog(fleet, load_gateway(None, []), None, frozenset({"holder", "sleeper"}))
        await fleet.start()
        monkeypatch.setattr(
            catalog,
            "read_codec_and_context",
            lambda *_: fleet.up[0].models.pop("sleeper") and (None, None, ""),
        )
        await models.refresh()
        await fleet.close()
        return models.names()

    assert asyncio.run(check()) == ["holder"]


def test_a_name_stands_for_whatever_it_resolves_to_and_a_failed_lookup_changes_nothing(pair, start_replica):
    answers = ["127.0.0.1"]

    async def resolve(host):
        assert host == "triton.test"
        if not answers:
            raise OSError("no answer")
        return answers

    async def check(ports):
        seed = ReplicaAddress(
            Address("triton.test", ports.grpc), f"http://triton.test:{ports.metrics}/metrics"
        )
        fleet = Fleet([seed], GatewayFile(), resolve)

        async def hosts_after(*found):
            answers[:] = found
            await fleet.start()
            return [each.address.host for each in fleet.up]

        assert await hosts_after("127.0.0.1", "127.0.0.2") == ["127.0.0.1", "127.0.0.2"]
        assert fleet.up[1].metrics_url == f"http://127.0.0.2:{ports.metrics}/metrics"
        assert await hosts_after() == ["127.0.0.1", "127.0.0.2"]
        assert await hosts_after("127.0.0.2") == ["127.0.0.2"]
        await fleet.close()

    with start_replica((), replace(pair[0].ports, host="127.0.0.2")) as twin:
        asyncio.run(check(twin.ports))
