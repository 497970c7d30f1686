"""Inference on an OpenAI-compatible server, which is all that a fallback needs."""

import json
from array import array
from typing import Any

import aiohttp

from control_plane.gateway.errors import Invalid, TooLong, Unavailable
from control_plane.gateway.requests.forwarded import Forwarded, members
from control_plane.gateway.requests.request import Generation, ResponseChunk, TokenLogprob
from control_plane.gateway.requests.tensors import Tensor, unpack_strings
from control_plane.gateway.upstreams.openai.answers import (
    Json,
    events_of,
    logprobs_in,
    usage_in,
    usage_of_whole,
)
from control_plane.gateway.upstreams.openai.client import Client, Endpoint, read
from control_plane.gateway.upstreams.upstream import Call, Task, Upstream
from control_plane.model_contract.sampling import DEFAULT_MAX_TOKENS
from control_plane.spec.gateway import Fallback

# OpenAI's own clients wait this long.
_FALLBACK_SILENCE_S = 600


class OpenAiUpstream(Upstream):
    def __init__(self, client: Client, model: str | None = None) -> None:
        """`model` stands in for whichever was asked for."""
        self._client, self._model = client, model
        # Of the fields that the gateway adds or may rename, those that this server has refused.
        self._refused: set[str] = set()

    @classmethod
    def of_fallback(cls, server: Fallback) -> "OpenAiUpstream":
        endpoint = Endpoint(server.url or "", server.key.get_secret_value() if server.key else "")
        return cls(Client(endpoint, f"the fallback '{server.model}'", _FALLBACK_SILENCE_S), server.model)

    async def infer(self, call: Call) -> None:
        request = call.request.forwarded or self._translated(call)
        refused = self._refused
        while True:
            changed = self._changes(call, request, refused)
            reader = _Reader(call, self._model or call.model.name, request, self._client)
            try:
                await reader.exchange(self._body(reader.model, request, changed))
                self._refused |= refused
                return
            except Invalid as error:
                # An error may just quote the whole body, so nothing is remembered until the next try works.
                named = {key for key in self._ours(request, changed) if key in str(error)} - refused
                if reader.has_answered or isinstance(error, TooLong) or not named:
                    raise
                refused = refused | named

    async def close(self) -> None:
        await self._client.close()

    def _changes(self, call: Call, request: Forwarded, refused: set[str]) -> Json:
        """The fields that are sent beside the request's own, or in their place. None leaves one out."""
        changed: Json = {}
        if request.streams and request.route != "responses" and "stream_options" not in refused:
            changed["stream_options"] = request.options.get("stream_options", {}) | {"include_usage": True}
        if "max_tokens" in refused and request.route == "chat/completions":
            limit = request.options.get("max_completion_tokens") or request.options.get("max_tokens")
            changed |= {"max_tokens": None, "max_completion_tokens": limit}
        return changed

    def _ours(self, request: Forwarded, changed: Json) -> set[str]:
        """What the client cannot be blamed for. It wrote `max_tokens` for its own model, not for this one."""
        may_rename = self._model and request.route == "chat/completions" and "max_tokens" in request.options
        return changed.keys() | ({"max_tokens"} if may_rename else set())

    @staticmethod
    def _body(model: str, request: Forwarded, changed: Json) -> bytes:
        fields = request.options | changed
        return request.body({"model": model} | {key: v for key, v in fields.items() if v is not None})

    def _translated(self, call: Call) -> Forwarded:
        """A request that was made for Triton."""
        generation, tensors = call.request.generation, call.request.tensors
        if generation:
            return self._translated_generation(generation)
        if not (tensors and Task.EMBED in call.model.tasks):
            name = call.model.name
            raise Unavailable(f"'{name}' is neither an LLM nor an embedder, so a URL cannot stand in for it")
        texts = [text.decode(errors="replace") for text in unpack_strings(tensors.data("text") or b"")]
        return Forwarded("embeddings", members({"input": texts}))

    def _translated_generation(self, generation: Generation) -> Forwarded:
        messages, prompt = generation.messages, (generation.text or b"").decode(errors="replace")
        if not (messages or prompt):
            raise Unavailable(f"{self._client.name} cannot take another model's token ids")
        given = {"max_tokens": DEFAULT_MAX_TOKENS, **generation.options, "stream": True}
        fields = {key: value for key, value in given.items() if value is not None}
        if messages:
            fields.pop("structured_outputs", None)
            if "logprobs" in fields:
                fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
        fields |= {"messages": messages, **generation.chat_fields} if messages else {"prompt": prompt}
        return Forwarded.of("chat/completions" if messages else "completions", fields)


class _CallsAsText:
    """Writes a server's tool calls as a model would, so that every answer's are found in the same way."""

    _is_open = _has_arguments = False

    def add(self, call: Json) -> str:
        function, text = call.get("function") or {}, ""
        if name := function.get("name"):
            text = f'{self.end()}{{"name": {json.dumps(name)}, "arguments": '
            self._is_open, self._has_arguments = True, False
        self._has_arguments |= bool(function.get("arguments"))
        return text + (function.get("arguments") or "")

    def end(self) -> str:
        return "" if not self._is_open else "}" if self._has_arguments else "{}}"


class _Reader:
    """One try of a call. It hands on the answer as the server wrote it, or in the form that was asked for."""

    has_answered = False

    def __init__(self, call: Call, model: str, request: Forwarded, client: Client) -> None:
        self.model, self._call, self._request, self._client = model, call, request, client

    async def exchange(self, body: bytes) -> None:
        call = self._call
        # Only a first try is given up for its model's silence, in case the request is just slow.
        tag = None if call.is_retry else call.model.name
        async with self._client.call(self._request.route, body, call.metadata, tag) as response:
            if call.request.forwarded:
                await (self._pass_events if self._request.streams else self._pass_whole)(response)
            elif call.request.generation:
                await self._read_text(response, call.request.generation)
            else:
                self._read_vectors(json.loads(await read(response)))

    def _publish(self, size_bytes: int, **fields: Any) -> None:
        self.has_answered = True
        self._call.on_chunk(ResponseChunk(self.model, size_bytes, **fields))

    async def _pass_whole(self, response: aiohttp.ClientResponse) -> None:
        answer = await read(response)
        usage = usage_of_whole(answer, self._request.route)
        prompt_tokens, tokens = usage or (None, self._call.request.output_tokens)
        self._publish(len(answer), verbatim=answer, tokens=tokens, prompt_tokens=prompt_tokens)

    async def _pass_events(self, response: aiohttp.ClientResponse) -> None:
        """What comes before the first token is held, so that until then the request can still be moved."""
        shows_usage = self._request.options.get("stream_options", {}).get("include_usage")
        held, published, seen, usage = list[bytes](), 0, 0, None
        async for events in events_of(response, self._client):
            for event in events:
                seen += event.outputs
                if reported := usage_in(event.data):
                    usage, seen = reported, reported.output_tokens
                if shows_usage or not event.is_only_usage:
                    held.append(event.raw)
            if seen or self.has_answered:
                self._pass(held, seen - published, usage and usage.prompt_tokens)
                published = seen
        if held:
            self._pass(held, 0, usage and usage.prompt_tokens)

    def _pass(self, held: list[bytes], tokens: int, prompt_tokens: int | None) -> None:
        raw = b"".join(held)
        held.clear()
        self._publish(len(raw), verbatim=raw, tokens=tokens, prompt_tokens=prompt_tokens)

    async def _read_text(self, response: aiohttp.ClientResponse, generation: Generation) -> None:
        unsent = (generation.text or b"").decode(errors="replace") if generation.echoes else ""
        finish_reason, pieces, published, usage = "stop", 0, 0, None
        logprobs: list[TokenLogprob] = []
        calls = _CallsAsText()
        async for events in events_of(response, self._client):
            for event in events:
                usage = usage_in(event.data) or usage
                for choice in event.data.get("choices") or ():
                    delta = choice.get("delta") or {}
                    text = choice.get("text") or delta.get("content") or ""
                    text += "".join(map(calls.add, delta.get("tool_calls") or ()))
                    logprobs += logprobs_in(choice)
                    finish_reason = choice.get("finish_reason") or finish_reason
                    unsent, pieces = unsent + text, pieces + bool(text)
            if unsent and generation.streams:
                self._publish(len(unsent), tokens=pieces - published, text=unsent, logprobs=logprobs)
                unsent, published, logprobs = "", pieces, []
        unsent += calls.end()
        prompt_tokens, tokens = usage or (self._call.request.prompt_tokens, pieces)
        last = {"finish_reason": str(finish_reason), "prompt_tokens": prompt_tokens, "logprobs": logprobs}
        self._publish(len(unsent), tokens=max(0, tokens - published), text=unsent, **last)

    def _read_vectors(self, answer: Json) -> None:
        rows = [array("f", row["embedding"]) for row in sorted(answer["data"], key=lambda row: row["index"])]
        tensors = self._call.request.tensors
        asked = len(unpack_strings((tensors and tensors.data("text")) or b""))
        if len(rows) != asked or len(set(map(len, rows))) != 1:
            raise ValueError("the vectors do not fit the texts")
        data = b"".join(rows)
        self._publish(len(data), outputs=[Tensor("embedding", "FP32", [len(rows), len(rows[0])], data)])
