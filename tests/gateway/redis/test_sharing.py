"""Two gateways, a real Redis or Valkey, and settings that are read again."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from control_plane.gateway.redis.quotas import Lease, SharedQuotas
from control_plane.gateway.redis.store import SharedStore
from control_plane.scheduling.admission.quota import Exceeded
from tests.support.clients import eventually
from tests.support.commands import headway
from tests.support.programs import redis_server

TENANTS = {
    "few": {"key": "few", "requests_per_minute": 4},
    "wordy": {"key": "wordy", "tokens_per_minute": 100},
    "single": {"key": "single", "max_concurrent": 1},
    "outage": {"key": "outage", "requests_per_minute": 2},
    "free": {"key": "free"},
}


def sleep(gateway, key, seconds=0.0, **headers):
    return gateway.request("/v2/models/sleeper/generate", {"seconds": seconds}, key=key, **headers)


@pytest.fixture(scope="module")
def replica(start_replica):
    with start_replica() as started:
        yield started


@contextmanager
def two_gateways(in_front_of, replica, url_options=""):
    config = {"tenants": TENANTS, "admin_key": "admin", "cache": {"max_size": "2kB"}}
    config["models"] = {"holder": {"cache": False}}
    with redis_server() as redis, ExitStack() as stack:
        url = redis.url + url_options

        def start():
            return stack.enter_context(in_front_of([replica], config | {"redis": url}))

        yield SimpleNamespace(one=start(), other=start(), start=start, redis=redis, url=url)


@pytest.fixture(scope="module")
def shared(in_front_of, replica):
    """They wait for Redis, so that a slow machine is no outage."""
    with two_gateways(in_front_of, replica, "?socket_timeout=600&socket_connect_timeout=600") as started:
        yield started


def test_requests_and_tokens_are_counted_across_gateways(shared):
    answers = [sleep(each, "few") for each in (shared.one, shared.other) * 3]
    assert [each.status for each in answers] == [200] * 4 + [429] * 2
    assert 1 <= int(answers[-1].headers["retry-after"]) <= 15
    body = {"model": "chat", "prompt": [5] * 10, "max_tokens": 60, "ignore_eos": True}
    assert shared.one.request("/v1/completions", body, key="wordy").status == 200
    assert b"tokens_per_minute" in shared.other.request("/v1/completions", body, key="wordy").body
    assert shared.other.request("/v1/completions", body | {"max_tokens": 200}, key="wordy").status == 413


def test_a_dead_gateways_lease_expires(shared, tmp_path):
    doomed = shared.start()
    with ThreadPoolExecutor() as pool:
        pool.submit(
            doomed.request, "/v2/models/holder/generate", {"path": str(tmp_path / "hold")}, key="single"
        )
        eventually((tmp_path / "hold.began").exists)
        assert b"max_concurrent" in sleep(shared.one, "single").body
        doomed.process.kill()
    eventually(lambda: sleep(shared.one, "single").status == 200)
    assert [sleep(shared.one, "single").status for _ in range(5)] == [200] * 5


def test_a_renewal_gives_no_place_to_a_request_that_is_being_refused(shared):
    async def check():
        await (store := SharedStore(shared.url)).connect()
        quotas = SharedQuotas(store)
        tenant = SimpleNamespace(name="racing", quota=SimpleNamespace(limits=(0, 0, 1)))
        running = await quotas.take(tenant, 1)
        refused = asyncio.create_task(quotas.take(tenant, 1))
        await asyncio.sleep(0)
        quotas.renew()
        assert isinstance(await refused, Exceeded)
        running.end(1)
        assert isinstance(await quotas.take(tenant, 1), Lease)
        await store.close()

    asyncio.run(check())


def test_the_cache_its_size_and_its_clearing_are_shared(shared):
    def source(gateway, seconds=1e-6):
        return sleep(gateway, "free", seconds).headers["x-headway-cache"]

    first = sleep(shared.one, "free", 1e-6)
    assert source(shared.one) == "hit"
    second = sleep(shared.other, "free", 1e-6)
    assert (second.headers["x-headway-cache"], second.body) == ("hit", first.body)
    assert shared.other.request("/headway/cache/clear", {"tenant": "free"}, key="admin").json() == {
        "cleared": 1
    }
    assert source(shared.one) == "miss"
    assert {source(shared.one, each * 1e-6) for each in range(2, 40)} == {"miss"}
    assert (source(shared.one, 39e-6), source(shared.other)) == ("hit", "miss")


def test_what_one_gateway_applies_another_can_roll_back(shared, root):
    def ask(gateway, *arguments):
        environment = os.environ | {"HEADWAY_ADMIN_KEY": "admin"}
        return headway(
            *arguments, "--model=holder", "--server", gateway.grpc_address, "--json", env=environment
        )

    assert "HEADWAY_ADMIN_KEY" in headway("status", "--server", shared.one.grpc_address).stderr
    assert (
        ask(shared.one, "apply", "--file", root / "holder/config.pbtxt", "--probation=0.1s").returncode == 0
    )
    assert json.loads(ask(shared.other, "rollback").stdout)["outcome"] == "restored"


def test_without_redis_they_go_on_alone_and_say_so_and_a_missed_clear_is_made_later(in_front_of, replica):
    with two_gateways(in_front_of, replica) as shared:
        one, other, redis = shared.one, shared.other, shared.redis.program()
        eventually(lambda: sleep(other, "free").headers["x-headway-cache"] == "hit")
        redis.suspend()
        eventually(lambda: not one.metric("headway_redis_up") and "goes on with its own limits" in one.log)
        assert [sleep(one, "outage").status for _ in range(3)] == [200, 200, 429]
        one.request("/headway/cache/clear", {}, key="admin")
        redis.resume()
        eventually(lambda: one.metric("headway_redis_up") and other.metric("headway_redis_up"))
        # Its commands run in order, so this one returns after the clear that it owed.
        one.request("/headway/cache/clear", {"tenant": "few"}, key="admin")
        assert sleep(other, "free").headers["x-headway-cache"] == "miss"


def test_settings_are_read_again_and_a_bad_file_changes_nothing(in_front_of, replica):
    config = {"tenants": {"old": {"key": "old", "requests_per_minute": 2}}}
    with in_front_of([replica], config) as gateway:
        for text, words in (
            ("tenants: {old: {kye: x}}", "did you mean 'key'"),
            ("cache: {}", "lost its keys"),
            ("slas: [~nobody-here/gold.yaml]", "gold.yaml: cannot be read"),
            ('slas: ["a\\0.yaml"]', "holds a NUL"),
        ):
            gateway.write_settings(text)
            eventually(lambda words=words: words in gateway.log)
            assert gateway.metric("headway_settings_valid") == 0
            assert sleep(gateway, None).status == 401
        assert [sleep(gateway, "old").status for _ in range(3)] == [200, 200, 429]
        tenants = {"old": {"key": "turned", "requests_per_minute": 3}, "new": {"key": "new"}}
        gateway.write_settings(json.dumps({"tenants": tenants, "models": {"sleeper": {"max_in_flight": 3}}}))
        eventually(lambda: "have been read again" in gateway.log)
        assert [sleep(gateway, key).status for key in ("old", "new", "turned", "turned")] == [
            401,
            200,
            200,
            429,
        ]
        assert gateway.metric("headway_in_flight_limit_rows", model="sleeper") == 3
