"""A user's file as text, however it was saved."""

from pathlib import Path

from control_plane.errors import BadInput

# Among every encoding there is, a short file with one accent could be a dozen things.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
GZIP, PARQUET = b"\x1f\x8b", b"PAR1"
# By the bytes that they start with.
BINARY_FORMATS = {
    GZIP: "compressed with gzip",
    PARQUET: "a Parquet file",
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"ARROW1": "an Arrow file",
    b"SQLite format": "a database",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    """At most one byte past the limit, which is enough for the caller to refuse it."""
    try:
        with path.open("rb") as file:
            return file.read(limit_bytes + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}); check the path") from None
    except ValueError:
        raise BadInput(f"{str(path)!r} is not a path: it holds a NUL") from None


def encoding_of(content: bytes) -> str:
    import chardet

    detected = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)
    # It names none for text with control characters, which is for the parser to judge.
    return detected["encoding"] or "utf-8"


def decode_text(content: bytes) -> str:
    """With line feeds alone, and no byte-order mark: files joined end to end have one at each seam."""
    text = content.decode(encoding_of(content), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")
