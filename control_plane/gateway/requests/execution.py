"""One execution of a request, and the replies that read it.

The execution never waits for a reader: each reply buffers what it has not read. It goes on for as long
as any reply wants it.
"""

import asyncio
import functools
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from operator import itemgetter
from typing import Any, Literal, Self

from control_plane.gateway.errors import Cancelled, RequestError, SlowReader, as_request_error
from control_plane.gateway.requests.request import IndexedChunk, ResponseChunk, Source

MAX_UNREAD_BYTES = 16 * 2**20
CacheResult = Literal["hit", "miss", "shared"]


async def run_together(calls: list[Coroutine[Any, Any, None]]) -> None:
    """The first to fail cancels the others, and its error is the whole's."""
    if len(calls) == 1:
        await calls[0]
        return
    try:
        async with asyncio.TaskGroup() as group:
            for call in calls:
                group.create_task(call)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class Execution:
    answering = ended = False
    size_bytes = 0
    sent_at: float | None = None
    stalled_s = 0.0  # the gateway, between the call and its first output
    replica = ""
    merged_requests = 1  # in the call that carried it
    # Told whether it succeeded.
    on_end: Callable[[bool], None] | None = None
    # Stops its work, once no reply wants it.
    cancel: Callable[[], object] | None = None
    _prompt_claimed, _unclaimed_tokens = False, 0

    def __init__(self, source: Source, sla: str, history_bytes: int = 0) -> None:
        """Up to `history_bytes` of chunks are kept, for callers who join late and for the cache."""
        self.source = source
        self.sla = sla
        self.history: list[IndexedChunk] | None = [] if history_bytes else None
        self._history_bytes = history_bytes
        self._replies: list[Reply] = []

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """In a task, whose end finishes it."""
        task = asyncio.create_task(work)
        self.cancel = task.cancel
        task.add_done_callback(lambda _: self.finish(_error_of(task)))

    def finish(self, error: RequestError | None) -> None:
        if self.ended:
            return
        # The cache may keep this execution, but must not keep its request alive with it.
        on_end, self.on_end, self.cancel, self.ended = self.on_end, None, None, True
        if on_end:
            on_end(error is None)
        for reply in self._replies.copy():
            reply.end(error)

    def publish(self, index: int, chunk: ResponseChunk) -> None:
        """`index` is that of the sub-request."""
        self.answering = True
        self._unclaimed_tokens += chunk.tokens
        self.size_bytes += chunk.size_bytes
        if chunk.prompt_tokens is not None:
            self.source.prompt_tokens[index] = chunk.prompt_tokens
        if self.history is not None:
            self.history.append((index, chunk))
            if self.size_bytes > self._history_bytes:
                self.history = None
        for reply in self._replies.copy():
            reply.receive(index, chunk)

    def claim_usage(self) -> tuple[int, int]:
        """The prompt and output tokens that no caller has been charged for yet."""
        unpaid = self.sent_at is not None and not self._prompt_claimed
        usage = sum(self.source.prompt_tokens) if unpaid else 0, self._unclaimed_tokens
        self._prompt_claimed, self._unclaimed_tokens = self.sent_at is not None, 0
        return usage

    def join(self, reply: "Reply") -> None:
        self._replies.append(reply)
        for index, chunk in self.history or ():
            reply.buffer(index, chunk)

    def leave(self, reply: "Reply") -> None:
        self._replies.remove(reply)
        if self.cancel and not self._replies:
            self.cancel()
            self.finish(Cancelled("the request was cancelled"))


def _error_of(task: asyncio.Task[None]) -> RequestError | None:
    failure = Cancelled("the request was cancelled") if task.cancelled() else task.exception()
    return as_request_error(failure) if failure else None


@functools.lru_cache(maxsize=1024)
def _headers(cache: CacheResult, model: str, dropped_messages: int) -> Mapping[str, str]:
    headers = {"x-headway-cache": cache, "x-headway-model": model.encode("ascii", "replace").decode()}
    return headers | {"x-headway-dropped-messages": str(dropped_messages)} if dropped_messages else headers


class Reply:
    """One caller's view of an answer. It ends once, and is closed once: read and write it in a `with`."""

    ended = _is_read_at_the_end = _is_closed = False
    _unread_bytes = 0
    _error: RequestError | None = None
    _changed: asyncio.Future[None] | None = None

    def __init__(
        self,
        execution: Execution,
        cache: CacheResult,
        on_chunk: Callable[[ResponseChunk], None],
        on_end: Callable[["Reply", RequestError | None], None],
        on_close: Callable[["Reply", RequestError | None], None],
    ) -> None:
        """An answer that ended well can still fail to be written, so only `on_close` has the outcome."""
        self.execution, self.cache = execution, cache
        self._on_chunk, self._on_end, self._on_close = on_chunk, on_end, on_close
        self._unread: deque[IndexedChunk] = deque()
        execution.join(self)

    @property
    def headers(self) -> Mapping[str, str]:
        """Valid once the first chunk has come."""
        source = self.execution.source
        return _headers(self.cache, source.model, source.dropped_messages)

    @property
    def next_chunk(self) -> ResponseChunk:
        """Once `ready` has said that there is one."""
        return self._unread[0][1]

    @property
    def is_read(self) -> bool:
        return self.ended and not self._unread

    def receive(self, index: int, chunk: ResponseChunk) -> None:
        if self.ended:
            return
        if self._unread_bytes > MAX_UNREAD_BYTES and self._changed is None:
            self._unread.clear()
            self.end(
                SlowReader(f"the client left more than {MAX_UNREAD_BYTES >> 20} MB of the answer unread")
            )
            return
        self.buffer(index, chunk)

    def buffer(self, index: int, chunk: ResponseChunk) -> None:
        self._on_chunk(chunk)
        self._unread.append((index, chunk))
        self._unread_bytes += chunk.size_bytes
        if not self._is_read_at_the_end and (changed := self._changed) and not changed.done():
            changed.set_result(None)

    def end(self, error: RequestError | None) -> None:
        if self.ended:
            return
        self.ended, self._error = True, error
        self.execution.leave(self)
        self._on_end(self, error)
        if error:
            self.close()
        if (changed := self._changed) and not changed.done():
            changed.set_result(None)

    async def ready(self) -> bool:
        """Waits for a chunk to read, or says that there will be none. Raises the reply's error."""
        while not self._unread and not self.ended:
            self._changed = asyncio.get_running_loop().create_future()
            try:
                await self._changed
            finally:
                self._changed = None
        if not self._unread and self._error:
            raise self._error
        return bool(self._unread)

    async def collect(self) -> list[ResponseChunk]:
        """In the order of the sub-requests."""
        self._is_read_at_the_end = True
        if not self.ended:
            self._changed = asyncio.get_running_loop().create_future()
            await self._changed
        if self._error:
            raise self._error
        pairs = self._unread
        return [pairs[0][1]] if len(pairs) == 1 else [chunk for _, chunk in sorted(pairs, key=itemgetter(0))]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> IndexedChunk:
        if not await self.ready():
            raise StopAsyncIteration
        index, chunk = self._unread.popleft()
        self._unread_bytes -= chunk.size_bytes
        return index, chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, failure: BaseException | None, _frames: object) -> None:
        self.close(as_request_error(failure) if isinstance(failure, Exception) else None)

    def close(self, error: RequestError | None = None) -> None:
        """`error` is the one that its reader met."""
        if not self.ended:
            self.end(error or Cancelled("the client went away"))
        elif not self._is_closed:
            self._is_closed = True
            self._on_close(self, self._error or error)
