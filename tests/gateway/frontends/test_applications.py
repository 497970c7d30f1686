"""What applications send through the official SDK: formats, tools, logprobs, and the Responses API."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch

from tests.support.scripted import events, scripted_server

ASK = {"model": "chat", "messages": [{"role": "user", "content": "the bus is late"}], "temperature": 0}


class Stop(pydantic.BaseModel):
    town: Literal["Oslo", "Lima"]
    is_covered: bool


class Trip(pydantic.BaseModel):
    start: Stop
    line: int = pydantic.Field(ge=1, le=99)


class Wait(pydantic.BaseModel):
    at: Stop | None


TOOLS = [openai.pydantic_function_tool(Trip), openai.pydantic_function_tool(Wait)]


def test_parse_gives_a_pydantic_model_and_json_object_an_object(gateway):
    chat = gateway.openai().chat.completions
    answer = chat.parse(**ASK | {"temperature": 1}, response_format=Trip, n=3, seed=0)
    assert [(type(one.message.parsed), one.finish_reason) for one in answer.choices] == [(Trip, "stop")] * 3
    (free,) = chat.create(**ASK, response_format={"type": "json_object"}, max_tokens=5).choices
    assert free.message.content.startswith("{")
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(**ASK, response_format=Trip, max_tokens=3)
    deep = json.loads('{"items":' * 70 + "{}" + "}" * 70)
    for schema, words in (({"type": "bus"}, "schema.*bus"), (deep, "64 levels")):
        with pytest.raises(openai.BadRequestError, match=words):
            chat.create(
                **ASK, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
            )


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Wait"}}])
def test_a_tool_loop_whole_and_streamed(gateway, choice):
    chat = gateway.openai().chat.completions
    (whole,) = chat.parse(**ASK, tools=TOOLS, tool_choice=choice).choices
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert type(call.function.parsed_arguments) in ((Trip, Wait) if choice == "required" else (Wait,))
    with chat.stream(**ASK, tools=TOOLS, tool_choice=choice) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > 2
        (streamed,) = stream.get_final_completion().choices
    assert (streamed.message.tool_calls[0].function, streamed.finish_reason) == (call.function, "tool_calls")

    def after(result):
        messages = [
            *ASK["messages"],
            whole.message,
            {"role": "tool", "tool_call_id": call.id, "content": result},
        ]
        return chat.create(
            **ASK | {"messages": messages}, tools=TOOLS, max_tokens=4, extra_body={"ignore_eos": True}
        )

    short, long = after("~"), after("~~~~")
    assert (
        long.usage.prompt_tokens == short.usage.prompt_tokens + 3 and not short.choices[0].message.tool_calls
    )


def test_a_template_that_knows_no_tools_answers_as_if_there_were_none(gateway):
    create = gateway.openai().chat.completions.create
    assert create(**ASK, tools=TOOLS, max_tokens=9).choices == create(**ASK, max_tokens=9).choices


def test_logprobs_are_those_of_transformers(gateway, reference):
    prompt = reference.tokenizer.apply_chat_template(
        ASK["messages"], add_generation_prompt=True, return_dict=False
    )
    ids = reference.greedy(prompt, 8)
    with torch.no_grad():
        expected = (
            reference.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        )
    top, client, more = (
        expected.topk(3).values.numpy(),
        gateway.openai(),
        {"max_tokens": 8, "extra_body": {"ignore_eos": True}},
    )
    (whole,) = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=3, **more).choices
    tokens = whole.logprobs.content
    assert [one.logprob for one in tokens] == pytest.approx(top[:, 0], abs=1e-4)
    assert [other.logprob for one in tokens for other in one.top_logprobs] == pytest.approx(
        top.ravel(), abs=1e-4
    )
    assert b"".join(bytes(one.bytes) for one in tokens).decode(errors="replace") == whole.message.content
    stream = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=3, stream=True, **more)
    assert [one for chunk in stream if (own := chunk.choices[0].logprobs) for one in own.content] == tokens
    # A bias changes the choice, and not the model's own odds.
    (biased,) = client.completions.create(
        model="chat", prompt=prompt, logprobs=0, logit_bias={"70": 100}, **more
    ).choices
    assert biased.text == reference.text([70] * 8) and biased.logprobs.text_offset == list(range(8))
    assert biased.logprobs.token_logprobs[0] == pytest.approx(expected[0, 70].item(), abs=1e-4)


def test_a_repetition_penalty_gives_the_answer_of_transformers(gateway, reference):
    ids = reference.model.generate(
        torch.tensor([[5, 6, 7]]),
        do_sample=False,
        repetition_penalty=1.8,
        max_new_tokens=60,
        eos_token_id=None,
    )[0, 3:].tolist()
    options = {"repetition_penalty": 1.8, "ignore_eos": True}
    answer = gateway.openai().completions.create(
        model="chat", prompt=[5, 6, 7], temperature=0, max_tokens=60, extra_body=options
    )
    assert ids != reference.greedy([5, 6, 7], 60) and answer.choices[0].text == reference.text(ids)


def test_responses_are_chat_in_another_form(gateway):
    client, options = gateway.openai(), {"model": "chat", "temperature": 0, "max_output_tokens": 6}
    messages = [{"role": "system", "content": "read a map"}, *ASK["messages"]]
    chat = client.chat.completions.create(**ASK | {"messages": messages}, max_tokens=6)
    whole = client.responses.create(**options, instructions="read a map", input="the bus is late")
    openai.types.responses.Response.model_validate(whole.to_dict())
    assert (whole.output_text, whole.usage.total_tokens) == (
        chat.choices[0].message.content,
        chat.usage.total_tokens,
    )
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    parts = [messages[0], {"role": "user", "content": [{"type": "input_text", "text": "the bus is late"}]}]
    sent = list(client.responses.create(**options, input=parts, stream=True))
    assert "".join(one.delta for one in sent if one.type == "response.output_text.delta") == whole.output_text
    assert [one.sequence_number for one in sent] == list(range(len(sent))) and sent[
        -1
    ].type == "response.incomplete"
    for event in sent:
        type(event).model_validate(event.to_dict())
    with client.responses.stream(model="chat", input="a bus", text_format=Trip) as stream:
        assert type(stream.get_final_response().output_parsed) is Trip
    for wrong, words in (
        ({"previous_response_id": "a"}, "whole conversation"),
        ({"tools": [{"type": "web_search"}]}, "only function tools"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input: content of the type"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            client.responses.create(**options | {"input": "a"} | wrong)


def test_a_tool_loop_in_responses(gateway):
    responses, options = gateway.openai().responses, {"model": "chat", "temperature": 0, "tools": TOOLS}
    with responses.stream(
        **options, input=ASK["messages"], tool_choice={"type": "function", "name": "Trip"}
    ) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, call.status, type(call.parsed_arguments)) == ("Trip", "completed", Trip)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "late"}
    after = responses.parse(**options, input=[*ASK["messages"], call, result], max_output_tokens=3)
    assert after.output[0].type == "message" and after.usage.input_tokens > len(call.arguments) / 2


def test_a_fallback_at_a_url_gets_the_tools_and_its_calls_and_logprobs_come_back(in_front):
    def answer(route, body):
        calls = [
            {"index": 0, "id": "x", "function": {"name": "Wait", "arguments": '{"at"'}},
            {"index": 0, "function": {"arguments": ": null}"}},
            {"index": 1, "id": "y", "function": {"name": "Trip", "arguments": ""}},
        ]
        token = {"token": "Hm", "logprob": -0.5, "top_logprobs": [{"token": "Hm", "logprob": -0.5}]}
        choices = [{"delta": {"content": "Hm"}, "logprobs": {"content": [token]}}]
        choices += [*({"delta": {"tool_calls": [call]}} for call in calls), {"finish_reason": "tool_calls"}]
        return 200, events(*({"choices": [choice]} for choice in choices), b"[DONE]")

    with scripted_server(answer) as far:
        with in_front({"models": {"chat_short": {"fallback": {"url": far.url, "model": "far"}}}}) as gateway:
            (choice,) = (
                gateway.openai()
                .chat.completions.create(
                    **ASK | {"model": "chat_short"},
                    tools=TOOLS,
                    tool_choice="required",
                    logprobs=True,
                    top_logprobs=1,
                )
                .choices
            )
        (sent,) = far.seen
    assert [tool["function"]["name"] for tool in sent["tools"]] == [
        "Trip",
        "Wait",
    ] and "structured_outputs" not in sent
    assert (sent["tool_choice"], sent["logprobs"], sent["top_logprobs"], sent["messages"]) == (
        "required",
        True,
        1,
        ASK["messages"],
    )
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert (choice.message.content, calls) == ("Hm", [("Wait", '{"at": null}'), ("Trip", "{}")])
    assert (choice.finish_reason, choice.logprobs.content[0].top_logprobs[0].logprob) == ("tool_calls", -0.5)
