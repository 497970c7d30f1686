"""KServe v2 inference over HTTP: `infer`, `generate` and `generate_stream`."""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from typing import Any

from control_plane.gateway import json_tensors, kserve, tensors
from control_plane.gateway.errors import Failed, Invalid, RequestError
from control_plane.gateway.frontends.exchange import Exchange, parse_json_object, to_json
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.tensors import InferRequest, InferResponse
from control_plane.gateway.upstreams.model_info import ModelInfo

_HEADER_LENGTH = "inference-header-content-length"
# Larger bodies are converted on another thread, so that other requests get their turns meanwhile.
_INLINE_BYTES = 256 * 1024


def error_body(error: RequestError) -> dict[str, Any]:
    return {"error": str(error)}


async def infer(exchange: Exchange) -> None:
    exchange.authenticate()
    body, request = await exchange.body(), _new_request(exchange)
    arguments = (body, exchange.headers.get(_HEADER_LENGTH), request)
    large = len(body) > _INLINE_BYTES
    wishes = (
        await asyncio.to_thread(json_tensors.read_request, *arguments)
        if large
        else json_tensors.read_request(*arguments)
    )
    del body, arguments
    with await _submit(exchange, request, "generate, generate_stream or a gRPC stream") as reply:
        (event,) = await reply.collect()
    head, attached = json_tensors.write_response(kserve.response_for(request.id, event), wishes)
    if not attached:
        await exchange.respond(head, headers=reply.headers)
        return
    headers = reply.headers | {_HEADER_LENGTH: str(len(head))}
    await exchange.respond(
        b"".join([head, *attached]), headers=headers, media_type="application/octet-stream"
    )


async def generate(exchange: Exchange) -> None:
    request = await _read_generate(exchange)
    if tensors.input_flag(request, "stream"):
        raise Invalid("generate gives one response: use generate_stream, or leave stream out")
    with await _submit(exchange, request, None) as reply:
        events = await reply.collect()
    if len(events) != 1:
        raise Failed(f"generate expects one response, but the model gave {len(events)}: use generate_stream")
    await exchange.respond(_generated(kserve.response_for(request.id, events[0])), headers=reply.headers)


async def generate_stream(exchange: Exchange) -> None:
    request = await _read_generate(exchange)
    with await _submit(exchange, request, None) as reply:

        async def events() -> AsyncIterator[bytes]:
            async for event in reply:
                yield _generated(kserve.response_for(request.id, event))

        await reply.ready()
        await exchange.send_events(events(), reply.headers, error_body)


def _new_request(exchange: Exchange) -> InferRequest:
    request = tensors.new_request(exchange.path["model"])
    request.model_version = exchange.path.get("version", "")
    return request


async def _submit(exchange: Exchange, request: InferRequest, streaming_hint: str | None) -> Reply:
    assert exchange.tenant
    exchange.counted = True
    return await kserve.submit(
        exchange.pipeline,
        request,
        exchange.tenant,
        exchange.headers,
        exchange.arrived_at,
        streaming_hint=streaming_hint,
    )


async def _read_generate(exchange: Exchange) -> InferRequest:
    """As in Triton, a key that names an input is that input, and any other is a parameter."""
    exchange.authenticate()
    written, request = parse_json_object(await exchange.body()), _new_request(exchange)
    info = (await exchange.pipeline.model(request.model_name)).info
    request.id = json_tensors.checked_text(written.pop("id", ""), "id")
    parameters = written.pop("parameters", None) or {}
    if not isinstance(parameters, dict):
        raise Invalid("parameters must be a JSON object")
    fields = parameters | written
    if info.is_llm:
        _gather_sampling(fields, info)
    for name in [name for name in fields if name in info.inputs]:
        spec = info.inputs[name]
        raw, count = json_tensors.encode_values(fields.pop(name), spec.datatype, name)
        tensors.add_input(request, name, spec.datatype, _shape_for(spec.dims, count, name), raw)
    tensors.set_parameter_values(request.parameters, fields)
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


def _generated(response: InferResponse) -> bytes:
    written = json_tensors.response_head(response)
    parameters = tensors.parameter_values(response.parameters)
    written |= {key: value for key, value in parameters.items() if not key.startswith("triton_")}
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=False):
        values = json_tensors.decode_values(raw, tensor.datatype)
        written[tensor.name] = values[0] if len(values) == 1 else values
    return to_json(written)
