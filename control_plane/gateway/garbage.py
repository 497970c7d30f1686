"""Paces Python's full collections, each of which walks every waiting request while all the others stall."""

import asyncio
import gc
import time
from collections.abc import Callable

_YOUNG_OBJECTS = 5000
_NEVER = 2**30
_CHECK_S = 2.0
# A request takes about 30 µs to walk, so full collections get a third of a percent of the time.
_PAUSE_S_PER_REQUEST = 0.01


async def collect_garbage(open_requests: Callable[[], int]) -> None:
    # Otherwise each full collection also walks all that was imported.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 10, _NEVER)
    collected_at = time.monotonic()
    while True:
        await asyncio.sleep(_CHECK_S)
        if (
            any(gc.get_count()[1:])
            and time.monotonic() - collected_at > _PAUSE_S_PER_REQUEST * open_requests()
        ):
            gc.collect()
            collected_at = time.monotonic()
