"""Reads what the gateway must know of an answer that it passes on: its tokens, its errors and its end."""

import json
import re
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
import pydantic_core

from control_plane.gateway.requests.request import TokenLogprob
from control_plane.gateway.upstreams.openai.client import Client
from control_plane.gateway.upstreams.openai.refusals import status_in

Json = dict[str, Any]
_EVENT = re.compile(rb".*?\r?\n\r?\n", re.DOTALL)
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)
_USAGE = re.compile(rb'"usage"\s*:\s*(\{[^{}]*(\{[^{}]*\}[^{}]*)*\})')
_MAX_EVENT_BYTES = 64 * 2**20
_LAST_OF_A_RESPONSE = ("response.completed", "response.incomplete", "response.failed", "error")


class Usage(NamedTuple):
    prompt_tokens: int
    output_tokens: int


class Event(NamedTuple):
    raw: bytes
    data: Json  # empty for a comment, and for [DONE]

    @property
    def outputs(self) -> int:
        """How many choices it adds to. Most servers send a token at a time."""
        if (choices := self.data.get("choices")) is None:
            return int(str(self.data.get("type")).endswith(".delta"))
        return sum(
            bool(choice.get("text")) or any(v for k, v in (choice.get("delta") or {}).items() if k != "role")
            for choice in choices
        )

    @property
    def is_only_usage(self) -> bool:
        return bool(self.data.get("usage")) and not self.data.get("choices")


async def events_of(response: aiohttp.ClientResponse, client: Client) -> AsyncIterator[list[Event]]:
    """Those that have arrived together. Raises the server's error, and if the stream breaks off."""
    rest, is_complete = b"", False
    async for piece in response.content.iter_any():
        rest += piece
        whole = max(rest.rfind(b"\n\n") + 2, rest.rfind(b"\n\r\n") + 3)
        events: list[Event] = []
        for found in _EVENT.finditer(rest, 0, whole):
            text = b"\n".join(_DATA.findall(found[0]))
            data = _parsed(text) if text and text != b"[DONE]" else {}
            if data.get("error"):
                if events:
                    yield events
                raise client.refusal(status_in(data), text.decode(errors="replace"))
            is_complete = is_complete or text == b"[DONE]" or _is_last(data)
            events.append(Event(found[0], data))
        if events:
            rest = rest[sum(len(event.raw) for event in events) :]
            yield events
        elif len(rest) > _MAX_EVENT_BYTES:
            raise ValueError("an event is too large")
    if not is_complete:
        raise ValueError("the stream broke off")


def usage_in(data: Json) -> Usage | None:
    """Chat and completions have one set of names for it, and responses another."""
    if not (usage := data.get("usage") or (data.get("response") or {}).get("usage")):
        return None
    prompt = usage.get("prompt_tokens", usage.get("input_tokens", usage.get("total_tokens")))
    return Usage(int(prompt or 0), int(usage.get("completion_tokens", usage.get("output_tokens")) or 0))


def logprobs_in(choice: Json) -> list[TokenLogprob]:
    """Chat has one form for them, and completions another."""

    def of_chat(token: Json) -> TokenLogprob:
        text = bytes(token.get("bytes") or token["token"].encode(errors="replace"))
        return TokenLogprob(text, token["logprob"], list(map(of_chat, token.get("top_logprobs") or ())))

    def of_completion(text: str, logprob: float, likeliest: Json | None = None) -> TokenLogprob:
        others = [of_completion(*other) for other in (likeliest or {}).items()]
        return TokenLogprob(text.encode(errors="replace"), logprob, others)

    if tokens := (written := choice.get("logprobs") or {}).get("tokens"):
        likeliest = written.get("top_logprobs") or [None] * len(tokens)
        return list(map(of_completion, tokens, written["token_logprobs"], likeliest))
    return list(map(of_chat, written.get("content") or ()))


def usage_of_whole(answer: bytes, route: str) -> Usage | None:
    if route != "embeddings":
        return usage_in(_parsed(answer))
    # Parsing megabytes of vectors would hold up every stream, and they hold no text that could pass for it.
    found = _USAGE.match(answer, max(answer.rfind(b'"usage"'), 0))
    return usage_in({"usage": _parsed(found[1])}) if found else None


def _parsed(text: bytes) -> Json:
    try:
        return dict(pydantic_core.from_json(text))
    except ValueError:
        # A token can end in the middle of a character, which only Python's own parser lets pass.
        return dict(json.loads(text.decode(errors="replace")))


def _is_last(data: Json) -> bool:
    choices = data.get("choices") or ()
    return data.get("type") in _LAST_OF_A_RESPONSE or any(choice.get("finish_reason") for choice in choices)
