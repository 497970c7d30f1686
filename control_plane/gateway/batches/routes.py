"""`/v1/files` and `/v1/batches`. A tenant sees only its own."""

import asyncio
import contextlib
import json
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Annotated, Any, BinaryIO, Literal
from urllib.parse import parse_qsl

from pydantic import BaseModel, ConfigDict, Field

from control_plane.errors import brief
from control_plane.gateway.batches import upload
from control_plane.gateway.batches.runner import Runner
from control_plane.gateway.batches.sending import ROUTES
from control_plane.gateway.batches.store import Batch, File, Item, StorageError, Store, storage_errors
from control_plane.gateway.errors import Invalid, NotFound, TooLarge
from control_plane.gateway.frontends.exchange import Exchange, Routes
from control_plane.gateway.frontends.json_text import INLINE_JSON_BYTES, parse_json_object
from control_plane.gateway.frontends.openai.bodies import checked_body
from control_plane.gateway.frontends.openai.responses import response_usage
from control_plane.gateway.gateway import Gateway
from control_plane.gateway.running import keep_running
from control_plane.spec.sla import Duration

Json = dict[str, Any]
_DAY_S = 86_400
# The slowest upload that is allowed ends within this, so one that is older was cut off by a crash.
_LONGEST_UPLOAD_S = 6 * 3600
_PIECE_BYTES = 256 * 1024
_STATUSES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")


class _Expiry(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=1)]


class _NewBatch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input_file_id: str
    endpoint: str
    completion_window: Annotated[Duration, Field(ge=1, le=_DAY_S)]
    metadata: Annotated[
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None,
        Field(max_length=16),
    ] = None
    output_expires_after: _Expiry | None = None


class _Listing(BaseModel):
    after: str = ""
    limit: Annotated[int, Field(ge=1, le=10_000)]
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""


@contextlib.asynccontextmanager
async def serving_batches(gateway: Gateway) -> AsyncIterator[Routes]:
    """Runs the stored batches meanwhile."""
    runner = Runner(gateway, store := Store(gateway.state))
    api, running = BatchApi(store, runner), asyncio.create_task(keep_running(runner.keep_running))
    try:
        yield api.routes()
    finally:
        running.cancel()
        await runner.close()


class BatchApi:
    def __init__(self, store: Store, runner: Runner) -> None:
        self._store, self._runner = store, runner

    def routes(self) -> Routes:
        return [
            ("POST", "/v1/files", self.upload),
            ("GET", "/v1/files", self.files),
            ("GET", "/v1/files/{id}", self.file),
            ("GET", "/v1/files/{id}/content", self.content),
            ("DELETE", "/v1/files/{id}", self.delete),
            ("POST", "/v1/batches", self.create),
            ("GET", "/v1/batches", self.batches),
            ("GET", "/v1/batches/{id}", self.batch),
            ("POST", "/v1/batches/{id}/cancel", self.cancel),
        ]

    async def upload(self, exchange: Exchange) -> None:
        tenant, store, now = exchange.authenticate().name, self._store, int(time.time())
        limit_bytes = exchange.gateway.settings.file.batches.storage
        size_bytes = int(exchange.headers.get("content-length", upload.MAX_FILE_BYTES))
        if size_bytes > upload.MAX_FILE_BYTES + upload.MAX_FIELD_BYTES:
            raise upload.too_large()
        # Its room is taken first, or uploads that arrive together could pass the limit.
        file = File(f"file-{secrets.token_hex(12)}", tenant, now, now + _LONGEST_UPLOAD_S, size_bytes)
        await asyncio.to_thread(store.add, file, limit_bytes)
        try:
            content_type = exchange.headers.get("content-type", "")
            form = await upload.receive(content_type, exchange.body_pieces(), store.folder / file.id)
            if form.fields.get("purpose") != "batch":
                raise Invalid(
                    "purpose must be batch: no other use of files is supported", parameter="purpose"
                )
            asked = {
                key[14:-1]: value for key, value in form.fields.items() if key.startswith("expires_after[")
            }
            forget_at = now + _keep_s(exchange, checked_body(_Expiry, asked) if asked else None)
            file = replace(
                file, forget_at=forget_at, size_bytes=form.size_bytes, filename=form.filename, purpose="batch"
            )
            await asyncio.to_thread(store.replace, file)
        except BaseException:
            with contextlib.suppress(StorageError):
                await asyncio.to_thread(store.remove, file.id)
            raise
        _respond(exchange, _file_json(file))

    async def files(self, exchange: Exchange) -> None:
        await self._list(exchange, File, _file_json, 10_000)

    async def file(self, exchange: Exchange) -> None:
        _respond(exchange, _file_json(await self._own(exchange, File)))

    async def content(self, exchange: Exchange) -> None:
        file = await self._own(exchange, File)
        with storage_errors():
            content = (self._store.folder / file.id).open("rb")
        with content:
            await exchange.send_file(_pieces(content), "application/octet-stream")

    async def delete(self, exchange: Exchange) -> None:
        await asyncio.to_thread(self._store.remove, file_id := (await self._own(exchange, File)).id)
        _respond(exchange, {"id": file_id, "object": "file", "deleted": True})

    async def create(self, exchange: Exchange) -> None:
        tenant, now = exchange.authenticate().name, int(time.time())
        if len(raw := await exchange.body()) > INLINE_JSON_BYTES:
            raise TooLarge(f"a request for a batch may have {INLINE_JSON_BYTES:,} bytes")
        asked = checked_body(_NewBatch, written := parse_json_object(raw))
        if asked.endpoint not in ROUTES:
            raise Invalid(f"endpoint must be one of {', '.join(ROUTES)}", parameter="endpoint")
        if (file := await self._own(exchange, File, asked.input_file_id)).purpose != "batch":
            raise Invalid("input_file_id must name a file whose purpose is batch", parameter="input_file_id")
        batch = Batch(
            f"batch_{secrets.token_hex(12)}",
            tenant,
            now,
            now + math.ceil(asked.completion_window),
            _keep_s(exchange, asked.output_expires_after),
            asked.endpoint,
            file.id,
            written["completion_window"],
            asked.metadata,
            plan_bytes=file.size_bytes,
        )
        await asyncio.to_thread(self._store.add, batch, exchange.gateway.settings.file.batches.storage)
        self._runner.changed.set()
        _respond(exchange, _batch_json(batch))

    async def batches(self, exchange: Exchange) -> None:
        await self._list(exchange, Batch, _batch_json, 20)

    async def batch(self, exchange: Exchange) -> None:
        _respond(exchange, _batch_json(await self._own(exchange, Batch)))

    async def cancel(self, exchange: Exchange) -> None:
        def cancel(batch: Batch) -> None:
            if batch.status in ("validating", "in_progress"):
                batch.reach("cancelling", time.time())
            elif batch.status not in ("cancelling", "cancelled"):
                raise Invalid(f"the batch cannot be cancelled, since it is {batch.status}")

        batch = await asyncio.to_thread(self._store.change, (await self._own(exchange, Batch)).id, cancel)
        self._runner.changed.set()
        _respond(exchange, _batch_json(batch))

    async def _own(self, exchange: Exchange, kind: type[Item], item_id: str | None = None) -> Item:
        tenant, item_id = exchange.authenticate().name, exchange.path["id"] if item_id is None else item_id
        item = await asyncio.to_thread(self._store.find, kind, tenant, item_id) if item_id.isascii() else None
        if not item or (isinstance(item, File) and not item.purpose):
            raise NotFound(f"there is no {kind.__name__.lower()} {brief(item_id)}")
        return item

    async def _list(
        self, exchange: Exchange, kind: type[Item], write: Callable[[Item], Json], limit: int
    ) -> None:
        tenant = exchange.authenticate().name
        asked = checked_body(
            _Listing, {"limit": limit} | dict(parse_qsl(exchange.query.decode(errors="replace")))
        )

        def page() -> bytes:
            items = self._store.page(
                kind,
                tenant,
                asked.after,
                asked.limit + 1,
                ascending=asked.order == "asc",
                purpose=asked.purpose,
            )
            data = list(map(write, items[: asked.limit]))
            ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
            return json.dumps(
                {"object": "list", "data": data, "has_more": len(items) > len(data)} | ends
            ).encode()

        exchange.respond(await asyncio.to_thread(page))


def _respond(exchange: Exchange, document: Json) -> None:
    # Its users' texts may hold lone surrogates, which only this writer takes.
    exchange.respond(json.dumps(document).encode())


def _keep_s(exchange: Exchange, asked: _Expiry | None) -> int:
    return math.ceil(min(exchange.gateway.settings.file.batches.keep, asked.seconds if asked else math.inf))


async def _pieces(file: BinaryIO) -> AsyncIterator[bytes]:
    while piece := await asyncio.to_thread(file.read, _PIECE_BYTES):
        yield piece


def _file_json(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size_bytes,
        "created_at": file.created_at,
        "expires_at": file.forget_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def _batch_json(batch: Batch) -> Json:
    same = (
        "id",
        "endpoint",
        "input_file_id",
        "completion_window",
        "status",
        "created_at",
        "expires_at",
        "metadata",
    )
    results = {file.id for file in batch.results()}
    return {
        "object": "batch",
        **{name: getattr(batch, name) for name in same},
        **{f"{status}_at": batch.reached_at.get(status) for status in _STATUSES},
        **{
            f"{kind}_file_id": own if (own := batch.result_id(kind)) in results else None
            for kind in ("output", "error")
        },
        "model": batch.model or None,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": response_usage(batch.input_tokens, batch.cached_tokens, batch.output_tokens),
    }
