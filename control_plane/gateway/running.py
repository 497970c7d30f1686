"""What each process of a gateway needs to run for long: files, background tasks and memory."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import resource
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import psutil

from control_plane.gateway.errors import RequestError, frames_of, log_unexpected

_YOUNG_OBJECTS = 5000
_NEVER = 2**30
_GARBAGE_CHECK_S = 2.0
# Every request that arrives during a full collection is late by it, so they get this share of the time.
_GARBAGE_SHARE = 0.001
_TRIM_BYTES = 32 * 2**20
_RESTART_PAUSE_S = 1.0
_MAX_RESTART_PAUSE_S = 60.0
_log = logging.getLogger(__name__)
Task = Callable[[], Awaitable[None]]


def raise_file_limit() -> None:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))


def start_tasks(tasks: Iterable[Task], stack: contextlib.AsyncExitStack) -> None:
    asyncio.get_running_loop().set_exception_handler(_log_lost_error)
    for task in (*tasks, _pace_garbage_collection, _return_free_memory):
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


async def _pace_garbage_collection() -> None:
    """A full collection walks every waiting request, while all the others stall."""
    # Otherwise each full collection also walks all that was imported.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 10, _NEVER)
    while True:
        await asyncio.sleep(_GARBAGE_CHECK_S)
        if any(gc.get_count()[1:]):
            began_at = time.thread_time()
            gc.collect()
            await asyncio.sleep((time.thread_time() - began_at) / _GARBAGE_SHARE)


async def _return_free_memory() -> None:
    """glibc keeps what large requests have freed, and in each thread's own arena, so bursts would add up."""
    process, trim = psutil.Process(), ctypes.CDLL(None).malloc_trim
    trimmed_bytes = process.memory_info().rss
    while True:
        await asyncio.sleep(_GARBAGE_CHECK_S)
        # A fall counts too: the last trim may have come in the middle of a burst.
        if abs(process.memory_info().rss - trimmed_bytes) > _TRIM_BYTES:
            await asyncio.to_thread(trim, 0)
            trimmed_bytes = process.memory_info().rss
