"""KServe v2 inference over HTTP: `infer`, `generate` and `generate_stream`."""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from typing import Any

from control_plane.gateway.errors import Failed, Invalid, RequestError
from control_plane.gateway.frontends.exchange import Exchange, parse_json_object, to_json
from control_plane.gateway.frontends.kserve import inference, json_tensors
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import ResponseChunk
from control_plane.gateway.requests.tensors import Tensor, TensorRequest
from control_plane.gateway.upstreams.upstream import ModelInfo

_HEADER_LENGTH = "inference-header-content-length"
# Larger bodies are converted on another thread, so that other requests get their turns meanwhile.
_INLINE_BYTES = 256 * 1024


def error_body(error: RequestError) -> dict[str, Any]:
    return {"error": str(error)}


async def infer(exchange: Exchange) -> None:
    exchange.authenticate()
    body, request = await exchange.body(), TensorRequest(version=exchange.path.get("version", ""))
    arguments = (body, exchange.headers.get(_HEADER_LENGTH), request)
    large = len(body) > _INLINE_BYTES
    binary = (
        await asyncio.to_thread(json_tensors.read_request, *arguments)
        if large
        else json_tensors.read_request(*arguments)
    )
    del body, arguments
    with await _submit(exchange, request, "generate, generate_stream or a gRPC stream") as reply:
        (chunk,) = await reply.collect()
    head, attached = json_tensors.write_response(chunk, request.id, binary)
    if not attached:
        await exchange.respond(head, headers=reply.headers)
        return
    headers = reply.headers | {_HEADER_LENGTH: str(len(head))}
    await exchange.respond(
        b"".join([head, *attached]), headers=headers, media_type="application/octet-stream"
    )


async def generate(exchange: Exchange) -> None:
    request = await _read_generate(exchange)
    if request.flag("stream"):
        raise Invalid("generate gives one response: use generate_stream, or leave stream out")
    with await _submit(exchange, request, None) as reply:
        chunks = await reply.collect()
    if len(chunks) != 1:
        raise Failed(f"generate expects one response, but the model gave {len(chunks)}: use generate_stream")
    await exchange.respond(_generated(chunks[0], request, reply), headers=reply.headers)


async def generate_stream(exchange: Exchange) -> None:
    request = await _read_generate(exchange)
    with await _submit(exchange, request, None) as reply:

        async def events() -> AsyncIterator[bytes]:
            async for _, chunk in reply:
                yield _generated(chunk, request, reply)

        await reply.ready()
        await exchange.send_events(events(), reply.headers, error_body)


async def _submit(exchange: Exchange, request: TensorRequest, streaming_hint: str | None) -> Reply:
    name = exchange.path["model"]
    return await inference.submit(exchange.gateway, exchange.hand_over(), name, request, streaming_hint)


async def _read_generate(exchange: Exchange) -> TensorRequest:
    """As in Triton, a key that names an input is that input, and any other is a parameter."""
    exchange.authenticate()
    written, request = (
        parse_json_object(await exchange.body()),
        TensorRequest(version=exchange.path.get("version", "")),
    )
    info = (await exchange.gateway.pipeline.model(exchange.path["model"])).info
    request.id = json_tensors.checked_text(written.pop("id", ""), "id")
    parameters = written.pop("parameters", None) or {}
    if not isinstance(parameters, dict):
        raise Invalid("parameters must be a JSON object")
    fields = parameters | written
    if info.generates:
        _gather_sampling(fields, info)
    for name in [name for name in fields if name in info.inputs]:
        spec = info.inputs[name]
        raw, count = json_tensors.encode_values(fields.pop(name), spec.datatype, name)
        request.inputs.append(Tensor(name, spec.datatype, _shape_for(spec.dims, count, name), raw))
    request.parameters = json_tensors.checked_parameters(fields)
    return request


def _gather_sampling(fields: dict[str, Any], info: ModelInfo) -> None:
    """Sampling parameters may be an object, and `stop` a list, though Triton's parameters take neither."""
    if "sampling_parameters" not in fields and isinstance(fields.get("stop"), list):
        names = [name for name in fields if name not in info.inputs and name not in ("priority", "timeout")]
        fields["sampling_parameters"] = {name: fields.pop(name) for name in names}
    if isinstance(fields.get("sampling_parameters"), dict):
        fields["sampling_parameters"] = json.dumps(fields["sampling_parameters"])


def _shape_for(dims: tuple[int, ...], count: int, name: str) -> list[int]:
    """The last variable dimension takes up the values."""
    shape = [1 if size < 0 else size for size in dims]
    if -1 in dims:
        shape[len(dims) - 1 - dims[::-1].index(-1)] = count // max(math.prod(shape), 1)
    if math.prod(shape) != count:
        raise Invalid(f"the input '{name}' has {count} values, which do not fill its shape {list(dims)}")
    return shape


def _generated(chunk: ResponseChunk, request: TensorRequest, reply: Reply) -> bytes:
    chunk = inference.in_tensors(chunk, request, reply)
    written = json_tensors.response_head(chunk, request.id)
    written |= {key: value for key, value in chunk.parameters.items() if not key.startswith("triton_")}
    for tensor in chunk.outputs:
        values = json_tensors.decode_values(tensor.data or b"", tensor.datatype)
        written[tensor.name] = values[0] if len(values) == 1 else values
    return to_json(written)
