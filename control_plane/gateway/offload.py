"""Runs work that would stall the event loop in other processes. A thread would not do: it holds the GIL."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from control_plane.gateway.errors import Unavailable
from control_plane.processes import Worker, WorkerDied

Result = TypeVar("Result")
_PROCESSES = 2
# On a machine with no core to spare, small requests and the models come first.
_NICENESS = 10


class Offload:
    """Its processes start when they are first needed."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._room = asyncio.Semaphore(_PROCESSES)
        self._running: set[asyncio.Task[Any]] = set()

    async def run(self, function: Callable[..., Result], *arguments: object) -> Result:
        await self._room.acquire()
        # A call that is cut off would leave its answer to the next, so it runs on without its caller.
        task = asyncio.create_task(self._call(partial(function, *arguments)))
        self._running.add(task)
        task.add_done_callback(self._ended)
        result: Result = await asyncio.shield(task)
        return result

    async def close(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)
        await asyncio.gather(*(worker.finish() for worker in self._idle))

    async def _call(self, function: Callable[[], Any]) -> Any:
        self._idle = [worker for worker in self._idle if worker.poll() is None]
        is_new = not self._idle
        # In the gateway's session, since the kernel may share cores between sessions whatever their niceness.
        worker = self._idle.pop() if self._idle else await asyncio.to_thread(Worker, process_group=0)
        try:
            if is_new:
                await asyncio.to_thread(worker.call_blocking, partial(os.nice, _NICENESS))
            return await asyncio.to_thread(worker.call_blocking, function)
        except WorkerDied as error:
            raise Unavailable(
                f"the process that reads and writes large JSON {error}", retry_after_s=1
            ) from None
        finally:
            self._idle.append(worker)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.remove(task)
        self._room.release()
        # Read here too, or one whose caller has left would be logged.
        if not task.cancelled():
            task.exception()
