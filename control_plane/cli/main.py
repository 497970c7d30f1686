"""The `headway` command. An error is a line or two and an exit status, never a traceback."""

import importlib.metadata
import io
import os
import sys
from typing import Annotated, NoReturn

import typer

from control_plane.cli.admin import apply, rollback, status
from control_plane.cli.cost import cost
from control_plane.cli.doctor import doctor
from control_plane.cli.export import export
from control_plane.cli.serve import replica, serve
from control_plane.cli.simulate import simulate
from control_plane.cli.tune import sweep, tune, verify
from control_plane.cli.workload import workload
from control_plane.errors import HeadwayError
from control_plane.machine import interrupt_on_sigterm

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    tune,
    verify,
    serve,
    replica,
    apply,
    rollback,
    status,
    sweep,
    simulate,
    workload,
    cost,
    export,
    doctor,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"headway {importlib.metadata.version('headway')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find, prove and keep the Triton batching configuration that carries the most traffic within an SLA."""


def _fail(message: str, exit_status: int) -> NoReturn:
    print(f"headway: {message}", file=sys.stderr)
    sys.exit(exit_status)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    interrupt_on_sigterm()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot show must not cost a result.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_status = app(prog_name="headway", standalone_mode=False)
    except HeadwayError as error:
        _fail(str(error), error.exit_status)
    except Exception as error:
        if usage_message := getattr(error, "format_message", None):
            _fail(f"{usage_message()}\nSee 'headway --help'.", 2)
        if os.environ.get("HEADWAY_DEBUG"):
            raise
        if isinstance(error, OSError) and error.strerror:
            _fail(f"{error.strerror}: {error.filename}" if error.filename else error.strerror, 1)
        _fail(f"{type(error).__name__}: {error}\nSet HEADWAY_DEBUG=1 to see the traceback.", 1)
    # Typer turns Ctrl-C into this status.
    if exit_status == 130:
        _fail("interrupted", 1)
    sys.exit(exit_status)
