"""Answers OpenAI's Responses API, whole or as events. Nothing is stored."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from control_plane.gateway.errors import as_request_error
from control_plane.gateway.frontends.exchange import Exchange
from control_plane.gateway.frontends.json_text import to_json
from control_plane.gateway.frontends.openai.bodies import error_body
from control_plane.gateway.frontends.openai.choices import Choices, chat_logprobs
from control_plane.gateway.frontends.openai.forwarding import Plan
from control_plane.gateway.frontends.openai.generation import chat_builder
from control_plane.gateway.frontends.openai.messages import Json
from control_plane.gateway.frontends.openai.response_body import ResponseBody
from control_plane.gateway.frontends.openai.tool_calls import CallPiece
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import TokenLogprob

_REPEATED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature"),
    *("tool_choice", "tools", "top_logprobs", "top_p", "truncation"),
}


async def plan_response(exchange: Exchange, body: ResponseBody) -> Plan:
    return Plan(
        chat_builder(exchange.headers, body.chat), lambda reply: _Response(body, reply).send(exchange)
    )


class _Response:
    """Its events change as it grows, so each is written before the next is asked for."""

    def __init__(self, body: ResponseBody, reply: Reply) -> None:
        self._body, self._reply, self._choices = body, reply, Choices(body.chat, reply)
        self._output: list[Json] = []
        self._logprobs: list[TokenLogprob] = []  # of text that is yet to come
        self._document = body.model_dump(include=_REPEATED) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._output,
            "text": {"format": {"type": "text"}} | body.text,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    async def send(self, exchange: Exchange) -> None:
        await self._reply.ready()
        self._document["model"] = self._reply.execution.source.model
        if self._body.stream:
            await exchange.send_stream(self._written_events(), self._reply, error_body)
            return
        async for _ in self._events():
            pass
        exchange.respond(to_json(self._document), headers=self._reply.headers)

    async def _written_events(self) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def written(event: Json) -> bytes:
            data = to_json(event | {"sequence_number": next(numbers)})
            return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), data)

        try:
            async for event in self._events():
                yield written(event)
        except Exception as failure:
            self._reply.close(error := as_request_error(failure))
            self._document |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
            yield written({"type": "response.failed", "response": self._document})

    async def _events(self) -> AsyncIterator[Json]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._document}
        status = "completed"
        async for delta in self._choices.deltas():
            self._logprobs += delta.logprobs
            for piece in delta.pieces:
                for event in self._add_text(piece) if isinstance(piece, str) else self._add_call(piece):
                    yield event
            status = "incomplete" if delta.finish_reason == "length" else status
        for event in itertools.chain(() if self._output else self._add_text(""), self._close_item(status)):
            yield event
        prompt, output = self._choices.prompt_tokens, self._choices.output_tokens
        self._document |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": response_usage(prompt, self._choices.cached_tokens, output),
        }
        yield {"type": f"response.{status}", "response": self._document}

    def _add_text(self, text: str) -> Iterator[Json]:
        if not self._output or self._output[-1]["type"] != "message":
            yield from self._open_item("msg", type="message", role="assistant", content=[])
            part: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._output[-1]["content"].append(part)
            yield self._about_item("content_part.added", content_index=0, part=part)
        (part,), logprobs = self._output[-1]["content"], self._take_logprobs()
        part["text"] += text
        part["logprobs"] += logprobs
        yield self._about_item("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _add_call(self, piece: CallPiece) -> Iterator[Json]:
        self._logprobs.clear()
        if piece.name:
            yield from self._open_item(
                "fc", type="function_call", call_id=piece.call_id, name=piece.name, arguments=""
            )
        self._output[-1]["arguments"] += piece.arguments
        yield self._about_item("function_call_arguments.delta", delta=piece.arguments)

    def _open_item(self, prefix: str, **fields: Any) -> Iterator[Json]:
        if self._output:
            yield from self._close_item("completed")
        self._output.append(item := {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"} | fields)
        yield {"type": "response.output_item.added", "output_index": len(self._output) - 1, "item": item}

    def _close_item(self, status: str) -> Iterator[Json]:
        item = self._output[-1]
        item["status"] = status
        if item["type"] == "message":
            (part,) = item["content"]
            yield self._about_item(
                "output_text.done", content_index=0, text=part["text"], logprobs=part["logprobs"]
            )
            yield self._about_item("content_part.done", content_index=0, part=part)
        else:
            yield self._about_item(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        yield {"type": "response.output_item.done", "output_index": len(self._output) - 1, "item": item}

    def _about_item(self, kind: str, **fields: Any) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return {"type": f"response.{kind}"} | place | fields

    def _take_logprobs(self) -> Sequence[Json]:
        taken, self._logprobs = chat_logprobs(self._logprobs), []
        return taken


def response_usage(input_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
    """A batch's has the same form."""
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": input_tokens + output_tokens,
    }
