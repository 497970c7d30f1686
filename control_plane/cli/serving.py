"""What `serve` and `replica` share."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from control_plane.cli.common import parse_option, progress
from control_plane.errors import BadInput
from control_plane.spec.mix import Agreements
from control_plane.spec.names import checked_name
from control_plane.spec.units import parse_duration_s

if TYPE_CHECKING:
    from control_plane.gateway.tls import ServerTls
    from control_plane.triton.history import History
    from control_plane.triton.repository import Repository
    from control_plane.triton.server.supervisor import Supervisor


def port_option(help_text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, max=65535, metavar="PORT", help=help_text)
    return option


def config_name_of(written: str | None, agreements: Agreements) -> str:
    return agreements.name if written is None else parse_option("--config-name", checked_name, written)


def server_tls(certificate: Path | None, key: Path | None) -> "ServerTls | None":
    from control_plane.gateway.tls import ServerTls

    if bool(certificate) != bool(key):
        raise BadInput("--tls-cert and --tls-key go together")
    return ServerTls(certificate, key) if certificate and key else None


def own_triton(
    repository: "Repository",
    models: list[str],
    config_name: str,
    binary: Path | None,
    history: "History | None",
    load_timeout: str,
) -> "Supervisor":
    """Makes the models ready. The server is not started yet."""
    from control_plane.export.install import export_missing
    from control_plane.export.plans import refresh_plans
    from control_plane.triton.server.launch import require_startable
    from control_plane.triton.server.supervisor import Supervisor

    load_timeout_s = parse_option("--load-timeout", parse_duration_s, load_timeout)
    wanted = models or repository.default_models()
    required = repository.with_dependencies(wanted, config_name, bls=False)
    require_startable(binary)
    if models:
        # What a Python model seems to call is not worth refusing to start for.
        optional = repository.readable(repository.with_dependencies(models, config_name), progress)
        export_missing(repository, map(repository.owner, optional), progress)
        for model in optional:
            for warning in repository.callee_warnings(model, config_name):
                progress(f"warning: {warning}")
    else:
        export_missing(repository, map(repository.owner, required), progress)
        optional = repository.ready_models(progress)
    if not required and not optional:
        raise BadInput(f"{repository.root} has no model that is ready to load; check --repository")
    refresh_plans(repository, dict.fromkeys([*required, *optional]), progress)
    if history:
        history.drop_superseded(repository, config_name)
    progress("starting Triton")
    return Supervisor(repository, required, optional, config_name, binary, history, load_timeout_s)


def show_log() -> None:
    class ToProgress(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            progress(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    logger = logging.getLogger("control_plane")
    logger.addHandler(ToProgress())
    logger.setLevel(logging.INFO)
