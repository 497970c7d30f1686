"""OpenAI's chat and completions."""

import time
import uuid
from array import array
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid
from control_plane.gateway.frontends.exchange import Exchange
from control_plane.gateway.frontends.json_text import to_json
from control_plane.gateway.frontends.openai.bodies import (
    Chat,
    Completion,
    GenerationBody,
    error_body,
)
from control_plane.gateway.frontends.openai.forwarding import Plan
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.tokenizer import TextCodec
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import (
    Generation,
    InferenceRequest,
    Message,
    ResponseChunk,
    SubRequest,
)
from control_plane.gateway.upstreams.upstream import Task
from control_plane.model_contract.sampling import DEFAULT_MAX_TOKENS

Json = dict[str, Any]
# When turns are dropped for an answer of no stated length, this share of the context is kept free for it.
_ANSWER_SHARE = 0.25


async def plan_chat(exchange: Exchange, body: Chat) -> Plan:
    truncation = exchange.headers.get("x-headway-truncation", body.truncation)
    if truncation not in ("auto", "disabled"):
        raise Invalid(f"x-headway-truncation must be auto or disabled, not {brief(truncation)}")
    build = partial(_chat_request, body, truncation == "auto")
    return Plan(build, lambda reply: _Answer(body, reply, [""] * body.n, is_chat=True).send(exchange))


async def plan_completion(exchange: Exchange, body: Completion) -> Plan:
    echoes = [""] * len(body.prompt)
    if body.echo:
        model = await exchange.gateway.pipeline.model(body.model)
        echoes = [
            text if isinstance(text, str) else model.required_codec.decode(text) for text in body.prompt
        ]
    each = [echo for echo in echoes for _ in range(body.n)]
    build = partial(_completion_request, body)
    return Plan(build, lambda reply: _Answer(body, reply, each, is_chat=False).send(exchange))


async def _chat_request(body: Chat, truncate: bool, model: Model, _: Model) -> InferenceRequest:
    model.info.require(Task.GENERATE)
    messages, max_tokens = body.messages, body.max_completion_tokens or body.max_tokens
    if model.info.passes_through:
        # Its server has the template, so this text serves only to guess the length.
        text = "".join(message["content"] for message in messages)
        return InferenceRequest(await _choices(model, body, max_tokens, text, None, messages))
    codec = model.required_codec
    text, tokens = await codec.chat_prompt(messages)
    if model.context_tokens and truncate and len(tokens) + (max_tokens or 1) > model.context_tokens:
        room = model.context_tokens - (max_tokens or int(_ANSWER_SHARE * model.context_tokens))
        messages = await _latest_turns(codec, messages, room)
        text, tokens = await codec.chat_prompt(messages)
    choices = await _choices(model, body, max_tokens, text, tokens, messages)
    return InferenceRequest(choices, len(body.messages) - len(messages))


async def _latest_turns(codec: TextCodec, messages: list[Message], room_tokens: int) -> list[Message]:
    """Drops as few of the oldest turns as will do. System messages and the last turn always stay."""
    turn_starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]

    def kept(turn: int) -> list[Message]:
        return [m for index, m in enumerate(messages) if index >= turn_starts[turn] or m["role"] == "system"]

    low, high = 0, len(turn_starts) - 1
    while low < high:
        middle = (low + high) // 2
        if len((await codec.chat_prompt(kept(middle)))[1]) <= room_tokens:
            high = middle
        else:
            low = middle + 1
    return kept(low)


async def _completion_request(body: Completion, model: Model, asked: Model) -> InferenceRequest:
    model.info.require(Task.GENERATE)
    choices = []
    for prompt in body.prompt:
        if isinstance(prompt, str):
            text, tokens = prompt, None
        elif model.takes_ids_of(asked):
            text, tokens = model.codec.decode(prompt) if model.codec else "", prompt
        else:
            text, tokens = asked.required_codec.decode(prompt), None
        choices += await _choices(model, body, body.max_tokens or DEFAULT_MAX_TOKENS, text, tokens)
    return InferenceRequest(choices)


async def _choices(
    model: Model,
    body: GenerationBody,
    max_tokens: int | None,
    text: str,
    tokens: list[int] | None,
    messages: list[Message] | None = None,
) -> list[SubRequest]:
    """Each is a stream, whatever the client asked for, so that the first token's time is known."""
    prompt, ids = text.encode(), array("i", tokens).tobytes() if tokens else None
    prompt_tokens = len(tokens) if tokens else await model.count_prompt(prompt)
    return [
        model.generation_request(
            Generation(prompt, ids, body.options(max_tokens, choice), messages), prompt_tokens
        )
        for choice in range(body.n)
    ]


class _Answer:
    """A chat or text completion, whole or in chunks. Each sub-request is one choice."""

    def __init__(self, body: GenerationBody, reply: Reply, echoes: list[str], *, is_chat: bool) -> None:
        self._body, self._reply, self._echoes, self._is_chat = body, reply, echoes, is_chat
        self._id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._finish_reasons: list[str | None] = [None] * len(echoes)
        self._cached_tokens = [0] * len(echoes)
        self._output_tokens = 0

    async def send(self, exchange: Exchange) -> None:
        await self._reply.ready()
        if self._body.stream:
            await exchange.send_events(self._events(), self._reply, error_body)
            return
        pieces = [[echo] for echo in self._echoes]
        async for index, chunk in self._reply:
            pieces[index].append(self._take(index, chunk))
        choices = [
            self._choice(index, "".join(texts), self._finish_reason(index), first=True)
            for index, texts in enumerate(pieces)
        ]
        exchange.respond(self._document(choices, usage=self._usage()), headers=self._reply.headers)

    async def _events(self) -> AsyncIterator[bytes]:
        with_usage = self._body.stream_options.include_usage
        extra = {"usage": None} if with_usage else {}
        for index, echo in enumerate(self._echoes):
            if self._is_chat or echo:
                yield self._document([self._choice(index, echo, None, first=True)], **extra)
        async for index, chunk in self._reply:
            text = self._take(index, chunk)
            if text or self._finish_reasons[index]:
                yield self._document([self._choice(index, text, self._finish_reasons[index])], **extra)
        for index, reason in enumerate(self._finish_reasons):
            if reason is None:
                yield self._document([self._choice(index, "", self._finish_reason(index))], **extra)
        if with_usage:
            yield self._document([], usage=self._usage())
        yield b"[DONE]"

    def _take(self, index: int, chunk: ResponseChunk) -> str:
        self._output_tokens += chunk.tokens
        self._cached_tokens[index] = chunk.cached_tokens
        self._finish_reasons[index] = chunk.finish_reason or self._finish_reasons[index]
        return chunk.text or ""

    def _finish_reason(self, index: int) -> str:
        """Some models give none."""
        return self._finish_reasons[index] or "stop"

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        prompt = sum(self._reply.execution.source.prompt_tokens[:: self._body.n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._output_tokens,
            "total_tokens": prompt + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens[:: self._body.n])},
        }

    def _choice(self, index: int, text: str, finish_reason: str | None, *, first: bool = False) -> Json:
        choice: Json = {"index": index, "finish_reason": finish_reason, "logprobs": None}
        if not self._is_chat:
            return choice | {"text": text}
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return choice | {"delta" if self._body.stream else "message": message}

    def _document(self, choices: list[Json], **extra: Any) -> bytes:
        source = self._reply.execution.source
        kind = (
            "text_completion"
            if not self._is_chat
            else "chat.completion.chunk"
            if self._body.stream
            else "chat.completion"
        )
        if source.dropped_messages:
            extra["dropped_messages"] = source.dropped_messages
        head = {"id": self._id, "object": kind, "created": self._created, "model": source.model}
        return to_json(head | {"choices": choices} | extra)
