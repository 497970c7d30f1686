"""What each process of a gateway needs to run for long: files, background tasks and garbage collection."""

import asyncio
import contextlib
import functools
import gc
import logging
import resource
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from control_plane.gateway.errors import RequestError, frames_of, log_unexpected
from control_plane.gateway.gateway import Gateway

_YOUNG_OBJECTS = 5000
_NEVER = 2**30
_GARBAGE_CHECK_S = 2.0
# A request takes about 30 µs to walk, so full collections get a third of a percent of the time.
_PAUSE_S_PER_REQUEST = 0.01
_RESTART_PAUSE_S = 1.0
_MAX_RESTART_PAUSE_S = 60.0
_log = logging.getLogger(__name__)
Task = Callable[[], Awaitable[None]]


def raise_file_limit() -> None:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))


def start_tasks(gateway: Gateway, tasks: Iterable[Task], stack: contextlib.AsyncExitStack) -> None:
    asyncio.get_running_loop().set_exception_handler(_log_lost_error)
    garbage: Task = functools.partial(_pace_garbage_collection, gateway)
    for task in (*tasks, garbage):
        stack.callback(asyncio.create_task(keep_running(task)).cancel)


def _log_lost_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Of a callback or a task that nobody awaits. The loop's own handler would print users' text."""
    # A client's broken connection or handshake is no fault of the gateway's.
    if (error := context.get("exception")) and not isinstance(error, OSError | RequestError):
        log_unexpected(error)


async def keep_running(task: Task) -> None:
    """Requests can be served for a while without any background task, so none may end the process."""
    pause_s = _RESTART_PAUSE_S
    while True:
        try:
            await task()
        except Exception as error:
            _log.error("a background task failed, and starts again in %g s: %s", pause_s, frames_of(error))
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _MAX_RESTART_PAUSE_S)


async def _pace_garbage_collection(gateway: Gateway) -> None:
    """A full collection walks every waiting request, while all the others stall."""
    # Otherwise each full collection also walks all that was imported.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 10, _NEVER)
    collected_at = time.monotonic()
    while True:
        await asyncio.sleep(_GARBAGE_CHECK_S)
        pause_s = _PAUSE_S_PER_REQUEST * gateway.pipeline.activity.open_requests
        if any(gc.get_count()[1:]) and time.monotonic() - collected_at > pause_s:
            gc.collect()
            collected_at = time.monotonic()
