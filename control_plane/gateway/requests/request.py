"""A client's request as the pipeline carries it: one or more calls to a model, with their costs."""

import hashlib
import json
import math
import zlib
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from control_plane.gateway import tensors
from control_plane.gateway.errors import Invalid, TooLong
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.sequences import SequenceStep
from control_plane.gateway.models.tokenizer import BYTES_PER_TOKEN, Message
from control_plane.gateway.tensors import InferRequest, InferResponse
from control_plane.model_contract.hints import PREFIX
from control_plane.model_contract.sampling import DEFAULT_MAX_TOKENS, parse_sampling, written_sampling

# What is charged in advance for an answer that may run to the end of the context.
_OPEN_ENDED_TOKENS = 256
# A longer prompt is not tokenized by the gateway, only estimated.
_MAX_COUNTED_BYTES = 1_000_000
MAX_PROMPT_IDS = 1_000_000
_PREFIX_BLOCK_BYTES, _MAX_PREFIX_BYTES = 128, 32_768
# These decide when a request runs, never what it answers.
_SCHEDULING_PARAMETERS = ("priority", "timeout")


@dataclass(slots=True)
class Part:
    """One call to a model."""

    request: InferRequest
    rows: int
    prompt_tokens: int  # or rows, for a model without text
    output_tokens: int = 0  # expected
    streams: bool = False
    deterministic: bool = True
    sequence: SequenceStep | None = None
    # An output that the gateway asked for, and the client did not.
    hidden_output: str | None = None
    # For a fallback at a URL, when the request holds token ids.
    prompt_text: str | None = None
    # Not raised at once, because a fallback may have a longer context.
    too_long: TooLong | None = None


@dataclass(slots=True)
class Work:
    parts: list[Part]
    # For a fallback that applies its own chat template.
    messages: list[Message] | None = None
    dropped_messages: int = 0

    @property
    def expected_tokens(self) -> int:
        return sum(part.prompt_tokens + part.output_tokens for part in self.parts)

    @property
    def too_long(self) -> TooLong | None:
        return next((part.too_long for part in self.parts if part.too_long), None)

    def source(self, model: str) -> "Source":
        return Source(model, [part.prompt_tokens for part in self.parts], self.dropped_messages)

    def digest(self) -> bytes:
        """Of everything in the requests that can affect their answers."""
        digest = hashlib.sha256(str(self.dropped_messages).encode())
        for part in self.parts:
            essence = type(part.request)()
            essence.CopyFrom(part.request)
            essence.ClearField("id")
            for key in _SCHEDULING_PARAMETERS:
                essence.parameters.pop(key, None)
            digest.update(hashlib.sha256(essence.SerializeToString(deterministic=True)).digest())
            digest.update(b"1" if part.hidden_output else b"0")
        return digest.digest()


@dataclass(frozen=True, slots=True)
class Event:
    """A response to one part. Several callers may share it, so none may change it."""

    part: int
    response: InferResponse
    tokens: int
    size_bytes: int


@dataclass(slots=True)
class Source:
    """Where an answer came from."""

    model: str
    prompt_tokens: list[int] = field(default_factory=list)
    dropped_messages: int = 0


# Makes the work for the model that is to be tried, given the one that was asked for.
Builder = Callable[[Model, Model], Awaitable[Work]]


def uses_shared_memory(request: InferRequest) -> bool:
    return any("shared_memory_region" in tensor.parameters for tensor in (*request.inputs, *request.outputs))


def prefix_keys(tenant: str, request: InferRequest) -> tuple[int, ...]:
    """Only for routing, so a collision costs nothing but a cache hit."""
    prompt = tensors.input_string(request, "text_input") or b""
    for tensor, raw in zip(request.inputs, request.raw_input_contents, strict=False):
        prompt = raw if tensor.name == "input_ids" else prompt
    key, keys = zlib.crc32(tenant.encode()), []
    for end in range(_PREFIX_BLOCK_BYTES, min(len(prompt), _MAX_PREFIX_BYTES) + 1, _PREFIX_BLOCK_BYTES):
        keys.append(key := zlib.crc32(prompt[end - _PREFIX_BLOCK_BYTES : end], key))
    return tuple(keys)


def kserve_builder(request: InferRequest) -> Builder:
    for key in [key for key in request.parameters if key.startswith(PREFIX)]:
        # A client must not name its own urgency to the engine.
        del request.parameters[key]

    async def build(model: Model, asked: Model) -> Work:
        own = request
        if model is not asked or model.info.is_llm:
            own = type(request)()
            own.CopyFrom(request)
        if model is not asked:
            own.model_name, own.model_version = model.info.name, ""
        if model.info.is_llm and not takes_ids(model, asked):
            _ids_to_text(own, model, asked)
        return Work([await make_part(model, own)])

    return build


def takes_ids(model: Model, asked: Model) -> bool:
    """Token ids are in the vocabulary of the model that was asked for."""
    return model is asked and "input_ids" in model.info.inputs


def _ids_to_text(request: InferRequest, model: Model, asked: Model) -> None:
    for index, tensor in enumerate(request.inputs):
        if tensor.name != "input_ids":
            continue
        raw = request.raw_input_contents
        if tensor.datatype != "INT32" or (raw and (index >= len(raw) or len(raw[index]) % 4)):
            raise Invalid("input_ids must hold INT32 values")
        ids = array("i", raw[index]) if raw else tensor.contents.int_contents
        if len(ids) > MAX_PROMPT_IDS:
            raise TooLong(f"input_ids is longer than the limit of {MAX_PROMPT_IDS:,} tokens")
        text = asked.required_codec.decode(list(ids)).encode()
        tensor.Clear()
        tensor.name, tensor.datatype = "text_input", "BYTES"
        tensor.shape[:] = [1] * len(model.info.inputs["text_input"].dims)
        if raw:
            raw[index] = tensors.pack_strings([text])
        else:
            tensor.contents.bytes_contents.append(text)


async def make_part(model: Model, request: InferRequest, prompt_tokens: int | None = None) -> Part:
    info = model.info
    rows = info.checked_rows(request)
    part = Part(request, rows if info.merges_rows else 1, prompt_tokens or rows, streams=info.decoupled)
    if info.is_llm:
        await _cost_generation(model, part, prompt_tokens)
    else:
        part.deterministic = not (info.decoupled or info.stateful or uses_shared_memory(request))
        if info.reads_text and prompt_tokens is None:
            part.prompt_tokens = max(rows, request.ByteSize() // BYTES_PER_TOKEN - 8)
    if info.stateful:
        values = tensors.parameter_values(request.parameters)
        if values.get("sequence_id"):
            starts, ends = bool(values.get("sequence_start")), bool(values.get("sequence_end"))
            part.sequence = SequenceStep(values["sequence_id"], starts, ends)
    return part


async def _cost_generation(model: Model, part: Part, prompt_tokens: int | None) -> None:
    request, info = part.request, model.info
    written = written_sampling(
        tensors.input_string(request, "sampling_parameters"), tensors.parameter_values(request.parameters)
    )
    if info.takes_priority and tensors.input_string(request, "sampling_parameters") is None:
        # Without this tensor, vLLM would take the priority for a sampling parameter, and refuse it.
        tensors.add_string(request, "sampling_parameters", json.dumps(written).encode())
    if info.is_own_decoder:
        sampling = parse_sampling(written)
        max_tokens, part.deterministic = sampling.max_tokens, sampling.greedy
    else:
        # Another engine's parameters are its own to judge.
        asked = written.get("max_tokens", DEFAULT_MAX_TOKENS)
        max_tokens = asked if type(asked) is int and asked > 0 else None
        part.deterministic = written.get("temperature") in (0, "0")
    part.prompt_tokens = prompt_tokens or await _count_prompt(model, request)
    needed = part.prompt_tokens + (max_tokens or 1)
    if model.context_tokens and needed > model.context_tokens:
        answer = f" and max_tokens is {max_tokens}" if max_tokens else ""
        part.too_long = TooLong(
            f"the prompt has {part.prompt_tokens} tokens{answer}, but the context of '{info.name}' holds "
            f"{model.context_tokens} tokens of prompt and answer together; shorten one of them"
        )
    part.output_tokens = max_tokens or _OPEN_ENDED_TOKENS
    part.streams = bool(tensors.input_flag(request, "stream"))
    counts = "return_num_output_tokens"
    if not part.streams and counts in info.inputs and tensors.input_flag(request, counts) is None:
        # One response does not show how many tokens it holds.
        tensors.add_flag(request, counts, [1] * len(info.inputs[counts].dims))
        part.hidden_output = "num_output_tokens"
        if request.outputs and all(output.name != part.hidden_output for output in request.outputs):
            request.outputs.add(name=part.hidden_output)


async def _count_prompt(model: Model, request: InferRequest) -> int:
    text = tensors.input_string(request, "text_input")
    if text is None:
        ids = next((tensor for tensor in request.inputs if tensor.name == "input_ids"), None)
        if ids is None:
            raise Invalid("give the prompt as either text_input or input_ids")
        return max(1, math.prod(ids.shape))
    if model.codec and len(text) <= _MAX_COUNTED_BYTES:
        return max(1, (await model.codec.count([text.decode(errors="replace")]))[0])
    estimate = max(1, len(text) // BYTES_PER_TOKEN)
    # Only a count, or a text far past any context, is reason to refuse.
    return (
        estimate
        if len(text) > _MAX_COUNTED_BYTES
        else min(estimate, (model.context_tokens or estimate * 2) // 2 + 1)
    )
