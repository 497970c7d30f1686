"""KServe v2 inference over HTTP: `infer`, `generate` and `generate_stream`."""

from collections.abc import AsyncIterator
from typing import Any

from control_plane.gateway.errors import Failed, Invalid, RequestError
from control_plane.gateway.frontends.exchange import Exchange
from control_plane.gateway.frontends.json_text import INLINE_JSON_BYTES, INLINE_TENSOR_BYTES
from control_plane.gateway.frontends.kserve import generate_json, inference, json_tensors
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import ResponseChunk
from control_plane.gateway.requests.tensors import TensorRequest

_HEADER_LENGTH = "inference-header-content-length"


def error_body(error: RequestError) -> dict[str, Any]:
    return {"error": str(error)}


async def infer(exchange: Exchange) -> None:
    exchange.authenticate()
    body, version = await exchange.body(), exchange.path.get("version", "")
    if (header_length := exchange.headers.get(_HEADER_LENGTH)) == "0":
        info = (await exchange.gateway.pipeline.model(exchange.path["model"])).info
        request, binary = json_tensors.read_raw_request(body, info, version)
    elif (json_bytes := json_tensors.json_length(body, header_length)) > INLINE_JSON_BYTES:
        request, binary = await exchange.parse_elsewhere(json_tensors.read_request, body, json_bytes, version)
    else:
        request, binary = json_tensors.read_request(body, json_bytes, version)
    del body
    gateway, hint = exchange.gateway, "generate, generate_stream or a gRPC stream"
    with await inference.submit(
        gateway, exchange.hand_over(), exchange.path["model"], request, hint
    ) as reply:
        (chunk,) = await reply.collect()
        if chunk.size_bytes > INLINE_TENSOR_BYTES and binary.json_bytes(chunk) > INLINE_TENSOR_BYTES:
            head, attached = await gateway.offload.run(json_tensors.write_response, chunk, request.id, binary)
        else:
            head, attached = json_tensors.write_response(chunk, request.id, binary)
    if not attached:
        exchange.respond(head, headers=reply.headers)
        return
    headers = {**reply.headers, _HEADER_LENGTH: str(len(head))}
    exchange.respond(b"".join([head, *attached]), headers=headers, media_type="application/octet-stream")


async def generate(exchange: Exchange) -> None:
    request = await _read_generate(exchange)
    if request.flag("stream"):
        raise Invalid("generate gives one response: use generate_stream, or leave stream out")
    with await _submit(exchange, request) as reply:
        chunks = await reply.collect()
        if len(chunks) != 1:
            raise Failed(
                f"generate expects one response, but the model gave {len(chunks)}: use generate_stream"
            )
        exchange.respond(await _generated(exchange, chunks[0], request, reply), headers=reply.headers)


async def generate_stream(exchange: Exchange) -> None:
    request = await _read_generate(exchange)
    with await _submit(exchange, request) as reply:

        async def events() -> AsyncIterator[bytes]:
            async for _, chunk in reply:
                yield await _generated(exchange, chunk, request, reply)

        await reply.ready()
        await exchange.send_events(events(), reply, error_body)


async def _submit(exchange: Exchange, request: TensorRequest) -> Reply:
    return await inference.submit(
        exchange.gateway, exchange.hand_over(), exchange.path["model"], request, None
    )


async def _read_generate(exchange: Exchange) -> TensorRequest:
    exchange.authenticate()
    body = await exchange.body()
    info = (await exchange.gateway.pipeline.model(exchange.path["model"])).info
    arguments = info.inputs, info.generates, exchange.path.get("version", "")
    if len(body) > INLINE_JSON_BYTES:
        return await exchange.parse_elsewhere(generate_json.read_request, body, *arguments)
    return generate_json.read_request(body, *arguments)


async def _generated(exchange: Exchange, chunk: ResponseChunk, request: TensorRequest, reply: Reply) -> bytes:
    chunk = inference.in_tensors(chunk, request, reply)
    if chunk.size_bytes > INLINE_TENSOR_BYTES:
        return await exchange.gateway.offload.run(generate_json.write_response, chunk, request.id)
    return generate_json.write_response(chunk, request.id)
