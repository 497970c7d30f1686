"""Options and printing that the commands share."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from control_plane.errors import BadInput

JSON_SCHEMA = 1
_STARTED_AT = time.monotonic()

RepositoryOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The model repository. Default: ./model_repository, laid out if absent."
    ),
]
ModelsOption = Annotated[list[str] | None, typer.Option("--model", metavar="M", help="A model; repeatable.")]
TritonBinaryOption = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH", help="The tritonserver to start. Default: the machine's own, else the embedded one."
    ),
]
ConfigNameOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The tuned config's name. Default: the SLA's.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")]

Parsed = TypeVar("Parsed")


def parse_option(flag: str, parse: Callable[[str], Parsed], written: str) -> Parsed:
    try:
        return parse(written)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}") from None


def progress(message: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _STARTED_AT), 60)
    print(f"[{minutes}:{seconds:02}] {message}", file=sys.stderr, flush=True)


def print_json(**fields: object) -> None:
    print(json.dumps({"schema": JSON_SCHEMA, **fields}, indent=2, allow_nan=False), flush=True)
