"""The URL of these fallbacks is a second gateway, which speaks OpenAI's protocol."""

import openai
import pytest

from tests.support.clients import greedy
from tests.support.gateway import serving
from tests.support.programs import reserved_port

LONG = "the bus waits " * 40


def test_a_request_moves_on_for_context_or_cost_but_not_for_a_models_own_error(in_front):
    models = {
        "chat_short": {"fallback": ["absent", "chat"]},
        "sleeper": {"route": "cost", "cost": 2, "fallback": [{"model": "spare", "cost": 1}]},
    }
    with in_front({"models": models}) as gateway:
        create = gateway.openai().completions.with_raw_response.create
        short, long = (
            create(model="chat_short", prompt=prompt, temperature=0, max_tokens=3) for prompt in ("the", LONG)
        )
        assert [each.headers["x-headway-model"] for each in (short, long)] == ["chat_short", "chat"]
        assert long.parse().model == "chat"
        with pytest.raises(openai.BadRequestError, match="holds 64 tokens"):
            create(model="chat_short", prompt=LONG * 100)
        assert gateway.request("/v2/models/sleeper/generate", {"seconds": 0}).json()["model_name"] == "spare"
        assert gateway.request("/v2/models/sleeper/generate", {"seconds": -1}).status == 500
        assert gateway.metric("headway_fallbacks_total") == 2


def test_a_url_stands_in_for_both_protocols(in_front, reference, own_repository, tmp_path):
    # It has a Triton of its own, since to kill it in mid-stream can crash Triton 2.51.
    config = {"tenants": {"us": {"key": "far-key"}}}
    with serving(tmp_path, "--repository", own_repository.root, config=config) as far:
        url = f"http://{far.http_address}/v1"
        dead = {"url": f"http://127.0.0.1:{reserved_port()}/v1", "model": "dead", "cost": 0}
        models = {
            "chat_short": {"fallback": [dead, {"url": url, "model": "chat", "key": "far-key"}]},
            "embed": {
                "route": "cost",
                "cost": 1,
                "fallback": [{"url": url, "model": "embed", "key": "far-key", "cost": 0}],
            },
        }
        with in_front({"models": models}) as near:
            options = {"messages": [{"role": "user", "content": LONG}], "temperature": 0, "max_tokens": 9}
            direct = far.openai("far-key").chat.completions.create(model="chat", **options)
            relayed = near.openai().chat.completions.create(model="chat_short", **options)
            assert (relayed.model, relayed.choices, relayed.usage) == ("chat", direct.choices, direct.usage)

            body = {"text_input": LONG, "exclude_input_in_output": True} | greedy(9)
            answer = near.request("/v2/models/chat_short/generate", body).json()
            assert (answer["model_name"], answer["text_output"]) == (
                "chat",
                reference.text(reference.greedy(LONG, 9)),
            )

            assert near.request("/v2/models/embed/generate", {"text": "bus"}).json()["embedding"]
            assert far.metric("headway_requests_total", model="embed", outcome="ok") == 1

            chunks = near.openai().completions.create(
                model="chat_short", prompt=LONG, max_tokens=3000, stream=True, extra_body={"ignore_eos": True}
            )
            next(chunks)
            far.process.kill()
            with pytest.raises(openai.APIError, match="no usable answer"):
                list(chunks)


def test_a_shedding_model_passes_requests_to_its_fallback(in_front, holds):
    models = {"holder": {"max_in_flight": 1, "fallback": ["spare_holder"]}}
    with in_front({"limits": {"queue_requests": 1}, "models": models}) as gateway:
        path, held = holds.occupy(gateway)
        queued = holds.queue(gateway)
        answer = holds.send(gateway, holds.path(released=True)).result()
        assert (answer.status, answer.headers["x-headway-model"]) == (200, "spare_holder")
        path.touch()
        assert [sent.result().headers["x-headway-model"] for sent in (held, queued)] == ["holder"] * 2
