"""What is sent to an OpenAI-compatible server, and what is made of its odder answers."""

import json
import time
from email.utils import formatdate

import pytest

from tests.support.clients import eventually
from tests.support.gateway import serving
from tests.support.scripted import events, says_hello, scripted_server

CHAT = "/v1/chat/completions"
ASK = {"model": "far", "messages": [{"role": "user", "content": "hi"}]}
LONG = {"model": "chat_short", "messages": [{"role": "user", "content": "bus " * 99}], "max_tokens": 7}


@pytest.fixture(scope="module")
def vllm_like(tmp_path_factory):
    with (
        scripted_server(maker="vllm", slots=8) as server,
        serving(tmp_path_factory.mktemp("gateway"), "--url", server.url) as gateway,
    ):
        yield server, gateway


@pytest.fixture
def far(vllm_like):
    vllm_like[0].answer, vllm_like[0].pages = says_hello, {"/health": (200, b"")}
    eventually(lambda: vllm_like[1].metric("headway_replica_up"))
    return vllm_like


def error(status, code, message="no"):
    return status, {"error": {"message": message, "code": code}}


@pytest.mark.parametrize("image_bytes", [3000, 600_000])
def test_a_body_goes_whole_but_for_its_priority_and_hints(far, image_bytes):
    server, gateway = far
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * image_bytes}}
    schema = {"z": {"type": "number"}, "a": {"const": 2**70}}
    body = ASK | {"messages": [{"role": "tool", "content": [image], "odd": "é\ud800"}], "tools": [schema]}
    body |= {"never_heard_of": {"x": [0.1, None]}, "max_tokens": 9, "reasoning_effort": "low"}
    cheating = {"priority": -9, "vllm_xargs": {"headway_priority": 1, "headway_tpot_us": 1, "theirs": 5}}
    assert gateway.request(CHAT, body | cheating, key="secret", sla="analytics").status == 200
    extras = (seen := server.seen[-1]).pop("vllm_xargs")
    assert seen == body | {"priority": 2} and list(seen["tools"][0]) == ["z", "a"]
    assert extras.items() >= {"theirs": 5, "headway_priority": 3, "headway_tpot_us": 2_000_000}.items()
    assert "authorization" not in server.headers[-1]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_stream_comes_back_byte_for_byte(far, line_end):
    server, gateway = far
    thought = {"choices": [{"delta": {"reasoning": "hm"}, "novel": 1}]}
    stream = (b": ping\n\nevent: x\n" + events(thought, thought, b"[DONE]")).replace(b"\n", line_end)
    server.answer = lambda *_: (200, stream)
    assert gateway.request(CHAT, ASK | {"stream": True}).body == stream


def test_an_error_in_a_stream_has_its_own_status_until_a_token_has_been_sent(far):
    server, gateway = far
    role, token = (
        {"choices": [{"delta": delta}]} for delta in ({"role": "assistant", "content": ""}, {"content": "a"})
    )
    failure = error(422, 422)[1]
    server.answer = lambda *_: (200, events(role, failure))
    answer = gateway.request(CHAT, ASK | {"stream": True})
    assert (answer.status, answer.json()) == (422, failure)
    server.answer = lambda *_: (200, events(role, token, failure))
    *sent, last, _ = gateway.request(CHAT, ASK | {"stream": True}).body.split(b"\n\n")
    assert (len(sent), json.loads(last[5:])) == (2, failure)


def test_a_failure_keeps_its_body_unless_the_engine_is_dead(far):
    server, gateway = far
    server.answer = lambda *_: (
        *error(429, "slow_down"),
        {"retry-after": formatdate(time.time() + 5000, usegmt=True)},
    )
    answer = gateway.request(CHAT, ASK)
    assert (answer.status, answer.json()) == error(429, "slow_down") and int(
        answer.headers["retry-after"]
    ) > 1000
    server.answer = lambda *_: error(500, "bug")
    assert (answer := gateway.request(CHAT, ASK)).status == 500 and answer.json()["error"]["code"] == "bug"
    server.pages["/health"] = 503, b""
    assert gateway.request(CHAT, ASK).status == 503


def test_a_field_that_the_gateway_added_is_given_up_when_it_is_refused(tmp_path):
    def picky(route, body):
        if "priority" in body or "bad" in body:
            return error(
                400, 400, f"this is wrong: {json.dumps(body)}" if "bad" in body else "no priority here"
            )
        return says_hello(route, body)

    with scripted_server(picky, maker="vllm") as server, serving(tmp_path, "--url", server.url) as gateway:
        assert gateway.request(CHAT, ASK | {"bad": 1, "stream": True}).status == 400
        for _ in range(2):
            assert gateway.request(CHAT, ASK | {"stream": True}, sla="analytics").status == 200
    assert [("priority" in body, "stream_options" in body) for body in server.seen[2:]] == [
        (True, True),
        (False, True),
        (False, True),
    ]
    assert not any("vllm_xargs" in body for body in server.seen)


def test_the_limit_follows_what_vllm_says_that_it_runs(tmp_path):
    with scripted_server(maker="vllm") as server, serving(tmp_path, "--url", server.url) as gateway:
        assert gateway.metric("headway_in_flight_limit_rows") == 258
        server.pages["/metrics"] = (
            200,
            b'vllm:num_requests_running{e="0"} 24\nvllm:num_requests_waiting{e="0"} 90\n',
        )
        eventually(lambda: gateway.metric("headway_in_flight_limit_rows") == 26)


def test_hosted_fallbacks(in_front):
    def reasoning_model(route, body):
        if "max_tokens" in body:
            return error(400, "unsupported_parameter", "Use 'max_completion_tokens' instead of 'max_tokens'.")
        return says_hello(route, body)

    with (
        scripted_server(lambda *_: error(400, "unknown_parameter")) as first,
        scripted_server(reasoning_model) as second,
    ):
        chain = [{"url": server.url, "model": "hosted", "key": "sk-secret"} for server in (first, second)]
        with in_front({"models": {"chat_short": {"fallback": chain}}}) as gateway:
            for _ in range(2):
                assert gateway.request(CHAT, LONG).json()["choices"][0]["message"]["content"] == "hello"
            assert [body.get("max_completion_tokens") for body in second.seen] == [None, 7, 7]

            first.answer = lambda *_: error(400, "context_length_exceeded")
            second.answer = lambda *_: (*error(429, "rate", "sk-secret is too fast"), {"retry-after": "17"})
            answer = gateway.request(CHAT, LONG)
            assert (answer.status, answer.headers["retry-after"]) == (
                429,
                "17",
            ) and b"secret" not in answer.body
            second.answer = first.answer
            assert gateway.request(CHAT, LONG).json()["error"]["code"] == "context_length_exceeded"
