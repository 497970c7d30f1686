"""What workers must agree on request by request: tenants' quotas, and the claims on in-flight limits.

It lies in files without a name, under a lock that the kernel lifts if its holder dies.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from typing import Self

from control_plane.gateway.models.leases import Board
from control_plane.scheduling.admission.quota import Exceeded, Quota, Standing

_POST_INTERVAL_S = 0.005
# Unwritten parts of a file take no memory.
_POST_STRIDE_BYTES = 2**30
_SIZE = struct.Struct("Q")


class SharedFile:
    def __init__(self, path: str) -> None:
        self.path, self._file = path, os.open(path, os.O_RDWR)

    @classmethod
    def create(cls) -> Self:
        return cls(f"/proc/{os.getpid()}/fd/{os.memfd_create('headway')}")

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.path,)

    def __enter__(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def read(self, at: int, size: int) -> bytes:
        return os.pread(self._file, size, at).ljust(size, b"\0")

    def write(self, at: int, content: bytes) -> None:
        os.pwrite(self._file, content, at)


class Posts:
    def __init__(self, workers: int) -> None:
        self._file, self._workers = SharedFile.create(), workers

    def board(self, worker: int) -> Board:
        async def post(content: bytes) -> list[bytes]:
            with self._file:
                self._write(worker, content)
                posts = [self._read(other) for other in range(self._workers) if other != worker]
            return list(filter(None, posts))

        return Board(post, _POST_INTERVAL_S)

    def forget(self, worker: int) -> None:
        with self._file:
            self._write(worker, b"")

    def _write(self, worker: int, content: bytes) -> None:
        self._file.write(worker * _POST_STRIDE_BYTES, _SIZE.pack(len(content)) + content)

    def _read(self, worker: int) -> bytes:
        at = worker * _POST_STRIDE_BYTES
        return self._file.read(at + _SIZE.size, *_SIZE.unpack(self._file.read(at, _SIZE.size)))


class QuotaTable:
    """A row for each tenant: what it has spent, and how many requests it has open in each worker."""

    def __init__(self, workers: int) -> None:
        self.rows: dict[str, int] = {}  # by tenant; the primary gives them out
        self._file, self._format = SharedFile.create(), f"4d{workers}q"

    @contextlib.contextmanager
    def row(self, tenant: str) -> Iterator[list[float]]:
        size = struct.calcsize(self._format)
        with self._file:
            values = list(struct.unpack(self._format, self._file.read(self.rows[tenant] * size, size)))
            yield values
            self._file.write(self.rows[tenant] * size, struct.pack(self._format, *values))

    def forget(self, worker: int) -> None:
        for tenant in self.rows:
            with self.row(tenant) as values:
                values[4 + worker] = 0


class SharedQuota(Quota):
    def __init__(self, table: QuotaTable, worker: int, tenant: str) -> None:
        super().__init__(None, None, None)
        self._table, self._column, self._tenant = table, 4 + worker, tenant

    def set_limits(self, requests: int | None, tokens: int | None, max_concurrent: int | None) -> None:
        # Once its open requests are in the table, their ends must be too.
        was_limited = self.is_limited
        super().set_limits(requests, tokens, max_concurrent)
        self.is_limited |= was_limited

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with self._table.row(self._tenant) as values:
            self.spending = values[:4]
            self.concurrent_elsewhere = int(sum(values[4:]) - values[self._column])
            yield
            values[:4], values[self._column] = self.spending, self.concurrent

    def shortfall(self, tokens: int, now: float) -> Exceeded | None:
        with self._current():
            return super().shortfall(tokens, now)

    def standing(self, now: float) -> dict[str, Standing]:
        with self._current():
            return super().standing(now)

    def _take(self, tokens: int, now: float) -> Exceeded | None:
        with self._current():
            return super()._take(tokens, now)

    def _end(self, requests: int, tokens: int, now: float) -> None:
        with self._current():
            super()._end(requests, tokens, now)
