"""The official OpenAI SDK."""

import numpy as np
import openai
import pytest

from tests.support.checkpoints import reference_embeddings

MESSAGES = [{"role": "system", "content": "read a map"}, {"role": "user", "content": "the bus is late"}]
GREEDY = {"temperature": 0, "max_tokens": 12, "extra_body": {"ignore_eos": True}}


def templated(reference, messages):
    return reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_chat_uses_the_checkpoints_template_whole_and_streamed(gateway, reference):
    # No other test sends this, so none has left it in the prefix cache.
    messages = [{"role": "system", "content": "wait for the next one"}, MESSAGES[1]]
    prompt = templated(reference, messages)
    expected = reference.text(reference.greedy(prompt, 12))
    usage = {"prompt_tokens": len(prompt), "completion_tokens": 12, "total_tokens": len(prompt) + 12}
    whole = gateway.openai().chat.completions.create(model="chat", messages=messages, **GREEDY)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert whole.usage.model_dump(exclude_none=True) == usage | {
        "prompt_tokens_details": {"cached_tokens": 0}
    }

    parts = [messages[0], {"role": "user", "content": [{"type": "text", "text": "the bus is late"}]}]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = gateway.openai().chat.completions.create(
        model="chat", messages=parts, **options, **GREEDY
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    usage["prompt_tokens_details"] = {"cached_tokens": (len(prompt) - 1) // 16 * 16}
    assert (last.choices, last.usage.model_dump(exclude_none=True)) == ([], usage)


def test_without_max_tokens_chat_runs_to_its_end(gateway):
    answer = gateway.openai().chat.completions.create(
        model="chat_short", messages=MESSAGES, extra_body={"ignore_eos": True}
    )
    assert answer.usage.total_tokens == 64


def test_a_special_token_in_a_message_stays_text(gateway, reference):
    def prompt_tokens(content):
        messages = [{"role": "user", "content": content}]
        return (
            gateway.openai()
            .chat.completions.create(model="chat", messages=messages, **GREEDY)
            .usage.prompt_tokens
        )

    as_text = len(reference.tokenizer("</s>", split_special_tokens=True).input_ids)
    assert as_text > 1 and prompt_tokens("bus</s>") == prompt_tokens("bus") + as_text


def test_completions_take_texts_token_ids_and_several_choices(gateway, reference):
    create = gateway.openai().completions.create
    texts = [reference.text(reference.greedy(prompt, 12)) for prompt in ("the bus", "a map")]
    answer = create(model="chat", prompt=["the bus", "a map"], n=2, **GREEDY)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(np.repeat(texts, 2)))
    assert answer.usage.completion_tokens == 48
    ids = reference.tokenizer("the bus").input_ids
    assert (
        "".join(c.choices[0].text for c in create(model="chat", prompt=ids, stream=True, echo=True, **GREEDY))
        == "the bus" + texts[0]
    )
    stop = next(character for character in texts[0][2:] if character.isascii())
    (stopped,) = create(model="chat", prompt="the bus", stop=stop, **GREEDY).choices
    assert (stopped.text, stopped.finish_reason) == (texts[0].partition(stop)[0], "stop")
    sampled = [
        [c.text for c in create(model="chat", prompt="the", n=2, seed=1, temperature=2).choices]
        for _ in range(2)
    ]
    assert sampled[0] == sampled[1] and len(set(sampled[0])) == 2


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_a_list_larger_than_a_batch_is_split_and_joined(gateway, tiny_bert, options):
    texts = ["the bus " * (1 + index % 50) + "waits " * (index // 50) for index in range(150)]
    answer = gateway.openai().embeddings.create(model="embed", input=texts, **options)
    assert [each.index for each in answer.data] == list(range(150))
    assert np.array([each.embedding for each in answer.data]) == pytest.approx(
        reference_embeddings(tiny_bert, texts), abs=1e-5
    )
    assert answer.usage.prompt_tokens == sum(len(text.split()) + 2 for text in texts)


def test_models(gateway):
    client = gateway.openai()
    listed = {model.id: model for model in client.models.list()}
    assert {"chat", "embed"} <= listed.keys() and "embed_encoder" not in listed
    assert listed["chat_short"].max_model_len == 64 and "llama" in listed["chat"].root
    assert client.models.retrieve("chat").id == "chat"
    with pytest.raises(openai.NotFoundError, match="unknown model 'gpt-4o'"):
        client.chat.completions.create(model="gpt-4o", messages=MESSAGES)


@pytest.mark.parametrize(
    "option",
    [
        {"frequency_penalty": 2.5},
        {"top_logprobs": 2},
        {"logit_bias": {"99999": 1}},
        {"logit_bias": {"bus": 1}},
        {"response_format": {"type": "yaml"}},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tool_choice": "required"},
        {"reasoning_effort": "high"},
        {"temperature": 3},
        {"max_tokens": 0},
        {"stop": [""]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(gateway, option):
    with pytest.raises(openai.BadRequestError, match=next(iter(option))):
        gateway.openai().chat.completions.create(**{"model": "chat", "messages": MESSAGES} | option)


def test_harmless_options_are_taken_and_wrong_models_are_not(gateway):
    client = gateway.openai()
    harmless = {
        "frequency_penalty": 0,
        "user": "u",
        "service_tier": "scale",
        "prompt_cache_options": {"mode": "implicit"},
        "logprobs": False,
        "n": 1,
        "stop": None,
        "max_completion_tokens": 2,
    }
    assert client.chat.completions.create(model="chat", messages=MESSAGES, **harmless).choices
    neutral = {"logprobs": False, "repetition_penalty": 1, "logit_bias": {}}
    assert client.embeddings.create(model="embed", input="x", extra_body=neutral).data
    with pytest.raises(openai.BadRequestError, match="not a text generation model"):
        client.completions.create(model="embed", prompt="x")
    with pytest.raises(openai.BadRequestError, match="4,000,000 characters"):
        client.completions.create(model="chat", prompt=[5] * 10_000, n=128)
    with pytest.raises(openai.BadRequestError, match="dimensions"):
        client.embeddings.create(model="embed", input="x", dimensions=8)


def test_a_long_conversation_is_refused_or_on_request_loses_its_oldest_turns(gateway, reference):
    turns = [
        {"role": role, "content": f"stop {index}"} for index in range(6) for role in ("user", "assistant")
    ]
    messages = [MESSAGES[0], *turns, MESSAGES[1]]
    create = gateway.openai().chat.completions.with_raw_response.create
    options = {"model": "chat_short", "messages": messages, "temperature": 0, "max_tokens": 3}
    with pytest.raises(openai.BadRequestError, match="holds 64 tokens") as refusal:
        create(**options)
    assert refusal.value.code == "context_length_exceeded"
    raw = create(**options, extra_body={"truncation": "auto", "ignore_eos": True})
    dropped = int(raw.headers["x-headway-dropped-messages"])
    kept, one_turn_more = (
        templated(reference, [messages[0], *messages[1 + n :]]) for n in (dropped, dropped - 2)
    )
    assert len(kept) + 3 <= 64 < len(one_turn_more) + 3 and raw.parse().dropped_messages == dropped
    assert raw.parse().choices[0].message.content == reference.text(reference.greedy(kept, 3))


def test_a_long_text_is_shortened_on_request_and_foreign_ids_name_the_setting(gateway, tiny_bert):
    create, long = gateway.openai().embeddings.create, "the bus waits " * 100
    for asked, words in ((-1, 254), (12, 10)):
        answer = create(model="embed", input=[long, "a map"], extra_body={"truncate_prompt_tokens": asked})
        expected = reference_embeddings(tiny_bert, [" ".join(long.split()[:words]), "a map"])
        assert np.array([each.embedding for each in answer.data]) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        create(model="embed", input=[[5, 6]])


def test_aliases_request_ids_and_rate_limits(in_front):
    tenants = {
        "us": {"key": "ours", "requests_per_minute": 2, "tokens_per_minute": 1000},
        "free": {"key": "k"},
    }
    with in_front({"models": {"chat": {"aliases": "gpt-4o-mini"}}, "tenants": tenants}) as gateway:
        client = gateway.openai("ours")
        assert "gpt-4o-mini" in [model.id for model in client.models.list()]
        assert client.models.retrieve("gpt-4o-mini").id == "gpt-4o-mini"
        create = client.chat.completions.with_raw_response.create
        whole = create(model="gpt-4o-mini", messages=MESSAGES, **GREEDY)
        assert whole.parse().model == "chat" and whole.parse()._request_id.startswith("req_")
        limits = {name: whole.headers[f"x-ratelimit-{name}"] for name in ("limit-requests", "limit-tokens")}
        assert limits == {"limit-requests": "2", "limit-tokens": "1000"}
        assert (
            1000 - whole.parse().usage.total_tokens
            <= int(whole.headers["x-ratelimit-remaining-tokens"])
            <= 1000
        )
        assert 0 <= float(whole.headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 30
        stream = create(
            model="chat", messages=MESSAGES, stream=True, extra_headers={"x-request-id": "mine"}, **GREEDY
        )
        assert (stream.headers["x-request-id"], stream.headers["x-ratelimit-limit-requests"]) == ("mine", "2")
        assert list(stream.parse())
        refused = gateway.request("/v1/models/absent", key="k", x_request_id="é")
        assert refused.headers["x-request-id"] not in (None, "é", whole.headers["x-request-id"])
        assert "x-ratelimit-limit-requests" not in refused.headers
