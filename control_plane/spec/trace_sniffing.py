"""Tells a trace from a description, and unpacks one."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable
from pathlib import PurePath

from control_plane.errors import BadInput
from control_plane.spec.documents import MAX_FILE_BYTES
from control_plane.spec.text import decode_text
from control_plane.spec.trace_columns import names_a_time
from control_plane.spec.trace_options import MAX_TRACE_BYTES

_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"SQLite format": "a database",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}


def is_trace(content: bytes, name: str, description_keys: Iterable[str]) -> bool:
    suffix = PurePath(name).suffix.lower()
    if suffix in (".yaml", ".yml"):
        return False
    if suffix in (".csv", ".tsv", ".jsonl", ".ndjson") or len(content) > MAX_FILE_BYTES:
        return True
    if content.startswith((_GZIP, *_NOT_TEXT)):
        return True
    lines = _unfenced(decode_text(content, name)).split("\n")
    lines = [line for line in lines if line.strip()[:1] not in ("", "#")]
    text = "\n".join(lines).strip()
    if text.startswith(("[", "{")):
        return _holds_requests(text)
    if re.search(rf"""^[ \t]*["']?({"|".join(description_keys)})["']?[ \t]*:""", text, re.MULTILINE):
        return False
    return not all(re.match(r"\s*([a-zA-Z_][\w-]*\s*:|-)", line) for line in lines)


def _holds_requests(text: str) -> bool:
    try:
        first, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return text.startswith("[") or "}\n{" in text
    if isinstance(first, list) or "{" in text[end:]:
        return True
    return any(
        names_a_time(key) or (isinstance(value, list) and any(isinstance(each, dict) for each in value))
        for key, value in first.items()
    )


def trace_text(content: bytes, source: str) -> str:
    if content.startswith(_GZIP) and len(content) <= MAX_TRACE_BYTES:
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_TRACE_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            raise BadInput(f"{source}: is a gzip file that is damaged or cut short; copy it again") from None
    if len(content) > MAX_TRACE_BYTES:
        raise BadInput(
            f"{source}: is larger than the limit of {MAX_TRACE_BYTES // 10**6} MB for a trace; "
            "keep a part of it, such as the busiest day"
        )
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise BadInput(f"{source}: is {kind}; save it as CSV or JSON Lines")
    return _unfenced(decode_text(content, source))


def _unfenced(text: str) -> str:
    """Without the fence of a Markdown code block. Every line keeps its number."""
    if not (opening := re.match(r"(\s*+)```\w*", text)):
        return text
    return opening[1] + text[opening.end() :].rstrip().removesuffix("```")
