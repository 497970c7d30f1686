"""Takes the stored batches through their lives.

A process works on a batch only while it holds that batch's file lock, which the kernel frees if it dies.
"""

import asyncio
import contextlib
import fcntl
import logging
import math
import time
from collections import deque
from functools import partial

from control_plane.gateway.batches import planning, results
from control_plane.gateway.batches.lines import Checked, make_plan, unfinished
from control_plane.gateway.batches.sending import Sender
from control_plane.gateway.batches.store import (
    WORK_SUFFIXES,
    Batch,
    File,
    StorageError,
    Store,
    storage_errors,
)
from control_plane.gateway.errors import NotFound, RequestError, Unavailable, log_unexpected
from control_plane.gateway.gateway import Gateway

_LOOK_S, _SWEEP_S, _RETRY_S = 0.5, 10.0, 2.0
# Results are saved as they come, but no more often than the first. With none, the state is saved anyway.
_MIN_SAVE_S, _MAX_SAVE_S = 0.1, 2.0
# Its pace is that of the last minutes, and is judged once it has run for a while.
_PACE_S, _SETTLING_S, _SETTLING_SHARE = 300.0, 60.0, 0.05
# Each has files open, and one that is checked takes a helper process from clients' large requests.
_MAX_CHECKED, _MAX_ENDED = 1, 4
_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, gateway: Gateway, store: Store) -> None:
        self.changed = asyncio.Event()
        self._gateway, self._store = gateway, store
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._senders: dict[str, Sender] = {}
        self._checking, self._ending = asyncio.Semaphore(_MAX_CHECKED), asyncio.Semaphore(_MAX_ENDED)
        self._late: set[str] = set()
        self._is_closing, self._trouble = False, ""

    async def keep_running(self) -> None:
        swept_at = -math.inf
        while True:
            self.changed.clear()
            try:
                self._start_due(await asyncio.to_thread(self._store.open_batches), now := time.time())
                if now - swept_at > min(_SWEEP_S, self._gateway.settings.file.batches.keep):
                    await asyncio.to_thread(self._store.remove_expired, swept_at := now)
            except StorageError as error:
                self._complain(error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_S):
                    await self.changed.wait()

    async def close(self) -> None:
        """What has been answered is saved."""
        self._is_closing = True
        for sender in self._senders.values():
            sender.has_results.set()
        await asyncio.gather(*self._tasks.values())

    def _start_due(self, batches: list[Batch], now: float) -> None:
        lanes = planning.lanes(batches)
        self._late = {one.id for lane in lanes if planning.is_late(lane, now) for one in lane}
        # One that has begun goes on, here or elsewhere, so only the first of a lane is ever begun.
        waiting = {one.id for lane in lanes for one in lane[1:] if now < one.expires_at}
        for batch in batches:
            if batch.id not in waiting and batch.id not in self._tasks:
                self._tasks[batch.id] = asyncio.create_task(self._take(batch))

    async def _take(self, seen: Batch) -> None:
        """Through the stage that it is in."""
        is_running = seen.status == "in_progress" and time.time() < seen.expires_at
        turn = self._checking if seen.status == "validating" else self._ending
        try:
            async with contextlib.nullcontext() if is_running else turn:
                if not self._is_closing:
                    await self._advance(seen)
        except Exception as error:
            self._complain(error)
            await asyncio.sleep(0 if self._is_closing else _RETRY_S)
        finally:
            del self._tasks[seen.id]

    async def _advance(self, seen: Batch) -> None:
        path = self._store.folder / f"{seen.id}.lock"
        with storage_errors(), path.open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            batch = await asyncio.to_thread(self._store.find, Batch, seen.tenant, seen.id)
            if not (batch and batch.status == seen.status):
                return
            if batch.status in ("finalizing", "cancelling") or time.time() >= batch.expires_at:
                await asyncio.to_thread(self._end, batch)
            else:
                await (self._check if batch.status == "validating" else self._run)(batch)
        self.changed.set()

    async def _check(self, batch: Batch) -> None:
        gateway, folder = self._gateway, self._store.folder
        if await asyncio.to_thread(self._store.find, File, batch.tenant, batch.input_file_id):
            arguments = folder / batch.id, batch.endpoint, gateway.settings.file.limits.max_body
            checked = await gateway.offload.run(make_plan, folder / batch.input_file_id, *arguments)
        else:
            checked = Checked([{"code": "file_not_found", "message": "its input file has been deleted"}])
        model = gateway.settings.file.model_named(checked.model)
        try:
            # In an outage it is believed.
            with contextlib.suppress(Unavailable):
                if model:
                    await gateway.pipeline.model(model)
        except NotFound as error:
            checked = Checked([{"code": "model_not_found", "message": str(error), "param": "body.model"}])

        def record(stored: Batch) -> None:
            if stored.status == "validating":
                stored.errors, _, stored.total, stored.plan_bytes = checked
                stored.model = model
                stored.reach("failed" if checked.errors else "in_progress", time.time())

        await asyncio.to_thread(lambda: self._tidy(self._store.change(batch.id, record)))

    async def _run(self, batch: Batch) -> None:
        sender = self._senders[batch.id] = Sender(self._gateway, batch)
        sender.hold(await self._is_full(batch))
        lines = unfinished(self._store.folder / batch.id, int(batch.done, 16), with_bodies=True)
        sending, pace = asyncio.create_task(sender.send(lines)), _Pace(batch)
        sending.add_done_callback(lambda _: sender.has_results.set())
        is_full = False
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_MAX_SAVE_S):
                        await sender.has_results.wait()
                sender.has_results.clear()
                now = time.time()
                if (
                    is_over := sending.done()
                    or self._is_closing
                    or batch.status != "in_progress"
                    or now >= batch.expires_at
                ):
                    sending.cancel()
                    await asyncio.wait([sending])
                taken = sender.results.copy()
                sender.is_raised |= batch.id in self._late and pace.is_settled(now)
                trouble = "its tenant's storage is full: delete files" if is_full else sender.trouble
                note = partial(_note, pace.lines_per_s(len(taken), batch, now), sender.is_raised, trouble)
                try:
                    batch = await asyncio.to_thread(results.save, self._store, batch, taken, note)
                    sender.forget(len(taken))
                    sender.hold(is_full := await self._is_full(batch))
                    self._trouble = ""
                except StorageError as error:
                    if self._is_closing:
                        raise
                    self._complain(error)
                    sender.hold(True)
                    await asyncio.sleep(_RETRY_S)
                    continue
                if is_over:
                    if not sending.cancelled():
                        sending.result()
                    return
                await asyncio.wait([sending], timeout=_MIN_SAVE_S)
        finally:
            sending.cancel()
            del self._senders[batch.id]

    async def _is_full(self, batch: Batch) -> bool:
        used_bytes = await asyncio.to_thread(self._store.used_bytes, batch.tenant)
        return used_bytes > self._gateway.settings.file.batches.storage

    def _end(self, batch: Batch) -> None:
        status = {"finalizing": "completed", "cancelling": "cancelled"}.get(batch.status, "expired")
        lines = unfinished(self._store.folder / batch.id, int(batch.done, 16), with_bodies=False)
        left = (results.not_run(line, status) for line in (lines if batch.remaining else ()))

        def end(stored: Batch) -> None:
            stored.done, stored.trouble = "0", ""
            stored.reach(status, time.time())

        self._tidy(results.save(self._store, batch, left, end))

    def _tidy(self, batch: Batch) -> None:
        if not batch.is_open:
            empty = {batch.result_id("output"), batch.result_id("error")} - {
                file.id for file in batch.results()
            }
            for name in (*empty, *(batch.id + suffix for suffix in WORK_SUFFIXES)):
                (self._store.folder / name).unlink(missing_ok=True)

    def _complain(self, error: Exception) -> None:
        if isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, RequestError):
            log_unexpected(error)
        elif str(error) != self._trouble:
            self._trouble = str(error)
            _log.warning("batches are held up: %s", error)


def _note(lines_per_s: float, is_raised: bool, trouble: str, stored: Batch) -> None:
    stored.lines_per_s, stored.saved_at = lines_per_s, time.time()
    stored.is_raised, stored.trouble = is_raised, trouble
    if stored.status == "in_progress" and not stored.remaining:
        stored.reach("finalizing", stored.saved_at)


class _Pace:
    def __init__(self, batch: Batch) -> None:
        self._readings = deque([(began_at := time.time(), batch.remaining)])
        self._settled_at = began_at + min(
            _SETTLING_S, _SETTLING_SHARE * (batch.expires_at - batch.created_at)
        )

    def is_settled(self, now: float) -> bool:
        return now >= self._settled_at

    def lines_per_s(self, unsaved: int, batch: Batch, now: float) -> float:
        """One that gets nothing done is given half a line, which makes it late and not unknown."""
        self._readings.append((now, remaining := batch.remaining - unsaved))
        while now - self._readings[1][0] > _PACE_S:
            self._readings.popleft()
        since, before = self._readings[0]
        return max(before - remaining, 0.5 * self.is_settled(now)) / max(now - since, _MIN_SAVE_S)
