"""Fallbacks at OpenAI-compatible URLs, made to answer in the tensors of the model that was asked for."""

import json
import struct
import time
from typing import Any

import aiohttp
from tritonclient.grpc import service_pb2

from control_plane.gateway import tensors
from control_plane.gateway.errors import TOO_LONG, Invalid, RequestError, Shed, TooLong, Unavailable
from control_plane.gateway.models.tokenizer import Message
from control_plane.gateway.requests.execution import Execution, run_together
from control_plane.gateway.requests.request import Event, Part, Work
from control_plane.gateway.upstreams.model_info import ModelInfo
from control_plane.gateway.upstreams.triton import Metadata
from control_plane.model_contract.sampling import DEFAULT_MAX_TOKENS, written_sampling
from control_plane.spec.gateway import Fallback

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=120, connect=30)
_MAX_CONNECTIONS = 256
Outputs = dict[str, tuple[str, list[int], bytes]]


class RemoteModels:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def run(
        self, flight: Execution, remote: Fallback, asked: ModelInfo, work: Work, metadata: Metadata
    ) -> None:
        if not (asked.is_llm or asked.is_embedder):
            raise Unavailable(
                f"'{asked.name}' is neither an LLM nor an embedder, so a URL cannot stand in for it"
            )
        if self._session is None:
            # No cookies: one tenant's must not ride along with another's request.
            self._session = aiohttp.ClientSession(
                timeout=_TIMEOUT,
                connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        headers = dict(metadata)
        if remote.key:
            headers["authorization"] = f"Bearer {remote.key.get_secret_value()}"
        flight.sent_at = flight.sent_at or time.monotonic()
        calls = [
            _Call(self._session, remote, headers, flight, index, part)
            for index, part in enumerate(work.parts)
        ]
        try:
            await run_together(
                call.generate(work.messages) if asked.is_llm else call.embed() for call in calls
            )
        except (
            aiohttp.ClientError,
            TimeoutError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            struct.error,
        ) as error:
            problem = f"the fallback '{remote.model}' gave no usable answer ({type(error).__name__})"
            raise Unavailable(problem, retry_after_s=1) from None


class _Call:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        remote: Fallback,
        headers: dict[str, str],
        flight: Execution,
        index: int,
        part: Part,
    ) -> None:
        self._session, self._remote, self._headers = session, remote, headers
        self._flight, self._index, self._part = flight, index, part

    async def embed(self) -> None:
        request = self._part.request
        raw = request.raw_input_contents
        texts = tensors.unpack_strings(raw[0]) if raw else request.inputs[0].contents.bytes_contents
        async with await self._post("embeddings", {"input": [text.decode() for text in texts]}) as response:
            rows = sorted((await response.json())["data"], key=lambda row: row["index"])
        width = len(rows[len(texts) - 1]["embedding"])
        packed = b"".join(struct.pack(f"<{width}f", *row["embedding"]) for row in rows)
        self._publish({"embedding": ("FP32", [len(rows), width], packed)}, 0)

    async def generate(self, messages: list[Message] | None) -> None:
        request = self._part.request
        sampling = written_sampling(
            tensors.input_string(request, "sampling_parameters"), tensors.parameter_values(request.parameters)
        )
        body = {
            key: value
            for key, value in {"max_tokens": DEFAULT_MAX_TOKENS, **sampling}.items()
            if value is not None
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        prompt = self._part.prompt_text or (tensors.input_string(request, "text_input") or b"").decode()
        if not (messages or prompt):
            raise Unavailable(f"the fallback '{self._remote.model}' cannot take another model's token ids")
        body |= {"messages": messages} if messages else {"prompt": prompt}
        echoes = not self._part.streams and not tensors.input_flag(request, "exclude_input_in_output")
        unsent, finish_reason, pieces = prompt if echoes else "", None, 0
        usage: dict[str, int] = {}
        async with await self._post("chat/completions" if messages else "completions", body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = json.loads(line[5:])
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    text = (choice["delta"].get("content") if messages else choice["text"]) or ""
                    finish_reason = choice.get("finish_reason") or finish_reason
                    unsent += text
                    pieces += bool(text)
                    if text and self._part.streams:
                        self._publish_text(unsent, None, 1)
                        unsent = ""
        if finish_reason is None:
            raise ValueError("the stream broke off")
        prompt_tokens = self._flight.source.prompt_tokens
        prompt_tokens[self._index] = usage.get("prompt_tokens", prompt_tokens[self._index])
        uncounted = usage.get("completion_tokens", pieces) - (pieces if self._part.streams else 0)
        self._publish_text(unsent, finish_reason, max(0, uncounted))

    async def _post(self, path: str, body: dict[str, Any]) -> aiohttp.ClientResponse:
        response = await self._session.post(
            f"{self._remote.url}/{path}",
            json={**body, "model": self._remote.model},
            headers=self._headers,
            allow_redirects=False,
        )
        if response.status == 200:
            return response
        async with response:
            raise self._refusal(response.status, (await response.content.read(4000)).decode(errors="replace"))

    def _refusal(self, status: int, text: str) -> RequestError:
        name = f"the fallback '{self._remote.model}'"
        if status in (400, 422):
            return (TooLong if TOO_LONG.search(text) else Invalid)(
                f"{name} refused the request: {text[:400]}"
            )
        # Other bodies are not passed on, since they may quote the fallback's key.
        return (Shed if status == 429 else Unavailable)(
            f"{name} answered with status {status}", retry_after_s=1
        )

    def _publish_text(self, text: str, finish_reason: str | None, tokens: int) -> None:
        extras: Outputs = {
            "finish_reason": ("BYTES", [1], tensors.pack_strings([str(finish_reason).encode()])),
            "num_input_tokens": (
                "UINT32",
                [1],
                struct.pack("<I", self._flight.source.prompt_tokens[self._index]),
            ),
            "num_output_tokens": ("UINT32", [1], struct.pack("<I", tokens)),
        }
        asked = {
            name: output
            for name, output in extras.items()
            if tensors.input_flag(self._part.request, f"return_{name}") and name != self._part.hidden_output
        }
        self._publish(
            {"text_output": ("BYTES", [1], tensors.pack_strings([text.encode()])), **asked},
            tokens,
            final=finish_reason is not None,
        )

    def _publish(self, outputs: Outputs, tokens: int, *, final: bool = True) -> None:
        response = service_pb2.ModelInferResponse(model_name=self._remote.model, id=self._part.request.id)
        response.parameters["triton_final_response"].bool_param = final
        for name, (datatype, shape, raw) in outputs.items():
            response.outputs.add(name=name, datatype=datatype, shape=shape)
            response.raw_output_contents.append(raw)
        self._flight.publish(Event(self._index, response, tokens, response.ByteSize()))
