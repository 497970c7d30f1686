"""A task in a worker process, so that its load driver does not share the gateway's interpreter."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial

from control_plane.api.task import INTERRUPTED, Event, Failure, Task
from control_plane.errors import BadInput, HeadwayError
from control_plane.machine import interrupt_on_sigterm
from control_plane.processes import KILLED, TERMINATED, Worker, WorkerDied

# For a worker that has been told to stop, to load Triton's earlier config again.
RESTORE_S = 120
_log = logging.getLogger(__name__)


class Job:
    """It goes on to its end without its caller, who may leave at any time."""

    def __init__(self, task: Task, afterwards: Callable[["Job"], Awaitable[None]]) -> None:
        self.task = task
        self.started_at = time.monotonic()
        self.progress = ""
        # Why it was told to stop.
        self.stopped: Failure | None = None
        self.failure: Failure | None = None
        # None comes last, when the worker has gone and `afterwards` is done.
        self.events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._worker: Worker | None = None
        self._stopped_at = math.inf
        self.running = asyncio.create_task(self._run(afterwards))

    @property
    def status(self) -> dict[str, object]:
        return {
            "method": self.task.method,
            "models": self.task.models,
            "running_s": time.monotonic() - self.started_at,
            "progress": self.progress,
            "stopping": self.stopped is not None,
        }

    def stop(self, reason: Failure) -> None:
        self.stopped = self.stopped or reason
        self._stopped_at = min(self._stopped_at, time.monotonic())
        if self._worker:
            self._worker.terminate()

    async def _run(self, afterwards: Callable[["Job"], Awaitable[None]]) -> None:
        try:
            failure = INTERRUPTED if self.stopped else await self._run_worker()
        except OSError as error:
            failure = Failure("INTERNAL", f"the worker could not be run: {error}")
        self.failure = None if self.stopped and failure == INTERRUPTED else failure
        if self.failure and self.stopped:
            # It may be that the config is not back, and there may be no caller left to tell.
            _log.warning("a %s failed as it stopped: %s", self.task.method, self.failure.message)
        try:
            await afterwards(self)
        finally:
            self.events.put_nowait(None)

    async def _run_worker(self) -> Failure | None:
        self._worker = worker = Worker(RESTORE_S)
        failure: Failure | None
        try:
            failure = await worker.call(partial(_perform, self.task), self._take_event)
        except WorkerDied as error:
            cause = str(error)
            if time.monotonic() - self._stopped_at > RESTORE_S:
                cause = f"did not stop within {RESTORE_S}s and was killed"
            if worker.returncode == KILLED:
                cause += ", so Triton may still have a trial's config: load the model again"
            # Only a worker that has not begun its task dies of SIGTERM.
            failure = (
                INTERRUPTED if worker.returncode == TERMINATED else Failure("INTERNAL", f"the worker {cause}")
            )
        finally:
            worker.terminate()
        await worker.finish()
        return failure

    def _take_event(self, event: Event) -> None:
        if isinstance(event, str):
            self.progress = event
        self.events.put_nowait(event)


def _perform(task: Task, send: Callable[[Event], None]) -> Failure | None:
    """In the worker, which gets SIGTERM if the task is cancelled or the gateway dies."""
    # A gateway that was started in the background passes on an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        interrupt_on_sigterm()
        # Imported here, so that a task can be cancelled in the seconds that this takes.
        from control_plane.api.methods import perform

        return perform(task, send)
    except KeyboardInterrupt:
        return INTERRUPTED
    except HeadwayError as error:
        return Failure("INVALID_ARGUMENT" if isinstance(error, BadInput) else "INTERNAL", str(error))
    except Exception as error:
        return Failure("INTERNAL", f"{type(error).__name__}: {error}")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
