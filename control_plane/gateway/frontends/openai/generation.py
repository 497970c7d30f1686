"""From a chat or a prompt to what an LLM is asked for."""

import json
from array import array
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid, TooLarge
from control_plane.gateway.frontends.openai.bodies import Chat, Completion, GenerationBody
from control_plane.gateway.frontends.openai.messages import Json
from control_plane.gateway.frontends.openai.tool_calls import call_schema
from control_plane.gateway.models.chat_template import Conversation
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.tokenizer import TextCodec
from control_plane.gateway.pipeline.fallback import Builder
from control_plane.gateway.requests.request import Generation, InferenceRequest, SubRequest
from control_plane.gateway.upstreams.upstream import ModelInfo, Task
from control_plane.model_contract.sampling import DEFAULT_MAX_TOKENS, MAX_SCHEMA_BYTES

# When turns are dropped for an answer of no stated length, this share of the context is kept free for it.
_ANSWER_SHARE = 0.25


def chat_builder(headers: Mapping[str, str], body: Chat) -> Builder:
    truncation = headers.get("x-headway-truncation", body.truncation)
    if truncation not in ("auto", "disabled"):
        raise Invalid(f"x-headway-truncation must be auto or disabled, not {brief(truncation)}")
    return partial(_chat_request, body, truncation == "auto")


async def _chat_request(body: Chat, truncate: bool, model: Model, _: Model) -> InferenceRequest:
    model.info.require(Task.GENERATE)
    chat, max_tokens = body.conversation, body.max_completion_tokens or body.max_tokens
    options, tokens = body.options(max_tokens), None
    if model.info.passes_through:
        # Its server has the template, so this text serves only to guess the length.
        text = "".join(message["content"] for message in chat.messages)
    else:
        codec = model.required_codec
        text, tokens = await codec.chat_prompt(chat)
        if model.context_tokens and truncate and len(tokens) + (max_tokens or 1) > model.context_tokens:
            room = model.context_tokens - (max_tokens or int(_ANSWER_SHARE * model.context_tokens))
            chat = await _latest_turns(codec, chat, room)
            text, tokens = await codec.chat_prompt(chat)
        options |= _constraint(body, codec.template.knows_tools)
    generation = Generation(text.encode(), None, options, list(chat.messages), chat_fields=body.chat_fields)
    choices = await _choices(model, body, generation, tokens)
    return InferenceRequest(choices, len(body.messages) - len(chat.messages))


def _constraint(body: Chat, knows_tools: bool) -> Json:
    schema, tools = body.answer_schema, body.callable_tools
    if body.must_call:
        schema = call_schema(tools)
    elif schema is not None and tools and knows_tools:
        schema = call_schema(tools, schema)
    if schema is None:
        return {}
    if len(written := json.dumps({"json": schema})) > MAX_SCHEMA_BYTES:
        raise TooLarge(f"the answer's JSON schema is larger than the limit of {MAX_SCHEMA_BYTES:,} bytes")
    return {"structured_outputs": written}


async def _latest_turns(codec: TextCodec, chat: Conversation, room_tokens: int) -> Conversation:
    """Drops as few of the oldest turns as will do. System messages and the last turn always stay."""
    turn_starts = [index for index, message in enumerate(chat.messages) if message["role"] == "user"] or [0]

    def kept(turn: int) -> Conversation:
        numbered = enumerate(chat.messages)
        return chat._replace(
            messages=[m for at, m in numbered if at >= turn_starts[turn] or m["role"] == "system"]
        )

    low, high = 0, len(turn_starts) - 1
    while low < high:
        middle = (low + high) // 2
        if len((await codec.chat_prompt(kept(middle)))[1]) <= room_tokens:
            high = middle
        else:
            low = middle + 1
    return kept(low)


async def completion_request(body: Completion, model: Model, asked: Model) -> InferenceRequest:
    model.info.require(Task.GENERATE)
    choices, options = [], body.options(body.max_tokens or DEFAULT_MAX_TOKENS)
    for prompt in body.prompt:
        if isinstance(prompt, str):
            text, tokens = prompt, None
        elif model.takes_ids_of(asked):
            text, tokens = model.codec.decode(prompt) if model.codec else "", prompt
        else:
            text, tokens = asked.required_codec.decode(prompt), None
        choices += await _choices(model, body, Generation(text.encode(), None, options), tokens)
    return InferenceRequest(choices)


async def _choices(
    model: Model, body: GenerationBody, generation: Generation, tokens: list[int] | None
) -> list[SubRequest]:
    """Each is a stream, whatever the client asked for, so that the first token's time is known."""
    _require_support(model.info, generation.options)
    ids = array("i", tokens).tobytes() if tokens else None
    prompt_tokens = len(tokens) if tokens else await model.count_prompt(generation.prompt)
    seeds = [{} if body.seed is None else {"seed": body.seed + choice} for choice in range(body.n)]
    return [
        model.generation_request(
            replace(generation, token_ids=ids, options=generation.options | seed), prompt_tokens
        )
        for seed in seeds
    ]


def _require_support(info: ModelInfo, options: Json) -> None:
    if info.passes_through:
        return
    if "logprobs" in options and "return_logprobs" not in info.inputs:
        raise Invalid(
            f"'{info.name}' gives no logprobs until its config has the optional input return_logprobs "
            "(TYPE_BOOL, [1]) and the output logprobs (TYPE_STRING, [-1])",
            parameter="logprobs",
        )
    # It leaves the token ids as JSON's strings, where vLLM needs numbers.
    if "logit_bias" in options and not info.has_known_options:
        raise Invalid("Triton's vLLM backend cannot take logit_bias: leave it out", parameter="logit_bias")
