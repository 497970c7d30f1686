"""OpenAI's chat and text completions."""

import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from control_plane.gateway.frontends.exchange import Exchange
from control_plane.gateway.frontends.json_text import to_json
from control_plane.gateway.frontends.openai.bodies import Chat, Completion, GenerationBody, error_body
from control_plane.gateway.frontends.openai.choices import Choices, Delta, chat_logprobs
from control_plane.gateway.frontends.openai.forwarding import Plan
from control_plane.gateway.frontends.openai.generation import chat_builder, completion_request
from control_plane.gateway.frontends.openai.messages import Json
from control_plane.gateway.frontends.openai.tool_calls import CallPiece
from control_plane.gateway.requests.execution import Reply


async def plan_chat(exchange: Exchange, body: Chat) -> Plan:
    build = chat_builder(exchange.headers, body)
    return Plan(build, lambda reply: _Answer(body, reply, [""] * body.n).send(exchange))


async def plan_completion(exchange: Exchange, body: Completion) -> Plan:
    echoes = [""] * len(body.prompt)
    if body.echo:
        model = await exchange.gateway.pipeline.model(body.model)
        echoes = [
            text if isinstance(text, str) else model.required_codec.decode(text) for text in body.prompt
        ]
    each = [echo for echo in echoes for _ in range(body.n)]
    return Plan(partial(completion_request, body), lambda reply: _Answer(body, reply, each).send(exchange))


class _Answer:
    """Whole, or in chunks."""

    def __init__(self, body: GenerationBody, reply: Reply, echoes: list[str]) -> None:
        self._body, self._reply, self._echoes, self._is_chat = body, reply, echoes, isinstance(body, Chat)
        self._choices = Choices(body, reply)
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._text_offsets = [0] * len(echoes)

    async def send(self, exchange: Exchange) -> None:
        await self._reply.ready()
        if self._body.stream:
            await exchange.send_events(self._events(), self._reply, error_body)
            return
        choices = [
            self._choice(whole._replace(pieces=[echo, *whole.pieces]), is_first=True)
            for echo, whole in zip(self._echoes, await self._choices.wholes(), strict=True)
        ]
        exchange.respond(self._document(choices, usage=self._usage()), headers=self._reply.headers)

    async def _events(self) -> AsyncIterator[bytes]:
        with_usage = self._body.stream_options.include_usage
        extra = {"usage": None} if with_usage else {}
        for index, echo in enumerate(self._echoes):
            if self._is_chat or echo:
                yield self._document([self._choice(Delta(index, [echo]), is_first=True)], **extra)
        async for delta in self._choices.deltas():
            yield self._document([self._choice(delta)], **extra)
        if with_usage:
            yield self._document([], usage=self._usage())
        yield b"[DONE]"

    def _usage(self) -> Json:
        prompt, output = self._choices.prompt_tokens, self._choices.output_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self._choices.cached_tokens},
        }

    def _choice(self, delta: Delta, *, is_first: bool = False) -> Json:
        logprobs = self._logprobs(delta) if delta.logprobs else None
        choice: Json = {"index": delta.choice, "finish_reason": delta.finish_reason, "logprobs": logprobs}
        if not self._is_chat:
            return choice | {"text": delta.text}
        message: Json = {"role": "assistant", "content": delta.text} if is_first else {"content": delta.text}
        if calls := delta.calls:
            message |= {"content": delta.text or None, "tool_calls": list(map(self._call, calls))}
        return choice | {"delta" if self._body.stream else "message": message}

    def _call(self, piece: CallPiece) -> Json:
        call: Json = {"function": {"arguments": piece.arguments}}
        if piece.name:
            call = {
                "id": piece.call_id,
                "type": "function",
                "function": {"name": piece.name} | call["function"],
            }
        return {"index": piece.number} | call if self._body.stream else call

    def _logprobs(self, delta: Delta) -> Json:
        tokens = chat_logprobs(delta.logprobs)
        if self._is_chat:
            return {"content": tokens, "refusal": None}
        offsets = []
        for token in tokens:
            offsets.append(self._text_offsets[delta.choice])
            self._text_offsets[delta.choice] += len(token["token"])
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [
                {one["token"]: one["logprob"] for one in (*token["top_logprobs"], token)} for token in tokens
            ],
            "text_offset": offsets,
        }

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
