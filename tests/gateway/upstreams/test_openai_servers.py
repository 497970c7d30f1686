"""llama.cpp's server as a replica."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.clients import eventually, greedy
from tests.support.commands import assert_refused, headway
from tests.support.gateway import fetch, serving
from tests.support.llama_cpp import MODEL, SLOTS, llama_server
from tests.support.programs import redis_server

ASK = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "the bus"}],
    "temperature": 0,
    "max_tokens": 5,
}
# On a server whose context allows it, this outlasts any test.
ENDLESS = {"model": MODEL, "prompt": "time", "max_tokens": 100_000, "temperature": 0}
LONG_CONTEXT = {"context_tokens": 131_072}


@pytest.fixture(scope="module")
def llama(tiny_gguf):
    # Without its prompt cache, it computes a second request just as it did the first.
    with llama_server(tiny_gguf, "--no-cache-prompt", key="their-key") as server:
        yield server


@pytest.fixture(scope="module")
def embedder(tiny_gguf):
    with llama_server(tiny_gguf, "--embeddings", "--pooling", "mean", name="vectors") as server:
        yield server


@pytest.fixture(scope="module")
def front(llama, embedder, tmp_path_factory):
    config = {"upstreams": [{"url": llama.url, "key": "their-key"}]}
    bare_url = embedder.url.removesuffix("/v1").replace("127.0.0.1", "localhost")
    with serving(tmp_path_factory.mktemp("gateway"), "--url", bare_url, config=config) as started:
        yield started


def busy_slots(server):
    return sum(slot["is_processing"] for slot in server.request("/slots").json())


def test_the_sdk_gets_what_it_would_get_from_the_server(llama, embedder, front):
    def answers(client, vectors):
        schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["oslo", "lima"]}}}
        whole = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2)
        formed = client.chat.completions.create(**ASK | {"max_tokens": 40}, response_format=schema)
        plain = client.chat.completions.create(**ASK, stream=True)
        counted = client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": True})
        streams = [[(chunk.choices, chunk.usage) for chunk in stream] for stream in (plain, counted)]
        text = client.completions.create(model=MODEL, prompt="time", max_tokens=3, temperature=0).choices
        events = client.responses.create(
            model=MODEL, input="time", max_output_tokens=3, temperature=0, stream=True
        )
        rows = vectors.embeddings.create(model="vectors", input=["time", "year day"])
        return whole.choices, whole.usage, formed.choices, streams, text, [e.type for e in events], rows.data

    direct = answers(llama.openai, embedder.openai)
    assert answers(front.openai(), front.openai()) == direct
    assert len(direct[0][0].logprobs.content) == 5 and json.loads(direct[2][0].message.content) in (
        "oslo",
        "lima",
    )


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "wrong", [{"messages": 5}, {"messages": [{"role": "user", "content": "day " * 5000}]}]
)
def test_its_errors_keep_their_status_and_body(llama, front, wrong, streams):
    direct, relayed = (
        one.request("/v1/chat/completions", ASK | wrong | {"stream": streams}) for one in (llama, front)
    )
    assert (relayed.status, relayed.json()) == (400, direct.json())


def test_the_gateway_learns_its_models_slots_and_metrics(front):
    assert {model.id for model in front.openai().models.list()} == {MODEL, "vectors"}
    assert front.request(f"/v1/models/{MODEL}").json()["id"] == MODEL
    assert front.metric("headway_in_flight_limit_rows", model=MODEL) == SLOTS + 2
    assert [
        front.request(path).status
        for path in ("/health", "/v2/models/vectors/ready", "/v2/models/x/ready", "/v2")
    ] == [200, 200, 400, 501]
    assert (
        "llamacpp:requests_processing{"
        in fetch(f"http://127.0.0.1:{front.ports.metrics}/metrics").body.decode()
    )
    with pytest.raises(openai.NotFoundError, match=f"did you mean '{MODEL}'"):
        front.openai().chat.completions.create(**ASK | {"model": "acme/tony"})
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        front.openai().responses.create(model=MODEL, input="a", previous_response_id="resp_1")
    assert len(front.request("/v2/models/vectors/generate", {"text": "time"}).json()["embedding"]) == 64
    assert not (front.folder / "model_repository").exists()


def test_tenants_are_charged_the_servers_count_and_their_traffic_is_recorded(llama, tmp_path):
    config = {"upstreams": [{"url": llama.url, "key": "their-key"}], "record_trace": "trace.csv"}
    config |= {"tenants": {"a": {"key": "a"}, "b": {"key": "b", "tokens_per_minute": 3}}}
    usage = llama.openai.chat.completions.create(**ASK).usage
    with serving(tmp_path, "--workers=2", config=config) as gateway:
        chunks = list(gateway.openai("a").chat.completions.create(**ASK, stream=True))
        assert not any(chunk.usage for chunk in chunks)
        gateway.openai("a").chat.completions.create(**ASK)
        for kind, tokens in (("prompt", usage.prompt_tokens), ("output", 5)):
            eventually(lambda: gateway.metric("headway_tokens_total", tenant="a", kind=kind) == 2 * tokens)  # noqa: B023
        assert [
            gateway.request("/v1/chat/completions", ASK, key=key).status for key in ("b", "their-key")
        ] == [413, 401]
        eventually(lambda: (tmp_path / "trace.csv").read_text().count(f",{usage.prompt_tokens},5,ok") == 2)


def test_greedy_answers_are_cached_in_each_form_for_all_gateways(llama, tmp_path):
    with redis_server() as redis:
        config = {"upstreams": [{"url": llama.url, "key": "their-key"}], "cache": True, "redis": redis.url}
        with serving(tmp_path, config=config) as gateway:
            for body in (
                ASK,
                ASK | {"stream": True},
                ASK | {"stream": True, "stream_options": {"include_usage": True}},
            ):
                first, again = (gateway.request("/v1/chat/completions", body) for _ in range(2))
                assert [one.headers["x-headway-cache"] for one in (first, again)] == ["miss", "hit"]
                assert first.body == again.body
            sampled = [gateway.request("/v1/chat/completions", ASK | {"temperature": 1}) for _ in range(2)]
            assert sampled[1].headers["x-headway-cache"] == "miss"


def test_a_client_that_leaves_frees_its_slot_and_a_killed_server_loses_only_what_had_begun(
    tiny_gguf, tmp_path
):
    with (
        llama_server(tiny_gguf, **LONG_CONTEXT) as doomed,
        serving(tmp_path, "--url", doomed.url) as gateway,
    ):
        for streams in (True, False):
            with gateway.begin("/v1/completions", ENDLESS | {"stream": streams}):
                eventually(lambda: busy_slots(doomed))
            # llama.cpp looks for a client that has left only after a second in which it has answered nobody.
            eventually(lambda: time.sleep(3) or not busy_slots(doomed))
        with llama_server(tiny_gguf) as spare, ThreadPoolExecutor(8) as pool:
            (folder := tmp_path / "both").mkdir()
            # Its slots are taken behind the gateway's back, so what it is sent only waits there.
            holders = [doomed.openai.completions.create(**ENDLESS, stream=True) for _ in range(SLOTS)]
            with serving(folder, "--url", f"{doomed.url},{spare.url}") as both:
                sent = [
                    pool.submit(both.request, "/v1/chat/completions", ASK | {"stream": n % 2 > 0})
                    for n in range(8)
                ]
                eventually(lambda: b"llamacpp:requests_deferred 0" not in doomed.request("/metrics").body)
                doomed.kill()
                assert [answer.result().status for answer in sent] == [200] * 8
                assert both.metric("headway_retries_total") and len(holders) == SLOTS
        assert gateway.request("/v1/chat/completions", ASK).status == 503
        with llama_server(tiny_gguf, port=doomed.port, **LONG_CONTEXT) as again:
            eventually(lambda: gateway.metric("headway_replica_up") == 1)
            stream = gateway.openai().completions.create(**ENDLESS, stream=True)
            next(stream)
            again.kill()
            with pytest.raises(openai.APIError, match="no usable answer"):
                list(stream)


def test_it_stands_beside_triton_and_each_is_the_others_fallback(tiny_gguf, in_front):
    long = {"messages": [{"role": "user", "content": "time " * 300}], "temperature": 0, "max_tokens": 4}
    models = {"chat_short": {"fallback": ["wide"]}, "narrow": {"fallback": ["chat"]}}
    with (
        llama_server(tiny_gguf, name="wide") as wide,
        llama_server(tiny_gguf, name="narrow", context_tokens=256) as narrow,
        in_front({"models": models}, "--url", wide.url, "--url", narrow.url) as gateway,
    ):
        create = gateway.openai().chat.completions.create
        for asked, answering in (("chat_short", "wide"), ("narrow", "chat")):
            text = create(model=answering, **long).choices[0].message.content
            whole, chunks = create(model=asked, **long), create(model=asked, **long, stream=True)
            assert (whole.model, whole.choices[0].message.content) == (answering, text)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        body = {"text_input": "time", "exclude_input_in_output": True} | greedy(3)
        direct = wide.openai.completions.create(model="wide", prompt="time", max_tokens=3, temperature=0)
        assert (
            gateway.request("/v2/models/wide/generate", body).json()["text_output"] == direct.choices[0].text
        )
        assert gateway.request("/v2/models/chat/config").status == 200
        assert gateway.openai().responses.create(model="chat", input="a", max_output_tokens=1).model == "chat"
        assert_refused(
            headway("apply", "--model=wide", "--version=1", f"--server={gateway.grpc_address}"),
            1,
            "from Triton",
        )


def test_a_wrong_key_or_url_is_named(llama, tmp_path):
    with serving(tmp_path, "--url", llama.url) as gateway:
        assert "refuses the gateway's key" in gateway.log
        assert gateway.request("/health").status == 503
    for url in (
        "localhost:8000",
        "http://a:b@localhost/v1",
        "http://localhost:99999/v1",
        "http://localhost/v1?x",
    ):
        assert_refused(headway("serve", "--url", url, cwd=tmp_path), 2, "--url", "should be a URL")
