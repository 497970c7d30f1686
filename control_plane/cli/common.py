"""Options and printing that the commands share."""

import functools
import inspect
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from control_plane.errors import BadInput, brief, parse_option

JSON_SCHEMA = 1
_STARTED_AT = time.monotonic()

RepositoryOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The model repository. Default: ./model_repository, laid out if absent."
    ),
]
KeyVariableOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The environment variable that holds the URL's key.")
]
ModelsOption = Annotated[list[str] | None, typer.Option("--model", metavar="M", help="A model; repeatable.")]
SlasOption = Annotated[
    list[str],
    typer.Option(
        metavar="NAME|FILE[:SHARE]", help="chat, documents, analytics, or a file. Repeated, a mix of classes."
    ),
]
WorkloadOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The traffic: a description, or a trace.")
]
TritonBinaryOption = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH", help="The tritonserver to start. Default: the machine's own, else the embedded one."
    ),
]
TritonMetricsOption = Annotated[
    str | None, typer.Option(metavar="URL", help="A running Triton's metrics page.")
]
ConfigNameOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The tuned config's name. Default: the SLA's.")
]
DEFAULT_SERVER = "127.0.0.1:8001"
ServerOption = Annotated[
    str,
    typer.Option(
        metavar="HOST:PORT", help="The gateway's gRPC address. Its key is read from HEADWAY_ADMIN_KEY."
    ),
]
LoadTimeoutOption = Annotated[str, typer.Option(metavar="TIME", help="How long a model may take to load.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")]

Result = TypeVar("Result")


def triton_address(written: str, flag: str = "--triton") -> str:
    from control_plane.triton.connection import Address

    return str(parse_option(flag, Address.parse, written))


def api_key(variable: str | None) -> str | None:
    if variable and not os.environ.get(variable, "").strip():
        raise BadInput(f"--key-variable: the environment has no {brief(variable)}")
    return variable and os.environ[variable].strip()


def metrics_url(written: str | None) -> str | None:
    if written and not written.startswith(("http://", "https://")):
        raise BadInput("--triton-metrics: should be a URL such as http://localhost:8002/metrics")
    return written


def progress(message: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _STARTED_AT), 60)
    print(f"[{minutes}:{seconds:02}] {message}", file=sys.stderr, flush=True)


def print_json(**fields: object) -> None:
    print(json.dumps({"schema": JSON_SCHEMA, **fields}, indent=2, allow_nan=False), flush=True)


def with_groups(**groups: Callable[..., Any]) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Lets commands share a group of options, which typer would have each of them list again.

    Each named parameter gives way to the parameters of its function, and is passed that one's result.
    """

    def decorate(command: Callable[..., Result]) -> Callable[..., Result]:
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for parameter in members.get(name, {name: own}).values()
        ]

        @functools.wraps(command)
        def grouped(**values: Any) -> Result:
            for name, group in groups.items():
                values[name] = group(**{member: values.pop(member) for member in members[name]})
            return command(**values)

        grouped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return grouped

    return decorate
