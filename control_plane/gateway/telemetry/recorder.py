"""A trace of the gateway's traffic: times, names and counts, but no content, key or tenant."""

import asyncio
import contextlib
import csv
import fcntl
import io
import json
import logging
import os
import stat
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from control_plane.errors import BadInput

FORMAT = 1
COLUMNS = ("timestamp", "model", "sla", "prompt_tokens", "output_tokens", "outcome", "headway_trace")
# Even of the shortest rows, this is no more than a workload may have.
MAX_FILE_BYTES = 200_000_000
_FLUSH_S = 1.0
# Bounds memory while the disk hangs.
_MAX_PENDING = 200_000
_MAX_LINE_BYTES = 4096
_HEADER = ",".join(COLUMNS).encode()
_log = logging.getLogger(__name__)


class Row(NamedTuple):
    arrived_at: float  # by the monotonic clock
    model: str
    sla: str
    prompt_tokens: int
    output_tokens: int
    outcome: str


class Recorder:
    def __init__(self, path: Path) -> None:
        """Creates the file, or goes on with an earlier recording."""
        self._path = path
        self._as_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        self._pending: list[Row] = []
        self._full = self._failing = self._overflowed = False
        try:
            with contextlib.ExitStack() as stack:
                self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
                stack.callback(os.close, self._file)
                self._take_over()
                stack.pop_all()
        except BlockingIOError:
            raise BadInput(f"another gateway is recording to {path}: give each a file of its own") from None
        except OSError as error:
            raise BadInput(f"cannot record to {path} ({error.strerror}): check the path") from None

    def record(self, row: Row) -> None:
        if len(self._pending) < _MAX_PENDING:
            self._pending.append(row)
        elif not self._overflowed:
            self._overflowed = True
            _log.warning("the disk is too slow for %s, so the trace has gaps", self._path)

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """On leaving it, every row has been written and the file is closed."""
        closing = asyncio.Event()
        task = asyncio.create_task(self._keep_writing(closing))
        try:
            yield
        finally:
            closing.set()
            await task
            with contextlib.suppress(OSError):
                os.close(self._file)

    async def _keep_writing(self, closing: asyncio.Event) -> None:
        while self._pending or not closing.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(closing.wait(), _FLUSH_S)
            rows, self._pending = self._pending, []
            if rows and not self._full:
                await asyncio.to_thread(self._write, rows)

    def _take_over(self) -> None:
        if not stat.S_ISREG(os.fstat(self._file).st_mode):
            raise BadInput(f"cannot record to {self._path}, which is not a regular file: name one")
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (size := os.fstat(self._file).st_size):
            self._append(b"" if self._as_json else _HEADER + b"\n")
            return
        lines = os.pread(self._file, 2 * _MAX_LINE_BYTES, 0).splitlines()
        if not (self._is_row(lines[0]) if self._as_json else lines[0] == _HEADER):
            raise BadInput(f"{self._path} is not a trace that this Headway recorded: name another file")
        tail = os.pread(self._file, _MAX_LINE_BYTES, max(0, size - _MAX_LINE_BYTES))
        unended = tail.rpartition(b"\n")[2]
        if unended == _HEADER or self._is_row(unended):
            self._append(b"\n")
        elif unended:
            _log.warning("%s ended in half a row, which is dropped", self._path)
            os.ftruncate(self._file, size - len(unended))

    def _is_row(self, line: bytes) -> bool:
        try:
            if self._as_json:
                return bool(json.loads(line)["headway_trace"] == FORMAT)
            return next(csv.reader([line.decode()]))[len(COLUMNS) - 1 :] == [str(FORMAT)]
        except (ValueError, LookupError, TypeError, RecursionError, csv.Error):
            return False

    def _write(self, rows: list[Row]) -> None:
        try:
            lines = self._lines(rows)
            if os.fstat(self._file).st_size + len(lines) > MAX_FILE_BYTES:
                self._full = True
                _log.warning(
                    "%s has reached the limit of %d MB, so recording has stopped; start a new file",
                    self._path,
                    MAX_FILE_BYTES // 10**6,
                )
                return
            self._append(lines)
        except OSError as error:
            if not self._failing:
                _log.warning("cannot write to %s (%s), so the trace has a gap", self._path, error.strerror)
            self._failing = True
        else:
            self._failing = False

    def _append(self, lines: bytes) -> None:
        """All of them, or none."""
        size = os.fstat(self._file).st_size
        try:
            while lines:
                lines = lines[os.write(self._file, lines) :]
        except OSError:
            os.ftruncate(self._file, size)
            raise

    def _lines(self, rows: list[Row]) -> bytes:
        to_wall_s = time.time() - time.monotonic()
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        for arrived_at, *facts in rows:
            when = datetime.fromtimestamp(arrived_at + to_wall_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            cells = (when, *facts, FORMAT)
            if self._as_json:
                print(json.dumps(dict(zip(COLUMNS, cells, strict=True))), file=text)
            else:
                table.writerow(map(_inert, cells))
        return text.getvalue().encode()


def _inert(cell: object) -> object:
    """A spreadsheet would run it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
