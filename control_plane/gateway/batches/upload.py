"""Writes the file of a multipart form to disk as it arrives."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from control_plane.gateway.batches.store import storage_errors
from control_plane.gateway.errors import Invalid, TooLarge

MAX_FILE_BYTES = 200 * 2**20
# Of all that the form holds beside its file.
MAX_FIELD_BYTES = 16 * 1024


class Upload(NamedTuple):
    filename: str
    size_bytes: int
    fields: dict[str, str]


def too_large() -> TooLarge:
    return TooLarge(
        f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MB: split it", parameter="file"
    )


async def receive(content_type: str, pieces: AsyncIterator[bytes], path: Path) -> Upload:
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise Invalid("the body must be multipart/form-data, with the fields file and purpose")
    with storage_errors(), path.open("wb") as file:
        try:
            form, received_bytes = _Form(options[b"boundary"], file), 0
            async for piece in pieces:
                await asyncio.to_thread(form.parser.write, piece)
                received_bytes += len(piece)
                if form.size_bytes > MAX_FILE_BYTES:
                    raise too_large()
                if received_bytes - form.size_bytes > MAX_FIELD_BYTES:
                    raise TooLarge(f"beside its file, the form may have {MAX_FIELD_BYTES:,} bytes")
        except FormParserError:
            raise Invalid("the body is not a valid form") from None
        if not form.is_whole or form.filename is None:
            raise Invalid(
                "the form needs one whole file, as in curl -F file=@requests.jsonl", parameter="file"
            )
        file.flush()
        await asyncio.to_thread(os.fsync, file)
    fields = {name: value.decode(errors="replace") for name, value in form.fields.items()}
    return Upload(form.filename, form.size_bytes, fields)


class _Form:
    filename: str | None = None
    size_bytes, is_whole = 0, False

    def __init__(self, boundary: bytes, file: BinaryIO) -> None:
        self.fields: dict[str, bytes] = {}
        self._file, self._name, self._header, self._value = file, "", b"", b""
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_part_data": self._on_part_data,
                "on_end": self._on_end,
            },
        )

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            options = parse_options_header(self._value)[1]
            self._name = options.get(b"name", b"").decode(errors="replace")
            if self._name == "file":
                if self.filename is not None:
                    raise Invalid("the form may have only one file", parameter="file")
                self.filename = options.get(b"filename", b"upload").decode(errors="replace")[:255]
        self._header = self._value = b""

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self.size_bytes += self._file.write(data[start:end])
        else:
            self.fields[self._name] = self.fields.get(self._name, b"") + data[start:end]

    def _on_end(self) -> None:
        self.is_whole = True
