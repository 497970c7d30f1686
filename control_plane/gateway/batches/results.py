"""Writes lines' results so that each appears exactly once, whenever a process dies or a disk fills.

They are appended and flushed, and only then committed, with the files' new sizes. An append begins at the
committed size, so it replaces whatever an attempt before it left.
"""

import json
import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from control_plane.gateway.batches.lines import Line
from control_plane.gateway.batches.store import Batch, Store, storage_errors

# In JSON, these can only be white space.
_ON_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")


class Result(NamedTuple):
    place: int
    is_ok: bool
    written: bytes
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


def answered(line: Line, status: int, request_id: str, body: bytes, *usage: int) -> Result:
    head = json.dumps({"status_code": status, "request_id": request_id})[:-1].encode()
    response = b'%b, "body": %b}' % (head, body.translate(_ON_ONE_LINE))
    return Result(line.place, status == 200, _written(line, response, b"null"), *usage)


def not_run(line: Line, status: str) -> Result:
    error = {"code": f"batch_{status}", "message": f"the batch {status} before this request was answered"}
    return Result(line.place, False, _written(line, b"null", json.dumps(error).encode()))


def save(store: Store, batch: Batch, results: Iterable[Result], also: Callable[[Batch], object]) -> Batch:
    """Only the holder of its lock may, and with `batch` as last committed. `also` is part of the commit."""
    done, counts, tokens = int(batch.done, 16), [0, 0], [0, 0, 0]
    paths = [store.folder / batch.result_id(kind) for kind in ("error", "output")]
    sizes = [batch.error_bytes, batch.output_bytes]
    with storage_errors(), _opened(paths[0], sizes[0]) as errors, _opened(paths[1], sizes[1]) as output:
        for result in results:
            sizes[result.is_ok] += (output if result.is_ok else errors).write(result.written)
            done |= 1 << result.place
            counts[result.is_ok] += 1
            tokens = [total + own for total, own in zip(tokens, result[3:], strict=True)]
        for file in (errors, output) if any(counts) else ():
            file.flush()
            os.fsync(file)

    def commit(stored: Batch) -> None:
        stored.done, stored.failed, stored.completed = (
            f"{done:x}",
            batch.failed + counts[0],
            batch.completed + counts[1],
        )
        stored.error_bytes, stored.output_bytes = sizes
        stored.input_tokens = batch.input_tokens + tokens[0]
        stored.cached_tokens = batch.cached_tokens + tokens[1]
        stored.output_tokens = batch.output_tokens + tokens[2]
        also(stored)

    return store.change(batch.id, commit)


def _opened(path: Path, committed_bytes: int) -> BinaryIO:
    path.touch()
    os.truncate(path, committed_bytes)
    return path.open("ab")


def _written(line: Line, response: bytes, error: bytes) -> bytes:
    head = json.dumps({"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": line.custom_id})[:-1].encode()
    return b'%b, "response": %b, "error": %b}\n' % (head, response, error)
