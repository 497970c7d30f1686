"""Checks a batch's input file, and plans its run. It imports little, since it runs in a helper process.

A plan is two files. `.bodies` has each line's request, in UTF-8. `.plan` has a line of JSON for each, in the
order in which they are to run: its custom id, and the offset and size of its body.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from control_plane.errors import brief
from control_plane.gateway.requests.forwarded import Forwarded, members

MAX_LINES, MAX_ID_CHARACTERS = 50_000, 512
_MAX_ERRORS = 100
_BLOCK_BYTES = 64
# A line is answered whole, and in the batch's own class.
_DROPPED = ("stream", "stream_options", "service_tier")


class Checked(NamedTuple):
    errors: list[dict[str, Any]]
    model: str = ""
    total: int = 0
    plan_bytes: int = 0


class Line(NamedTuple):
    place: int  # in the plan
    custom_id: str
    body: bytes


class _BadLine(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.fields = {"code": code, "message": message, "param": param}


def make_plan(source: Path, target: Path, endpoint: str, max_line_bytes: int) -> Checked:
    with source.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with (
        source.open(encoding=encoding, errors="surrogateescape") as text,
        target.with_suffix(".bodies").open("wb") as bodies,
        target.with_suffix(".plan").open("w") as plan,
        # A temporary database, which sorts within a few megabytes of memory.
        closing(sqlite3.connect("")) as index,
    ):
        index.execute("CREATE TABLE lines (custom_id TEXT UNIQUE, prefix BLOB, start INTEGER, size INTEGER)")
        try:
            checked = _read_all(text, endpoint, max_line_bytes, bodies, index)
        except UnicodeError:
            return Checked(
                [_BadLine("invalid_encoding", "the file is not text: save it as JSON Lines").fields]
            )
        if checked.errors:
            return checked
        for entry in index.execute("SELECT custom_id, start, size FROM lines ORDER BY prefix, start"):
            plan.write("[{}, {}, {}]\n".format(*entry))
        for written in (plan, bodies):
            written.flush()
            os.fsync(written)
        return checked._replace(plan_bytes=plan.tell() + bodies.tell())


def _read_all(
    text: TextIO, endpoint: str, max_line_bytes: int, bodies: BinaryIO, index: sqlite3.Connection
) -> Checked:
    errors: list[dict[str, Any]] = []
    model, total = "", 0
    for number, line in _numbered(text, max_line_bytes):
        try:
            if total == MAX_LINES:
                raise _BadLine("too_many_tasks", f"a batch may have {MAX_LINES:,} lines: split the file")
            custom_id, body = _read(line, endpoint, max_line_bytes)
            if body["model"] != (model := model or body["model"]):
                raise _BadLine("mismatched_model", f"every line must be for {brief(model)}", "body.model")
            try:
                written, prefix = b"{%b}" % members(body), _prefix_key(endpoint, body)
            except RecursionError:
                raise _BadLine("invalid_json_line", "the line is nested too deeply") from None
            row = json.dumps(custom_id), prefix, bodies.tell(), bodies.write(written)
            if not index.execute("INSERT OR IGNORE INTO lines VALUES (?, ?, ?, ?)", row).rowcount:
                raise _BadLine("duplicate_custom_id", f"an earlier line has {brief(custom_id)}", "custom_id")
            total += 1
        except _BadLine as bad:
            errors.append(bad.fields | {"line": number})
            if len(errors) == _MAX_ERRORS or total == MAX_LINES:
                break
    if not (errors or total):
        errors.append(_BadLine("empty_file", "the file has no requests").fields)
    return Checked(errors) if errors else Checked([], model, total)


def unfinished(target: Path, done: int, *, with_bodies: bool) -> Iterator[Line]:
    with target.with_suffix(".plan").open() as plan, target.with_suffix(".bodies").open("rb") as bodies:
        for place, entry in enumerate(plan):
            if not done >> place & 1:
                custom_id, offset, size = json.loads(entry)
                yield Line(place, custom_id, os.pread(bodies.fileno(), size, offset) if with_bodies else b"")


def _numbered(text: TextIO, most: int) -> Iterator[tuple[int, str]]:
    """Those that are not blank. One that is too long is cut just past the limit."""
    for number, line in enumerate(iter(lambda: text.readline(most + 1), ""), 1):
        rest = line
        while len(rest) > most and not rest.endswith("\n"):
            rest = text.readline(most + 1)
        # Files that were joined have a byte-order mark each.
        if line.strip("\ufeff \t\n"):
            yield number, line


def _read(line: str, endpoint: str, max_line_bytes: int) -> tuple[str, dict[str, Any]]:
    if len(line) > max_line_bytes:
        raise _BadLine("line_too_long", f"a line may have {max_line_bytes:,} characters")
    try:
        written = json.loads(line.lstrip("\ufeff").encode())
    except UnicodeEncodeError:
        raise _BadLine("invalid_encoding", "the line is not valid UTF-8: save the file as that") from None
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else "it is too deep or long"
        )
        raise _BadLine("invalid_json_line", f"the line is not valid JSON: {cause}") from None
    if not isinstance(written, dict):
        raise _BadLine(
            "invalid_json_line", "the line must be a JSON object, with custom_id, method, url and body"
        )
    custom_id, body = written.get("custom_id"), written.get("body")
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_ID_CHARACTERS):
        raise _BadLine(
            "invalid_custom_id", f"it must be a string of 1 to {MAX_ID_CHARACTERS} characters", "custom_id"
        )
    if written.get("method") != "POST":
        raise _BadLine("invalid_method", "the method must be POST", "method")
    if written.get("url") != endpoint:
        raise _BadLine("mismatched_endpoint", f"the url must be the batch's endpoint, {endpoint}", "url")
    if not (isinstance(body, dict) and isinstance(body.get("model"), str) and body["model"]):
        raise _BadLine("missing_required_parameter", "the body must be an object with a model", "body.model")
    return custom_id, {key: value for key, value in body.items() if key not in _DROPPED}


def _prefix_key(endpoint: str, body: dict[str, Any]) -> bytes:
    """In the order of these, prompts that begin alike are neighbours, and so find the prefix cache warm."""
    prefix = Forwarded.of(endpoint, body).prefix
    ends = range(_BLOCK_BYTES, len(prefix) + 1, _BLOCK_BYTES)
    return b"".join((zlib.crc32(prefix[end - _BLOCK_BYTES : end]) & 0xFFFF).to_bytes(2) for end in ends)
