"""What is known of files and batches, in SQLite. Their content lies beside it. Every call blocks.

Any number of processes may share it. Nothing is created until the first upload.
"""

import contextlib
import json
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from control_plane.gateway.errors import Invalid, TooLarge, Unavailable

FORMAT = 1
OPEN_STATUSES = ("validating", "in_progress", "finalizing", "cancelling")
# Every file and batch counts as at least this much, which bounds their number too.
MIN_CHARGE_BYTES = 100_000
# Of the files that a batch has while it is open.
WORK_SUFFIXES = (".plan", ".bodies", ".lock")
_LOCK_WAIT_S = 30
_PURPOSE = "json_extract(fields, '$.purpose')"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS items (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, kind TEXT, tenant TEXT,
    is_open INTEGER, charged_bytes INTEGER, forget_at REAL, fields TEXT
);
CREATE INDEX IF NOT EXISTS by_tenant ON items (tenant, charged_bytes);
CREATE INDEX IF NOT EXISTS by_age ON items (is_open, forget_at);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class StorageError(Unavailable):
    pass


@dataclass
class File:
    id: str
    tenant: str
    created_at: int
    forget_at: int
    size_bytes: int
    filename: str = ""
    # Empty while it is being uploaded.
    purpose: str = ""

    is_open = False


@dataclass
class Batch:
    id: str
    tenant: str
    created_at: int
    expires_at: int
    keep_s: int  # how long it and its results are kept once it has ended
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    status: str = "validating"
    reached_at: dict[str, int] = field(default_factory=dict)  # by status
    errors: list[dict[str, Any]] = field(default_factory=list)
    model: str = ""
    # Of its lines. `done` has a bit for each, in hexadecimal, by its place in the plan.
    total: int = 0
    completed: int = 0
    failed: int = 0
    done: str = "0"
    # Whatever lies beyond these in its two files of results was not committed, and is cut off.
    output_bytes: int = 0
    error_bytes: int = 0
    plan_bytes: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    # As its runner last found them.
    lines_per_s: float = 0.0
    saved_at: float = 0.0
    is_raised: bool = False
    trouble: str = ""

    @property
    def is_open(self) -> bool:
        return self.status in OPEN_STATUSES

    @property
    def remaining(self) -> int:
        return self.total - self.completed - self.failed

    @property
    def size_bytes(self) -> int:
        """Once it has ended, its results are files."""
        return self.plan_bytes + self.output_bytes + self.error_bytes if self.is_open else 0

    @property
    def forget_at(self) -> int:
        return self.reached_at.get(self.status, self.created_at) + self.keep_s

    def result_id(self, kind: str) -> str:
        """Of its "output" or its "error" file."""
        return f"file-{self.id.removeprefix('batch_')}-{kind}"

    def reach(self, status: str, now: float) -> None:
        self.status, self.reached_at[status] = status, int(now)

    def results(self) -> list[File]:
        sizes = {} if self.is_open else {"output": self.output_bytes, "error": self.error_bytes}
        times = self.forget_at - self.keep_s, self.forget_at
        return [
            File(
                self.result_id(kind),
                self.tenant,
                *times,
                size_bytes,
                f"{self.id}_{kind}.jsonl",
                "batch_output",
            )
            for kind, size_bytes in sizes.items()
            if size_bytes
        ]


Item = TypeVar("Item", File, Batch)


@contextlib.contextmanager
def storage_errors() -> Iterator[None]:
    """Without their paths, since tenants are told."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StorageError(f"the storage of batches cannot be used: {cause}", retry_after_s=5) from None


class Store:
    def __init__(self, state: Path) -> None:
        self.folder = state / "batches"
        self._database = self.folder / "batches.sqlite"

    def add(self, item: File | Batch, limit_bytes: int) -> None:
        with self._transaction(writes=True) as database:
            used_bytes = self._used_bytes(database, item.tenant)
            if used_bytes + max(item.size_bytes, MIN_CHARGE_BYTES) > limit_bytes:
                raise TooLarge(
                    f"the tenant '{item.tenant}' has used {used_bytes:,} of its {limit_bytes:,} bytes of "
                    "storage, and this does not fit: delete files"
                )
            self._write(database, item)

    def replace(self, file: File) -> None:
        with self._transaction(writes=True) as database:
            self._write(database, file)

    def change(self, batch_id: str, change: Callable[[Batch], object]) -> Batch:
        """In one step. If that ends it, its results become files in the same step."""
        with self._transaction(writes=True) as database:
            (batch,) = self._read(database, Batch, "id = ?", batch_id)
            was_open = batch.is_open
            change(batch)
            for item in (batch, *(batch.results() if was_open else ())):
                self._write(database, item)
        return batch

    def find(self, kind: type[Item], tenant: str, item_id: str) -> Item | None:
        with self._transaction() as database:
            return next(iter(self._read(database, kind, "id = ? AND tenant = ?", item_id, tenant)), None)

    def page(
        self, kind: type[Item], tenant: str, after: str, count: int, *, ascending: bool, purpose: str = ""
    ) -> list[Item]:
        with self._transaction() as database:
            start = database.execute("SELECT number FROM items WHERE id = ? AND tenant = ?", (after, tenant))
            if not (row := start.fetchone()) and after:
                raise Invalid("after: it names nothing that is stored", parameter="after")
            beyond, order = (">", "ASC") if ascending else ("<", "DESC")
            where = (
                f"tenant = ?2 AND {_PURPOSE} IS NOT '' AND ?3 IN ('', {_PURPOSE}) "
                f"AND (?4 IS NULL OR number {beyond} ?4) ORDER BY number {order} LIMIT ?5"
            )
            return self._read(database, kind, where, tenant, purpose, row and row[0], count)

    def open_batches(self) -> list[Batch]:
        """The oldest first. It is asked all the time, also by gateways that never get a batch."""
        with storage_errors():
            if not self._database.exists():
                return []
        with self._transaction() as database:
            return self._read(database, Batch, "is_open = 1 ORDER BY number")

    def used_bytes(self, tenant: str) -> int:
        with self._transaction() as database:
            return self._used_bytes(database, tenant)

    def remove(self, item_id: str) -> None:
        """Its content goes first, so that none is ever left without a record."""
        with storage_errors():
            for suffix in ("", *WORK_SUFFIXES):
                (self.folder / f"{item_id}{suffix}").unlink(missing_ok=True)
        with self._transaction(writes=True) as database:
            database.execute("DELETE FROM items WHERE id = ?", (item_id,))

    def remove_expired(self, now: float) -> None:
        with self._transaction() as database:
            expired = database.execute(
                "SELECT id FROM items WHERE is_open = 0 AND forget_at <= ?", (now,)
            ).fetchall()
        for (item_id,) in expired:
            self.remove(item_id)

    @contextlib.contextmanager
    def _transaction(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        with storage_errors():
            if writes:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            place = self._database if writes or self._database.exists() else ":memory:"
            with contextlib.closing(sqlite3.connect(place, _LOCK_WAIT_S, isolation_level=None)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > FORMAT:
                    raise StorageError("the stored batches were written by a newer Headway: upgrade")
                if not version:
                    database.executescript(_SCHEMA)
                with database:
                    database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                    yield database

    @staticmethod
    def _read(database: sqlite3.Connection, kind: type[Item], where: str, *values: object) -> list[Item]:
        rows = database.execute(
            f"SELECT fields FROM items WHERE kind = ? AND {where}", (kind.__name__, *values)
        )
        return [kind(**json.loads(fields)) for (fields,) in rows]

    @staticmethod
    def _write(database: sqlite3.Connection, item: File | Batch) -> None:
        changing = (
            item.is_open,
            max(item.size_bytes, MIN_CHARGE_BYTES),
            item.forget_at,
            json.dumps(asdict(item)),
        )
        database.execute(
            "INSERT INTO items VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7) "
            "ON CONFLICT (id) DO UPDATE SET is_open = ?4, charged_bytes = ?5, forget_at = ?6, fields = ?7",
            (item.id, type(item).__name__, item.tenant, *changing),
        )

    @staticmethod
    def _used_bytes(database: sqlite3.Connection, tenant: str) -> int:
        return int(
            database.execute("SELECT total(charged_bytes) FROM items WHERE tenant = ?", (tenant,)).fetchone()[
                0
            ]
        )
