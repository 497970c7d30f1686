"""Cached answers in Redis, where a clear holds for every gateway at once."""

import json

from control_plane.gateway.redis.store import SharedStore
from control_plane.gateway.requests.cache import CacheKey
from control_plane.gateway.requests.execution import Execution
from control_plane.gateway.requests.request import IndexedChunk, ResponseChunk, Source
from control_plane.gateway.requests.tensors import Tensor, pack_strings, unpack_strings
from control_plane.spec.gateway import CacheSettings

# A larger answer would hold up every quota behind it.
MAX_ANSWER_BYTES = 4_000_000
_MAX_OWED_CLEARS = 100


class SharedCache:
    def __init__(self, store: SharedStore) -> None:
        self._store = store
        self._owed: set[tuple[str, str]] = set()

    async def find(self, key: CacheKey) -> tuple[bytes | None, Execution | None]:
        """Also gives the epoch, which `store` needs; None if Redis is away."""
        if self._owed or not (found := await self._store.run("find", "cache", _name(key))):
            return None, None
        return found[0], _unpacked(key.model, found[1]) if found[1] else None

    def store(self, key: CacheKey, execution: Execution, epoch: bytes, settings: CacheSettings) -> None:
        if execution.history is not None and execution.size_bytes <= MAX_ANSWER_BYTES:
            answer = _packed(execution.source, execution.history)
            self._store.run("store", "cache", _name(key), answer, epoch, settings.ttl, settings.max_size)

    async def clear(self, model: str | None, tenant: str | None) -> int:
        """One that Redis misses is made when it is back."""
        if "" in (model, tenant):
            return 0
        scope = model or "", tenant or ""
        cleared: int | None = await self._store.run(
            "clear", "cache", *(name.encode(errors="replace") for name in scope)
        )
        if cleared is None:
            self._owed = {*self._owed, scope} if len(self._owed) < _MAX_OWED_CLEARS else {("", "")}
        else:
            self._owed.discard(scope)
        return cleared or 0

    async def catch_up(self) -> None:
        for model, tenant in self._owed.copy():
            await self.clear(model or None, tenant or None)


def _name(key: CacheKey) -> bytes:
    """A change to how answers are packed must change the digest, or an older gateway would misread them."""
    return f"{key.model}\n{key.tenant}\n{key.fingerprint}{key.digest.hex()}".encode()


def _packed(source: Source, history: list[IndexedChunk]) -> bytes:
    """JSON, and then each chunk's bytes. Only a forwarded answer has its last field, which is their count."""
    chunks, contents = [], []
    for index, chunk in history:
        *fields, verbatim = chunk._replace(outputs=[tensor._replace(data=None) for tensor in chunk.outputs])
        chunks.append((index, fields if verbatim is None else [*fields, len(chunk.verbatim or b"")]))
        contents += [tensor.data or b"" for tensor in chunk.outputs]
        contents += [] if chunk.verbatim is None else [chunk.verbatim]
    head = json.dumps([source.prompt_tokens, source.dropped_messages, chunks]).encode()
    return pack_strings([head, *contents])


def _unpacked(model: str, packed: bytes) -> Execution | None:
    contents = iter(unpack_strings(packed))
    try:
        prompt_tokens, dropped_messages, chunks = json.loads(next(contents))
        execution = Execution(Source(model, prompt_tokens, dropped_messages), "")
        execution.history, execution.ended = [], True
        for index, fields in chunks:
            chunk = ResponseChunk(*fields)
            outputs = [Tensor(*head)._replace(data=next(contents)) for head in chunk.outputs]
            verbatim = None if chunk.verbatim is None else next(contents)
            execution.history.append((index, chunk._replace(outputs=outputs, verbatim=verbatim)))
    except (ValueError, TypeError, StopIteration):
        return None
    return execution
