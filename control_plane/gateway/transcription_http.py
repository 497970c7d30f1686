"""OpenAI's `/v1/audio/transcriptions`."""

import asyncio
from collections.abc import AsyncGenerator
from functools import partial

from starlette.formparsers import MultiPartException, MultiPartParser

from control_plane.errors import brief
from control_plane.gateway import openai_http, openai_work, tensors
from control_plane.gateway.errors import Invalid, TooLarge
from control_plane.gateway.frontends.exchange import Exchange, to_json
from control_plane.gateway.openai_requests import Transcription, read_body
from control_plane.model_contract.parameters import MAX_AUDIO_BYTES

_MAX_FIELDS = 32
# Parsing a large upload in one go would stall every stream.
_BYTES_PER_TURN = 128 * 1024


async def transcriptions(exchange: Exchange) -> None:
    exchange.authenticate()
    body = read_body(Transcription, await _read_form(exchange))
    if len(body.file) > MAX_AUDIO_BYTES:
        raise TooLarge(
            f"the file is larger than the limit of {MAX_AUDIO_BYTES // 2**20} MB: compress or split it",
            parameter="file",
        )
    with await openai_http.submit(exchange, body, partial(openai_work.transcription_work, body)) as reply:
        events = await reply.collect()
    text = "".join(tensors.output_text(event.response, "text") or "" for event in events)
    if body.response_format == "text":
        await exchange.respond(f"{text}\n".encode(), headers=reply.headers, media_type="text/plain")
    else:
        await exchange.respond(to_json({"text": text}), headers=reply.headers)


async def _read_form(exchange: Exchange) -> dict[str, str | bytes]:
    """A file becomes its bytes. An empty field counts as left out."""
    raw = await exchange.body()
    if not exchange.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Invalid("the body must be multipart/form-data, with the fields file and model")
    parser = MultiPartParser(exchange.headers, _in_turns(raw), max_files=1, max_fields=_MAX_FIELDS)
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
