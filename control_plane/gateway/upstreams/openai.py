"""An OpenAI-compatible server as an upstream, which stands in for an LLM or an embedder."""

import json
import struct
from typing import Any

import aiohttp

from control_plane.gateway.errors import TOO_LONG_FOR_VLLM, Invalid, RequestError, Shed, TooLong, Unavailable
from control_plane.gateway.requests.request import Generation, ResponseChunk
from control_plane.gateway.requests.tensors import Tensor, unpack_strings
from control_plane.gateway.upstreams.upstream import Call, Task, Upstream
from control_plane.model_contract.sampling import DEFAULT_MAX_TOKENS
from control_plane.spec.gateway import Fallback

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=120, connect=30)
_MAX_CONNECTIONS = 256
_UNUSABLE = (
    aiohttp.ClientError,
    TimeoutError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    struct.error,
)


class OpenAiUpstream(Upstream):
    def __init__(self, server: Fallback) -> None:
        self._server, self._name = server, f"the fallback '{server.model}'"
        # No cookies: one tenant's must not ride along with another's request.
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {server.key.get_secret_value()}"} if server.key else None,
            timeout=_TIMEOUT,
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def infer(self, call: Call) -> None:
        request = call.request
        try:
            if request.generation:
                await self._generate(call, request.generation)
            elif request.tensors and Task.EMBED in call.model.tasks:
                await self._embed(call, unpack_strings(request.tensors.data("text") or b""))
            else:
                name = call.model.name
                raise Unavailable(
                    f"'{name}' is neither an LLM nor an embedder, so a URL cannot stand in for it"
                )
        except _UNUSABLE as error:
            problem = f"{self._name} gave no usable answer ({type(error).__name__})"
            raise Unavailable(problem, retry_after_s=1) from None

    async def close(self) -> None:
        await self._session.close()

    async def _embed(self, call: Call, texts: list[bytes]) -> None:
        async with await self._post(
            call, "embeddings", {"input": [text.decode() for text in texts]}
        ) as response:
            rows = sorted((await response.json())["data"], key=lambda row: row["index"])
        width = len(rows[len(texts) - 1]["embedding"])
        data = b"".join(struct.pack(f"<{width}f", *row["embedding"]) for row in rows)
        embedding = Tensor("embedding", "FP32", [len(rows), width], data)
        call.on_chunk(ResponseChunk(self._server.model, len(data), outputs=[embedding]))

    async def _generate(self, call: Call, generation: Generation) -> None:
        options = {"max_tokens": DEFAULT_MAX_TOKENS, **generation.options}
        body = {key: value for key, value in options.items() if value is not None}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        messages, prompt = generation.messages, (generation.text or b"").decode()
        if not (messages or prompt):
            raise Unavailable(f"{self._name} cannot take another model's token ids")
        body |= {"messages": messages} if messages else {"prompt": prompt}
        unsent, finish_reason, pieces = prompt if generation.echoes else "", None, 0
        usage: dict[str, int] = {}
        async with await self._post(
            call, "chat/completions" if messages else "completions", body
        ) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                usage = event.get("usage") or usage
                for choice in event["choices"]:
                    text = (choice["delta"].get("content") if messages else choice["text"]) or ""
                    finish_reason = choice.get("finish_reason") or finish_reason
                    unsent += text
                    pieces += bool(text)
                    if text and generation.streams:
                        call.on_chunk(ResponseChunk(self._server.model, len(line), tokens=1, text=unsent))
                        unsent = ""
        if finish_reason is None:
            raise ValueError("the stream broke off")
        uncounted = int(usage.get("completion_tokens", pieces)) - (pieces if generation.streams else 0)
        last = ResponseChunk(self._server.model, len(unsent), tokens=max(0, uncounted), text=unsent)
        prompt_tokens = int(usage.get("prompt_tokens", call.request.prompt_tokens))
        call.on_chunk(last._replace(finish_reason=str(finish_reason), prompt_tokens=prompt_tokens))

    async def _post(self, call: Call, path: str, body: dict[str, Any]) -> aiohttp.ClientResponse:
        response = await self._session.post(
            f"{self._server.url}/{path}",
            json={**body, "model": self._server.model},
            headers=dict(call.metadata),
            allow_redirects=False,
        )
        if response.status == 200:
            return response
        async with response:
            raise self._refusal(response.status, (await response.content.read(4000)).decode(errors="replace"))

    def _refusal(self, status: int, body: str) -> RequestError:
        if status in (400, 422):
            # OpenAI and Headway give that reason as the error's code.
            is_too_long = f'"{TooLong.reason}"' in body or TOO_LONG_FOR_VLLM.search(body)
            return (TooLong if is_too_long else Invalid)(f"{self._name} refused the request: {body[:400]}")
        # Other bodies are not passed on, since they may quote the fallback's key.
        kind = Shed if status == 429 else Unavailable
        return kind(f"{self._name} answered with status {status}", retry_after_s=1)
