"""What KServe's gRPC and HTTP front ends share: from a request in tensors to the tensors of its answer."""

import math
import struct
from array import array
from dataclasses import replace

from control_plane.gateway.auth import Arrival
from control_plane.gateway.errors import Invalid, TooLong
from control_plane.gateway.gateway import Gateway
from control_plane.gateway.models.model import Model
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import Generation, InferenceRequest, ResponseChunk, SubRequest
from control_plane.gateway.requests.tensors import Tensor, TensorRequest
from control_plane.gateway.upstreams.protobuf import FINAL_PARAMETER
from control_plane.model_contract.hints import PREFIX
from control_plane.model_contract.sampling import written_sampling

MAX_PROMPT_IDS = 1_000_000


async def submit(
    gateway: Gateway, arrival: Arrival, name: str, request: TensorRequest, streaming_hint: str | None
) -> Reply:
    """With a `streaming_hint`, the call carries one response, and the hint says what to use for more."""
    # A client must not name its own urgency to the engine.
    if given := request.parameters:
        request.parameters = {key: value for key, value in given.items() if not key.startswith(PREFIX)}

    async def build(model: Model, asked: Model) -> InferenceRequest:
        if not arrival.tenant.is_admin and request.uses_shared_memory:
            gateway.settings.auth.require_admin(arrival.tenant, "shared memory")
        if streaming_hint and model.info.streams:
            raise Invalid(f"'{model.info.name}' is a decoupled model: use {streaming_hint}")
        own = request if model is asked else replace(request, version="")
        if not model.info.generates:
            return InferenceRequest([model.tensor_request(own)])
        return InferenceRequest([await _generation_request(own, model, asked)])

    return await gateway.pipeline.submit(arrival, name, build, request.parameters.get("priority", 0))


def in_tensors(chunk: ResponseChunk, request: TensorRequest, reply: Reply) -> ResponseChunk:
    """Text from a fallback is given the outputs of the model that was asked for."""
    if chunk.text is None:
        return chunk
    prompt_tokens = reply.execution.source.prompt_tokens[0]
    reports = (
        Tensor.of_strings("finish_reason", [1], [str(chunk.finish_reason).encode()]),
        Tensor("num_input_tokens", "UINT32", [1], struct.pack("<I", prompt_tokens)),
        Tensor("num_output_tokens", "UINT32", [1], struct.pack("<I", chunk.tokens)),
    )
    outputs = [Tensor.of_strings("text_output", [1], [chunk.text.encode(errors="replace")])]
    outputs += (tensor for tensor in reports if request.flag(f"return_{tensor.name}"))
    return chunk._replace(outputs=outputs, parameters={FINAL_PARAMETER: chunk.finish_reason is not None})


async def _generation_request(request: TensorRequest, model: Model, asked: Model) -> SubRequest:
    ids = next((tensor for tensor in request.inputs if tensor.name == "input_ids"), None)
    if ids and not model.takes_ids_of(asked):
        text = Tensor.of_strings("text_input", model.info.single_shape("text_input"), [_text_of(ids, asked)])
        request = replace(request, inputs=[text if tensor is ids else tensor for tensor in request.inputs])
    rows = model.info.checked_rows(request)
    streams, prompt = bool(request.flag("stream")), request.string("text_input")
    generation = Generation(
        prompt,
        request.data("input_ids"),
        written_sampling(request.string("sampling_parameters"), request.parameters),
        streams=streams,
        echoes=not (streams or request.flag("exclude_input_in_output")),
    )
    if prompt is not None:
        return model.generation_request(generation, await model.count_prompt(prompt), request, rows)
    if ids is None:
        raise Invalid("give the prompt as either text_input or input_ids")
    return model.generation_request(generation, max(1, math.prod(ids.shape)), request, rows)


def _text_of(ids: Tensor, asked: Model) -> bytes:
    data = ids.data or b""
    if ids.datatype != "INT32" or len(data) % 4:
        raise Invalid("input_ids must hold INT32 values")
    if len(data) > 4 * MAX_PROMPT_IDS:
        raise TooLong(f"input_ids is longer than the limit of {MAX_PROMPT_IDS:,} tokens")
    return asked.required_codec.decode(array("i", data).tolist()).encode()
