"""Cached answers in Redis, where a clear holds for every gateway at once."""

import json
import struct

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from control_plane.gateway import tensors
from control_plane.gateway.redis.store import SharedStore
from control_plane.gateway.requests.cache import CacheKey
from control_plane.gateway.requests.execution import Execution
from control_plane.gateway.requests.request import Event, Source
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

    def store(self, key: CacheKey, flight: Execution, epoch: bytes, settings: CacheSettings) -> None:
        if flight.history is not None and flight.size_bytes <= MAX_ANSWER_BYTES:
            answer = _packed(flight.source, flight.history)
            self._store.run("store", "cache", _name(key), answer, epoch, settings.ttl, settings.max_size)

    async def clear(self, model: str | None, tenant: str | None) -> int:
        """One that Redis misses is made when it is back."""
        if "" in (model, tenant):
            return 0
        scope = model or "", tenant or ""
        cleared: int | None = await self._store.run(
            "clear", "cache", *(e.encode(errors="replace") for e in scope)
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
    return f"{key.model}\n{key.tenant}\n{key.fingerprint}{key.digest.hex()}".encode()


def _packed(source: Source, events: list[Event]) -> bytes:
    head = [source.prompt_tokens, source.dropped_messages, [(each.part, each.tokens) for each in events]]
    return tensors.pack_strings(
        [json.dumps(head).encode(), *(e.response.SerializeToString() for e in events)]
    )


def _unpacked(model: str, packed: bytes) -> Execution | None:
    try:
        head, *responses = tensors.unpack_strings(packed)
        prompt_tokens, dropped_messages, counts = json.loads(head)
        flight = Execution(Source(model, prompt_tokens, dropped_messages), "")
        flight.history = [
            Event(part, service_pb2.ModelInferResponse.FromString(raw), tokens, len(raw))
            for (part, tokens), raw in zip(counts, responses, strict=True)
        ]
    except (ValueError, TypeError, DecodeError, struct.error):
        return None
    flight.ended = True
    return flight
