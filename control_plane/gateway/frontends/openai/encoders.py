"""OpenAI's embeddings and transcriptions, and the reranking route that Cohere, Jina and vLLM share."""

import asyncio
import base64
import math
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence
from functools import partial

import numpy as np
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid, TooLarge, TooLong
from control_plane.gateway.frontends.exchange import Exchange
from control_plane.gateway.frontends.json_text import to_json
from control_plane.gateway.frontends.kserve.json_tensors import decode_values
from control_plane.gateway.frontends.openai.bodies import (
    Embeddings,
    Rerank,
    Transcription,
    checked_body,
)
from control_plane.gateway.frontends.openai.forwarding import Plan
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.tokenizer import BYTES_PER_TOKEN, Text, characters
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import InferenceRequest, ResponseChunk, SubRequest
from control_plane.gateway.requests.tensors import Tensor, TensorRequest, first_string
from control_plane.gateway.upstreams.upstream import Task
from control_plane.model_contract.parameters import MAX_AUDIO_BYTES

_MAX_FIELDS = 32
# Writing thousands of vectors as JSON in one go would stall every stream, as would parsing a large upload.
_ROWS_PER_TURN, _BYTES_PER_TURN = 8, 128 * 1024
_SUB_REQUEST_TOKENS = 512
# Past this, the exponential overflows.
_MAX_LOGIT = 700


async def plan_embeddings(exchange: Exchange, body: Embeddings) -> Plan:
    async def send(reply: Reply) -> None:
        exchange.respond(await _written_embeddings(body, reply), headers=reply.headers)

    return Plan(partial(_embedding_request, body), send)


async def _written_embeddings(body: Embeddings, reply: Reply) -> bytes:
    data: list[bytes] = []
    for chunk in await reply.collect():
        tensor = chunk.output("embedding")
        if body.dimensions not in (None, tensor.shape[-1]):
            raise Invalid(
                f"dimensions can only be the model's own {tensor.shape[-1]}", parameter="dimensions"
            )
        raw = tensor.data or b""
        if tensor.datatype != "FP32":
            raw = np.array(decode_values(raw, tensor.datatype), "<f4").tobytes()
        width = 4 * tensor.shape[-1]
        for row in (raw[at : at + width] for at in range(0, len(raw), width)):
            as_base64 = body.encoding_format == "base64"
            vector = base64.b64encode(row).decode() if as_base64 else decode_values(row, "FP32")
            data.append(to_json({"object": "embedding", "index": len(data), "embedding": vector}))
            if len(data) % _ROWS_PER_TURN == 0:
                await asyncio.sleep(0)
    head = to_json({"object": "list", **_model_and_usage(reply)})
    return b'%b,"data":[%b]}' % (head[:-1], b",".join(data))


async def plan_rerank(exchange: Exchange, body: Rerank) -> Plan:
    async def send(reply: Reply) -> None:
        exchange.respond(await _written_ranking(body, reply), headers=reply.headers)

    return Plan(partial(_rerank_request, body), send)


async def _written_ranking(body: Rerank, reply: Reply) -> bytes:
    logits: list[float] = []
    for chunk in await reply.collect():
        tensor = chunk.output("score")
        logits += decode_values(tensor.data or b"", tensor.datatype)
    # By logit, since the relevance of good documents rounds to 1.
    ranked = sorted(range(len(body.documents)), key=lambda index: -logits[index])
    results = [
        {"index": index, "relevance_score": 1 / (1 + math.exp(min(-logits[index], _MAX_LOGIT)))}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in ranked[: body.top_n or None]
    ]
    return to_json({"id": f"rerank-{uuid.uuid4().hex}", **_model_and_usage(reply), "results": results})


async def transcriptions(exchange: Exchange) -> None:
    exchange.authenticate()
    body = checked_body(Transcription, await _read_form(exchange))
    if len(body.file) > MAX_AUDIO_BYTES:
        raise TooLarge(
            f"the file is larger than the limit of {MAX_AUDIO_BYTES // 2**20} MB: compress or split it",
            parameter="file",
        )
    build, name = (
        partial(_transcription_request, body),
        exchange.gateway.settings.file.model_named(body.model),
    )
    with await exchange.gateway.pipeline.submit(exchange.hand_over(), name, build, body.priority) as reply:
        chunks = await reply.collect()
    text = b"".join(first_string(chunk.output("text").data or b"") for chunk in chunks).decode(
        errors="replace"
    )
    if body.response_format == "text":
        exchange.respond(f"{text}\n".encode(), headers=reply.headers, media_type="text/plain")
    else:
        facts = _audio_facts(chunks[0]) if body.response_format == "verbose_json" else {}
        exchange.respond(to_json({"text": text} | facts), headers=reply.headers)


def _audio_facts(chunk: ResponseChunk) -> dict[str, object]:
    """Those that the model's config has outputs for."""
    facts: dict[str, object] = {"task": "transcribe"}
    for tensor in chunk.outputs:
        if tensor.name in ("language", "duration"):
            facts[tensor.name] = decode_values(tensor.data or b"", tensor.datatype)[0]
    return facts


async def _embedding_request(body: Embeddings, model: Model, _: Model) -> InferenceRequest:
    model.info.require(Task.EMBED)
    if not all(isinstance(text, str) for text in body.input):
        # Clients that send ids make them with OpenAI's tokenizer, so they would mean other words here.
        raise Invalid(
            "input as token ids is not supported for embeddings: send text. In LangChain's OpenAIEmbeddings, "
            "set check_embedding_ctx_length=False",
            parameter="input",
        )
    texts = await _shortened(model, body.input, body.truncate_prompt_tokens) or body.input
    return InferenceRequest(_text_requests(model, await _count(model, texts), text=texts))


async def _rerank_request(body: Rerank, model: Model, _: Model) -> InferenceRequest:
    model.info.require(Task.RERANK)
    pairs = [(body.query, document) for document in body.documents]
    documents = await _shortened(model, pairs, body.truncate_prompt_tokens) or body.documents
    counts = await _count(model, [(body.query, document) for document in documents])
    subs = _text_requests(model, counts, query=[body.query] * len(counts), document=documents)
    # The model would say so too, but knows a document only by its place in a sub-request.
    if model.codec and model.context_tokens and (longest := max(counts)) > model.context_tokens:
        subs[0].too_long = TooLong(
            f"document {counts.index(longest)} with the query has {longest} tokens, "
            f"but the limit is {model.context_tokens}: split it",
            parameter="documents",
        )
    return InferenceRequest(subs)


async def _transcription_request(body: Transcription, model: Model, _: Model) -> InferenceRequest:
    model.info.require(Task.TRANSCRIBE)
    request = _string_request(model, {"audio": [body.file]})
    if body.language:
        request.parameters["language"] = body.language
    return InferenceRequest([model.tensor_request(request)])


async def _shortened(model: Model, texts: Sequence[Text], asked_tokens: int) -> list[str] | None:
    """None if no limit applies. A model with none to give shortens texts by itself."""
    limits = [limit for limit in (asked_tokens, model.context_tokens or 0) if limit > 0]
    return await model.required_codec.shortened(texts, min(limits)) if asked_tokens and limits else None


async def _count(model: Model, texts: Sequence[Text]) -> list[int]:
    if model.codec:
        return await model.codec.count(texts)
    return [1 + characters(text) // BYTES_PER_TOKEN for text in texts]


def _text_requests(model: Model, token_counts: list[int], **inputs: list[str]) -> list[SubRequest]:
    """Each input has a text for each count."""
    subs = []
    for start, end in _splits(token_counts, model):
        rows = {name: [text.encode() for text in texts[start:end]] for name, texts in inputs.items()}
        subs.append(model.tensor_request(_string_request(model, rows), sum(token_counts[start:end])))
    return subs


def _string_request(model: Model, inputs: dict[str, list[bytes]]) -> TensorRequest:
    shape = model.info.single_shape
    return TensorRequest(
        [Tensor.of_strings(name, [len(rows), *shape(name)[1:]], rows) for name, rows in inputs.items()]
    )


def _splits(token_counts: list[int], model: Model) -> Iterator[tuple[int, int]]:
    """Small sub-requests, which Triton's batcher joins again, so that urgent requests can go between them."""
    rows = min(model.info.config.max_batch_size, model.info.capacity().parallel_rows)
    start = tokens = 0
    for index, count in enumerate(token_counts):
        if index > start and (index - start >= rows or tokens + count > _SUB_REQUEST_TOKENS):
            yield start, index
            start, tokens = index, 0
        tokens += count
    yield start, len(token_counts)


def _model_and_usage(reply: Reply) -> dict[str, object]:
    source = reply.execution.source
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(source.prompt_tokens))
    return {"model": source.model, "usage": usage}


async def _read_form(exchange: Exchange) -> dict[str, str | bytes]:
    """A file becomes its bytes. An empty field counts as left out."""
    raw = await exchange.body()
    media_type = exchange.headers.get("content-type", "")
    if not media_type.lower().startswith("multipart/form-data"):
        raise Invalid("the body must be multipart/form-data, with the fields file and model")
    parser = MultiPartParser(
        Headers({"content-type": media_type}), _in_turns(raw), max_files=1, max_fields=_MAX_FIELDS
    )
    # Users' audio never reaches the disk.
    parser.spool_max_size = len(raw)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise Invalid(f"the body is not a valid form: {brief(error.message, 200)}") from None
    try:
        if isinstance(form.get("file"), str):
            raise Invalid(
                "file must be an upload with a file name, as in curl -F file=@a.wav", parameter="file"
            )
        return {
            key.removesuffix("[]"): value if isinstance(value, str) else await value.read()
            for key, value in form.items()
            if value != ""
        }
    finally:
        await form.close()


async def _in_turns(raw: bytes) -> AsyncGenerator[bytes]:
    for at in range(0, len(raw), _BYTES_PER_TURN):
        yield raw[at : at + _BYTES_PER_TURN]
        await asyncio.sleep(0)
