"""How one request is sent and timed, at an OpenAI-compatible URL."""

import json
from contextlib import suppress
from typing import Any

import aiohttp

from control_plane.load.calls import SHED_TAGS, Call, Message, Metadata, Outcome
from control_plane.load.makers import LlmMaker
from control_plane.load.texts import TextMaker
from control_plane.model_contract.error_tags import tagged

_MAX_ERROR_BYTES, _QUOTED_BYTES = 4096, 300


class CompletionMaker(LlmMaker):
    """Streamed text completions. A server that ignores `ignore_eos` fails the answers that it cuts short."""

    def __init__(self, model: str, texts: TextMaker, context_tokens: int, headers: Metadata = ()) -> None:
        super().__init__(model, texts, context_tokens)
        self._headers = headers

    def encode(self, prompt: str, output_tokens: int, max_tokens: int, sampling: dict[str, float]) -> bytes:
        body = {"model": self._model, "prompt": prompt, "max_tokens": output_tokens, **sampling}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        return json.dumps(body).encode()

    def call(self, message: Message, metadata: Metadata, class_index: int) -> Call:
        headers = {"content-type": "application/json", **dict((*self._headers, *metadata))}

        async def complete(session: aiohttp.ClientSession, outcome: Outcome) -> None:
            outcome.class_index = class_index
            try:
                async with session.post(
                    "completions", data=message.encoded, headers=headers, allow_redirects=False
                ) as answer:
                    await _read(answer, outcome)
            except (aiohttp.ClientError, TimeoutError) as error:
                outcome.error = f"{type(error).__name__}: {error}"
            except (ValueError, LookupError, TypeError, AttributeError):
                outcome.error = "the answer is not a stream of OpenAI's completion chunks"
            if not outcome.error:
                outcome.end_stream(message.expected_tokens)

        return complete


async def _read(answer: aiohttp.ClientResponse, outcome: Outcome) -> None:
    if answer.status != 200:
        # The body of a 401 may quote the key.
        body = b"" if answer.status == 401 else await answer.content.read(_MAX_ERROR_BYTES)
        outcome.error = _error(f"HTTP {answer.status}: ", body)
        return
    usage: dict[str, Any] = {}
    async for line in answer.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        chunk = json.loads(line[5:])
        if "error" in chunk:
            outcome.error = _error("", line[5:].strip())
            return
        usage = chunk.get("usage") or usage
        if any(choice["text"] or choice.get("finish_reason") for choice in chunk["choices"]):
            outcome.saw_output(1)
    # A chunk may hold several tokens, or none.
    outcome.tokens = int(usage.get("completion_tokens", outcome.tokens))


def _error(status: str, body: bytes) -> str:
    """With a tag if its `code` is that of a refusal for load."""
    message = status + body[:_QUOTED_BYTES].decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        return tagged(message, SHED_TAGS[SHED_TAGS.index(json.loads(body)["error"]["code"])])
    return message
