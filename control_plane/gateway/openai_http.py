"""OpenAI's routes: chat, completions, embeddings and models."""

import asyncio
import base64
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from control_plane.errors import brief
from control_plane.gateway import json_tensors, openai_work, tensors
from control_plane.gateway.errors import Invalid, NotFound, RequestError
from control_plane.gateway.frontends.exchange import Exchange, parse_json_object, to_json
from control_plane.gateway.openai_requests import (
    BaseBody,
    Body,
    Chat,
    Completion,
    Embeddings,
    Generation,
    read_body,
)
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import Builder, Event

Json = dict[str, Any]
_STARTED_AT = int(time.time())
# Writing thousands of vectors as JSON in one go would stall every stream.
_ROWS_PER_TURN = 8
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(
        error.http_status, "invalid_request_error" if error.http_status < 500 else "server_error"
    )
    code = "model_not_found" if isinstance(error, NotFound) and error.parameter == "model" else error.reason
    return {"error": {"message": str(error), "type": kind, "param": error.parameter, "code": code}}


async def models(exchange: Exchange) -> None:
    exchange.authenticate()
    catalog = exchange.pipeline.catalog
    name = exchange.path.get("model")
    names = catalog.names() if name is None else [(await catalog.get(name)).info.name]
    listed = [
        {"id": each, "object": "model", "created": _STARTED_AT, "owned_by": "headway"} for each in names
    ]
    await exchange.respond(to_json({"object": "list", "data": listed} if name is None else listed[0]))


async def chat(exchange: Exchange) -> None:
    body = await read(exchange, Chat)
    truncation = exchange.headers.get("x-headway-truncation", body.truncation)
    if truncation not in ("auto", "disabled"):
        raise Invalid(f"x-headway-truncation must be auto or disabled, not {brief(truncation)}")
    with await submit(exchange, body, partial(openai_work.chat_work, body, truncation == "auto")) as reply:
        await _Answer(body, reply, [""] * body.n, is_chat=True).send(exchange)


async def completions(exchange: Exchange) -> None:
    body = await read(exchange, Completion)
    echoes = [""] * len(body.prompt)
    if body.echo:
        model = await exchange.pipeline.model(body.model)
        echoes = [
            each if isinstance(each, str) else model.required_codec.decode(each) for each in body.prompt
        ]
    with await submit(exchange, body, partial(openai_work.completion_work, body)) as reply:
        await _Answer(body, reply, [echo for echo in echoes for _ in range(body.n)], is_chat=False).send(
            exchange
        )


async def embeddings(exchange: Exchange) -> None:
    body = await read(exchange, Embeddings)
    with await submit(exchange, body, partial(openai_work.embedding_work, body)) as reply:
        events = await reply.collect()
    data: list[bytes] = []
    for event in sorted(events, key=lambda each: each.part):
        tensor = next(output for output in event.response.outputs if output.name == "embedding")
        if body.dimensions not in (None, tensor.shape[-1]):
            raise Invalid(
                f"dimensions can only be the model's own {tensor.shape[-1]}", parameter="dimensions"
            )
        raw = json_tensors.as_float32(tensors.raw_output(event.response, "embedding") or b"", tensor.datatype)
        width = 4 * tensor.shape[-1]
        for row in (raw[at : at + width] for at in range(0, len(raw), width)):
            as_base64 = body.encoding_format == "base64"
            vector = base64.b64encode(row).decode() if as_base64 else json_tensors.decode_values(row, "FP32")
            data.append(to_json({"object": "embedding", "index": len(data), "embedding": vector}))
            if len(data) % _ROWS_PER_TURN == 0:
                await asyncio.sleep(0)
    source = reply.flight.source
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(source.prompt_tokens))
    head = to_json({"object": "list", "model": source.model, "usage": usage})
    await exchange.respond(b'%b,"data":[%b]}' % (head[:-1], b",".join(data)), headers=reply.headers)


async def read(exchange: Exchange, kind: type[Body]) -> Body:
    exchange.authenticate()
    return read_body(kind, parse_json_object(await exchange.body()))


async def submit(exchange: Exchange, body: BaseBody, build: Builder) -> Reply:
    pipeline, tenant, caller = exchange.pipeline, exchange.tenant, None
    assert tenant
    exchange.counted = True
    try:
        caller = pipeline.callers.caller(tenant, exchange.headers, exchange.arrived_at, body.priority)
        return await pipeline.submit(caller, body.model, build)
    except Exception as error:
        raise pipeline.turned_away(error, tenant, caller, body.model) from None


class _Answer:
    """A chat or text completion, whole or in chunks. Each part of the work is one choice."""

    def __init__(self, body: Generation, reply: Reply, echoes: list[str], *, is_chat: bool) -> None:
        self._body, self._reply, self._echoes, self._is_chat = body, reply, echoes, is_chat
        self._id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._finish_reasons: list[str | None] = [None] * len(echoes)
        self._prompt_tokens: dict[int, int] = {}
        self._cached_tokens: dict[int, int] = {}
        self._output_tokens = 0

    async def send(self, exchange: Exchange) -> None:
        await self._reply.ready()
        if self._body.stream:
            await exchange.send_events(self._chunks(), self._reply.headers, error_body)
            return
        pieces = [[echo] for echo in self._echoes]
        async for event in self._reply:
            pieces[event.part].append(self._take(event))
        choices = [
            self._choice(index, "".join(each), self._finish_reason(index), first=True)
            for index, each in enumerate(pieces)
        ]
        await exchange.respond(self._document(choices, usage=self._usage()), headers=self._reply.headers)

    async def _chunks(self) -> AsyncIterator[bytes]:
        with_usage = self._body.stream_options.include_usage
        extra = {"usage": None} if with_usage else {}
        for index, echo in enumerate(self._echoes):
            if self._is_chat or echo:
                yield self._document([self._choice(index, echo, None, first=True)], **extra)
        async for event in self._reply:
            text = self._take(event)
            if text or self._finish_reasons[event.part]:
                yield self._document(
                    [self._choice(event.part, text, self._finish_reasons[event.part])], **extra
                )
        for index, reason in enumerate(self._finish_reasons):
            if reason is None:
                yield self._document([self._choice(index, "", self._finish_reason(index))], **extra)
        if with_usage:
            yield self._document([], usage=self._usage())
        yield b"[DONE]"

    def _take(self, event: Event) -> str:
        self._output_tokens += event.tokens
        if (count := tensors.output_count(event.response, "num_input_tokens")) is not None:
            self._prompt_tokens[event.part] = count
        self._cached_tokens[event.part] = tensors.output_count(event.response, "num_cached_tokens") or 0
        if (reason := tensors.output_text(event.response, "finish_reason")) not in (None, "None"):
            self._finish_reasons[event.part] = reason
        return tensors.output_text(event.response, "text_output") or ""

    def _finish_reason(self, index: int) -> str:
        """Some models give none."""
        return self._finish_reasons[index] or "stop"

    def _usage(self) -> Json:
        counted = self._reply.flight.source.prompt_tokens
        # A prompt counts once, however many choices it has.
        firsts = range(0, len(counted), self._body.n)
        prompt = sum(self._prompt_tokens.get(part, counted[part]) for part in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._output_tokens,
            "total_tokens": prompt + self._output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(self._cached_tokens.get(part, 0) for part in firsts)
            },
        }

    def _choice(self, index: int, text: str, finish_reason: str | None, *, first: bool = False) -> Json:
        choice: Json = {"index": index, "finish_reason": finish_reason, "logprobs": None}
        if not self._is_chat:
            return choice | {"text": text}
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return choice | {"delta" if self._body.stream else "message": message}

    def _document(self, choices: list[Json], **extra: Any) -> bytes:
        source = self._reply.flight.source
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
