"""Turns OpenAI's requests into calls to a model."""

import json
import struct
from collections.abc import Iterator, Sequence

from control_plane.gateway import tensors
from control_plane.gateway.errors import Invalid, TooLong
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.tokenizer import BYTES_PER_TOKEN, Message, Text, TextCodec, characters
from control_plane.gateway.openai_requests import (
    Chat,
    Completion,
    Embeddings,
    Generation,
    Rerank,
    Transcription,
)
from control_plane.gateway.requests.request import Part, Work, make_part, takes_ids
from control_plane.model_contract.sampling import DEFAULT_MAX_TOKENS
from control_plane.triton.configs import is_vllm

# When turns are dropped for an answer of no stated length, this share of the context is kept free for it.
_ANSWER_SHARE = 0.25
# vLLM's backend fails on a null max_tokens, and gives 16 tokens for none.
_TO_THE_CONTEXTS_END = 2**24
_PART_TOKENS = 512


async def chat_work(body: Chat, truncate: bool, model: Model, _: Model) -> Work:
    _require_llm(model)
    codec, messages = model.required_codec, body.messages
    max_tokens = body.max_completion_tokens or body.max_tokens
    text, tokens = await codec.chat_prompt(messages)
    if model.context_tokens and truncate and len(tokens) + (max_tokens or 1) > model.context_tokens:
        room = model.context_tokens - (max_tokens or int(_ANSWER_SHARE * model.context_tokens))
        messages = await _latest_turns(codec, messages, room)
        text, tokens = await codec.chat_prompt(messages)
    parts = await _choices(model, body, max_tokens, text, tokens)
    return Work(parts, messages, len(body.messages) - len(messages))


async def _latest_turns(codec: TextCodec, messages: list[Message], room_tokens: int) -> list[Message]:
    """Drops as few of the oldest turns as will do. System messages and the last turn always stay."""
    turn_starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]

    def kept(turn: int) -> list[Message]:
        return [m for index, m in enumerate(messages) if index >= turn_starts[turn] or m["role"] == "system"]

    low, high = 0, len(turn_starts) - 1
    while low < high:
        middle = (low + high) // 2
        if len((await codec.chat_prompt(kept(middle)))[1]) <= room_tokens:
            high = middle
        else:
            low = middle + 1
    return kept(low)


async def completion_work(body: Completion, model: Model, asked: Model) -> Work:
    _require_llm(model)
    parts = []
    for prompt in body.prompt:
        if isinstance(prompt, str):
            text, tokens = prompt, None
        elif takes_ids(model, asked):
            text, tokens = model.codec.decode(prompt) if model.codec else "", prompt
        else:
            text, tokens = asked.required_codec.decode(prompt), None
        parts += await _choices(model, body, body.max_tokens or DEFAULT_MAX_TOKENS, text, tokens)
    return Work(parts)


async def embedding_work(body: Embeddings, model: Model, _: Model) -> Work:
    info = model.info
    if not info.is_embedder:
        raise Invalid(f"'{info.name}' is not an embedding model", parameter="model")
    if not all(isinstance(text, str) for text in body.input):
        # Clients that send ids make them with OpenAI's tokenizer, so they would mean other words here.
        raise Invalid("input as token ids is not supported for embeddings: send text", parameter="input")
    return Work(await _text_parts(model, await _count(model, body.input), text=body.input))


async def rerank_work(body: Rerank, model: Model, _: Model) -> Work:
    if not model.info.is_reranker:
        raise Invalid(f"'{model.info.name}' is not a reranking model", parameter="model")
    counts = await _count(model, [(body.query, document) for document in body.documents])
    parts = await _text_parts(model, counts, query=[body.query] * len(counts), document=body.documents)
    # The model would say so too, but knows a document only by its place in a part.
    if model.codec and model.context_tokens and (longest := max(counts)) > model.context_tokens:
        parts[0].too_long = TooLong(
            f"document {counts.index(longest)} with the query has {longest} tokens, "
            f"but the limit is {model.context_tokens}: split it",
            parameter="documents",
        )
    return Work(parts)


async def transcription_work(body: Transcription, model: Model, _: Model) -> Work:
    if not model.info.is_transcriber:
        raise Invalid(f"'{model.info.name}' is not a transcription model", parameter="model")
    request = _string_request(model, {"audio": [body.file]})
    if body.language:
        request.parameters["language"].string_param = body.language
    return Work([await make_part(model, request)])


async def _count(model: Model, texts: Sequence[Text]) -> list[int]:
    if model.codec:
        return await model.codec.count(texts)
    return [1 + characters(text) // BYTES_PER_TOKEN for text in texts]


async def _text_parts(model: Model, token_counts: list[int], **inputs: list[str]) -> list[Part]:
    """Each input has a text for each count."""
    parts = []
    for start, end in _splits(token_counts, model):
        rows = {name: [text.encode() for text in texts[start:end]] for name, texts in inputs.items()}
        parts.append(await make_part(model, _string_request(model, rows), sum(token_counts[start:end])))
    return parts


def _string_request(model: Model, inputs: dict[str, list[bytes]]) -> tensors.InferRequest:
    request = tensors.new_request(model.info.name)
    for name, rows in inputs.items():
        shape = [len(rows), *[1] * (len(model.info.inputs[name].dims) - 1)]
        tensors.add_input(request, name, "BYTES", shape, tensors.pack_strings(rows))
    return request


def _splits(token_counts: list[int], model: Model) -> Iterator[tuple[int, int]]:
    """Small parts, which Triton's batcher joins again, so that urgent requests can go between them."""
    rows = min(model.info.config.max_batch_size, model.info.capacity().parallel_rows)
    start = tokens = 0
    for index, count in enumerate(token_counts):
        if index > start and (index - start >= rows or tokens + count > _PART_TOKENS):
            yield start, index
            start, tokens = index, 0
        tokens += count
    yield start, len(token_counts)


async def _choices(
    model: Model, body: Generation, max_tokens: int | None, text: str, tokens: list[int] | None
) -> list[Part]:
    parts = [
        await _generation_part(model, body, max_tokens, 0, text, tokens, len(tokens) if tokens else None)
    ]
    for choice in range(1, body.n):
        parts.append(
            await _generation_part(model, body, max_tokens, choice, text, tokens, parts[0].prompt_tokens)
        )
    return parts


async def _generation_part(
    model: Model,
    body: Generation,
    max_tokens: int | None,
    choice: int,
    text: str,
    tokens: list[int] | None,
    prompt_tokens: int | None,
) -> Part:
    inputs = model.info.inputs
    request = tensors.new_request(model.info.name)

    def ones(name: str) -> list[int]:
        return [1] * len(inputs[name].dims)

    def sampling(most_tokens: int | None) -> bytes:
        return tensors.pack_strings([json.dumps(body.sampling(most_tokens, choice)).encode()])

    if tokens and "input_ids" in inputs:
        shape = [*ones("input_ids")[1:], len(tokens)]
        tensors.add_input(request, "input_ids", "INT32", shape, struct.pack(f"<{len(tokens)}i", *tokens))
    else:
        tensors.add_input(
            request, "text_input", "BYTES", ones("text_input"), tensors.pack_strings([text.encode()])
        )
    sampling_index = len(request.inputs)
    tensors.add_input(
        request, "sampling_parameters", "BYTES", ones("sampling_parameters"), sampling(max_tokens)
    )
    # Always a stream, so that the first token's time is known.
    for name in (
        "stream",
        "return_finish_reason",
        "return_num_input_tokens",
        "return_num_output_tokens",
        "return_num_cached_tokens",
    ):
        if name in inputs:
            tensors.add_flag(request, name, ones(name))
    part = await make_part(model, request, prompt_tokens)
    if max_tokens is None and is_vllm(model.info.config):
        # Only after it was costed, or the tenant would be charged for all of these.
        request.raw_input_contents[sampling_index] = sampling(_TO_THE_CONTEXTS_END)
    part.prompt_text = text
    return part


def _require_llm(model: Model) -> None:
    if not model.info.is_llm:
        raise Invalid(f"'{model.info.name}' is not a text generation model", parameter="model")
