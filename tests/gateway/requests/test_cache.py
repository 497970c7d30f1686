import numpy as np
import pytest

from control_plane.gateway.requests.cache import Cache, CacheKey
from control_plane.gateway.requests.execution import Execution
from control_plane.gateway.requests.request import Source
from control_plane.spec.gateway import CacheSettings
from tests.support.clients import eventually, greedy, tensor

CONFIG = {
    "admin_key": "root",
    "tenants": {"a": {"key": "a"}, "b": {"key": "b"}},
    "cache": {"ttl": "1h"},
    "models": {"echo": {"cache": False}},
}


@pytest.fixture(scope="module")
def cached(in_front):
    with in_front(CONFIG) as started:
        yield started


def origin(gateway, model, body, key="a", **headers):
    answer = gateway.request(f"/v2/models/{model}/generate", body, key=key, **headers)
    assert answer.status == 200, answer.body
    return answer.headers["x-headway-cache"]


def test_the_key_covers_the_tenant_and_all_that_affects_the_answer(cached):
    body = {"seconds": [0, 0]}
    assert [origin(cached, "sleeper", body) for _ in range(2)] == ["miss", "hit"]
    assert origin(cached, "sleeper", body | {"priority": 3}) == "hit"
    assert origin(cached, "sleeper", body, key="b") == "miss"
    assert origin(cached, "spare", body) == "miss"
    assert origin(cached, "sleeper", body | {"style": "loud"}) == "miss"
    assert origin(cached, "sleeper", body, cache_control="no-cache") == "miss"


def test_a_hit_skips_triton_and_bears_its_own_id(cached):
    inputs, headers = [tensor("seconds", np.zeros((1, 5), np.float32))], {"authorization": "Bearer a"}
    first, second = (
        cached.grpc().infer("sleeper", inputs, request_id=name, headers=headers) for name in "xy"
    )
    assert first.as_numpy("turn").tolist() == second.as_numpy("turn").tolist()
    assert (first.get_response().id, second.get_response().id) == ("x", "y")


def test_only_deterministic_requests_are_cached(cached):
    sequence = {"seconds": 0, "sequence_id": 5, "sequence_start": True, "sequence_end": True}
    for model, body, again in [
        ("chat", {"text_input": "the"} | greedy(4), "hit"),
        ("chat", {"text_input": "the", "temperature": 0.7}, "miss"),
        ("echo", {"INT32": 1}, "miss"),
        ("stateful", sequence, "miss"),
    ]:
        assert [origin(cached, model, body) for _ in range(2)] == ["miss", again]
    create = cached.openai("a").completions.with_raw_response.create
    whole = create(model="chat", prompt="a map", temperature=0)
    streamed = create(model="chat", prompt="a map", temperature=0, stream=True)
    assert streamed.headers["x-headway-cache"] == "hit"
    assert "".join(chunk.choices[0].text for chunk in streamed.parse()) == whole.parse().choices[0].text


def test_the_admin_clears_by_model_or_tenant_and_a_reload_clears_too(cached):
    def origins():
        return [
            origin(cached, model, {"seconds": [0] * 3}, key) for model in ("sleeper", "spare") for key in "ab"
        ]

    origins()
    assert cached.request("/headway/cache/clear", {"tenant": "b"}, key="root").json()["cleared"] >= 2
    assert origins() == ["hit", "miss", "hit", "miss"]
    cached.request("/headway/cache/clear?model=sleeper", b"", key="root")
    assert origins() == ["miss", "miss", "hit", "hit"]
    cached.request("/v2/repository/models/spare/load", {}, key="root")
    assert origins() == ["hit", "hit", "miss", "miss"]
    assert [origin(cached, "embed", {"text": "bus"}) for _ in range(2)] == ["miss", "hit"]
    cached.request("/v2/repository/models/embed_encoder/load", {}, key="root")
    assert origin(cached, "embed", {"text": "bus"}) == "miss"


def test_identical_requests_share_one_execution_that_outlives_the_first_caller(cached, holds):
    path = holds.path()
    inputs = [tensor("path", np.array([str(path)], object))]
    first = cached.grpc().async_infer(
        "holder", inputs, lambda result, error: None, headers={"authorization": "Bearer a"}
    )
    eventually(path.with_suffix(".began").exists)
    others = [holds.send(cached, path, key="a") for _ in range(2)]
    eventually(lambda: cached.metric("headway_open_requests") == 3)
    first.cancel()
    eventually(lambda: cached.metric("headway_open_requests") == 2)
    path.touch()
    answers = [each.result() for each in others]
    assert [answer.headers["x-headway-cache"] for answer in answers] == ["shared", "shared"]
    assert answers[0].json() == answers[1].json() and not path.with_suffix(".cancelled").exists()


def test_entries_expire_and_the_least_recently_used_make_room():
    cache = Cache(CacheSettings(ttl="10s", max_size="2.5KB"))
    keys = [CacheKey("a", "m", 0, "", bytes([number])) for number in range(3)]

    def store(key, now):
        cache.begin(key, flight := Execution(Source("m"), "chat", history_bytes=99))
        cache.end(key, flight, True, now)

    store(keys[0], 0)
    store(keys[1], 0)
    assert cache.find(keys[0], now=1)
    store(keys[2], 2)
    assert [bool(cache.find(key, now=9)) for key in keys] == [True, False, True]
    assert [bool(cache.find(key, now=11)) for key in keys] == [False, False, True]


def test_a_request_joins_only_one_of_its_own_class():
    cache, key = Cache(CacheSettings()), CacheKey("a", "m", 0, "", b"")
    cache.begin(key, Execution(Source("m"), "chat", history_bytes=99))
    assert [bool(cache.find_in_flight(key, sla)) for sla in ("chat", "analytics")] == [True, False]
