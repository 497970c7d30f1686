import hashlib
import json
import os

import numpy as np
import openai
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import eventually, greedy, tensor
from tests.support.commands import assert_refused, headway

SLEEP = ("/v2/models/sleeper/generate", {"seconds": 0})
CONFIG = {
    "admin_key": "root-key",
    "tenants": {
        "acme": {"key": "sha256:" + hashlib.sha256(b"acme-key").hexdigest()},
        "batch": {"key": "batch-key", "slas": ["analytics"]},
        "rival": {"key": "rival-key"},
        "few": {"key": "few-key", "requests_per_minute": 2},
        "single": {"key": "single-key", "max_concurrent": 1},
        "terse": {"key": "terse-key", "tokens_per_minute": 60},
    },
}


@pytest.fixture(scope="module")
def keyed(in_front):
    with in_front(CONFIG) as started:
        yield started
    assert "-key" not in started.log


def test_a_key_is_needed_for_all_but_health(keyed):
    assert [keyed.request(*SLEEP, key=key).status for key in (None, "wrong", "acme-key")] == [401, 401, 200]
    assert [
        keyed.request(path).status for path in ("/v2/models/chat/config", "/v1/models", "/v2/health/ready")
    ] == [401, 401, 200]
    with pytest.raises(openai.AuthenticationError):
        keyed.openai("wrong").embeddings.create(model="embed", input="bus")
    with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
        keyed.grpc().infer("sleeper", [])
    assert (
        keyed.grpc().get_model_metadata("chat", headers={"authorization": "Bearer acme-key"}).name == "chat"
    )
    assert b"-key" not in keyed.request("/metrics").body


def test_an_earlier_turn_is_cached_for_its_own_tenant_alone(keyed):
    def ask(key, messages):
        answer = keyed.openai(key).chat.completions.create(
            model="chat", messages=messages, max_tokens=8, temperature=0
        )
        return answer.choices[0].message.content, answer.usage

    first = [{"role": "user", "content": "riders who come late wait for the next one " * 8}]
    text, usage = ask("acme-key", first)
    second = [*first, {"role": "assistant", "content": text}, {"role": "user", "content": "and then?"}]
    (own_text, own), (other_text, other) = ask("acme-key", second), ask("rival-key", second)
    assert usage.prompt_tokens_details.cached_tokens == other.prompt_tokens_details.cached_tokens == 0
    assert usage.prompt_tokens - 16 < own.prompt_tokens_details.cached_tokens < own.prompt_tokens
    assert own_text == other_text


def test_a_sweep_drives_an_openai_url_with_its_key(keyed, tmp_path):
    (tmp_path / "loose.yaml").write_text("ttft: 60s\n")
    command = ["sweep", "--url", f"http://{keyed.http_address}/v1", "--model", "chat", "--sla", "loose.yaml"]
    command += ["--rate", 5, "--concurrency", 2, "--duration", "1s", "--json"]
    result = headway(*command, "--key-variable", "KEY", cwd=tmp_path, env=os.environ | {"KEY": "acme-key"})
    assert result.returncode == 0, result.stderr
    by_rate, by_callers = json.loads(result.stdout)["points"]
    assert (by_rate["requests"], by_rate["attainment"]) == (5, 1) and by_callers["latencies_ms"][
        "tpot_p50"
    ] > 0
    assert_refused(headway(*command, cwd=tmp_path), 1, "HTTP 401")


def test_a_tenant_keeps_to_its_classes(keyed):
    assert keyed.request(*SLEEP, key="batch-key", sla="chat").status == 403
    assert keyed.request(SLEEP[0], {"seconds": 0, "priority": 1}, key="batch-key").status == 403
    assert keyed.request(*SLEEP, key="batch-key").status == 200
    labels = {"model": "sleeper", "tenant": "batch", "sla": "analytics", "outcome": "ok"}
    assert keyed.metric("headway_requests_total", **labels) == 1


def test_administration_needs_the_admin_key(keyed):
    calls = [
        ("/v2/repository/models/spare/load", {}),
        ("/v2/systemsharedmemory/unregister", {}),
        ("/v2/logging", None),
        ("/headway/cache/clear", {}),
    ]
    for call in calls:
        assert [keyed.request(*call, key=key).status for key in (None, "acme-key", "root-key")] == [
            401,
            403,
            200,
        ]
    as_tenant = {"headers": {"authorization": "Bearer acme-key"}}
    shared = tensor("INT32", np.zeros((1, 2), np.int32))
    shared.set_shared_memory("theirs", 8)
    client = keyed.grpc()
    for call in (
        lambda: client.unload_model("spare", **as_tenant),
        lambda: client.get_trace_settings(**as_tenant),
        lambda: client.infer("echo", [shared], **as_tenant),
    ):
        with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
            call()


def test_refused_requests_spend_no_quota(keyed):
    assert keyed.request(SLEEP[0], {"seconds": "x"}, key="few-key").status == 400
    assert keyed.request("/v2/models/embed/generate", {"text": ""}, key="few-key").status == 400
    answers = [keyed.request(*SLEEP, key="few-key") for _ in range(3)]
    assert [answer.status for answer in answers] == [200, 200, 429]
    assert (
        "requests_per_minute" in answers[2].json()["error"]
        and 0 < int(answers[2].headers["retry-after"]) <= 30
    )


def test_tokens_are_counted_as_used(keyed):
    def complete(**sampling):
        return keyed.request(
            "/v1/completions", {"model": "chat", "prompt": [5, 6]} | sampling, key="terse-key"
        ).status

    assert [complete(**greedy(100)), complete(**greedy(50)), complete(**greedy(50))] == [413, 200, 429]
    assert [
        keyed.metric("headway_tokens_total", tenant="terse", kind=kind) for kind in ("prompt", "output")
    ] == [2, 50]


def test_a_slot_comes_back_after_a_deadline_or_a_failure(keyed, holds):
    path, held = holds.occupy(keyed, key="single-key")
    assert keyed.request(*SLEEP, key="single-key").status == 429
    path.touch()
    assert held.result().status == 200
    assert holds.send(keyed, holds.path(), key="single-key", x_headway_timeout_ms=100).result().status == 504
    assert keyed.request(SLEEP[0], {"seconds": -1}, key="single-key").status == 500
    assert keyed.request(*SLEEP, key="single-key").status == 200
    eventually(lambda: keyed.metric("headway_in_flight_rows") == 0)


def test_a_sequence_belongs_to_the_tenant_that_began_it(keyed):
    def step(key, **flags):
        return keyed.request(
            "/v2/models/stateful/generate", {"seconds": 0, "sequence_id": 77} | flags, key=key
        ).status

    assert [
        step("acme-key", sequence_start=True),
        step("batch-key"),
        step("acme-key", sequence_end=True),
    ] == [200, 403, 200]
    assert step("batch-key", sequence_start=True, sequence_end=True) == 200
