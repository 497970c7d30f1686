import functools
import ipaddress
import logging
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from control_plane.cli.common import (
    ConfigNameOption,
    ModelsOption,
    RepositoryOption,
    TritonBinaryOption,
    TritonMetricsOption,
    metrics_url,
    parse_option,
    progress,
    triton_address,
)
from control_plane.errors import BadInput
from control_plane.spec.gateway import load_gateway
from control_plane.spec.mix import Agreements, load_agreements
from control_plane.spec.names import checked_name
from control_plane.triton.host import check_port, require

if TYPE_CHECKING:
    from control_plane.gateway.serving import Backend


def _port(help_text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, max=65535, metavar="PORT", help=help_text)
    return option


def serve(
    sla: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE[:SHARE]",
            help="The SLA whose tuned configs are served. Repeated, a mix; the first is the default class.",
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Tenants, cache, fallbacks and limits.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, _port("KServe and OpenAI over HTTP.")] = 8000,
    grpc_port: Annotated[int, _port("KServe over gRPC.")] = 8001,
    metrics_port: Annotated[
        int | None, _port("Metrics, with Triton's own. Default: the HTTP port + 2.")
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Serve beyond loopback without keys.")
    ] = False,
    triton: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="A running Triton's gRPC address. Default: start one."),
    ] = None,
    triton_metrics: TritonMetricsOption = None,
    record_trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Append the traffic, without content, to a .csv or .jsonl."),
    ] = None,
    models: ModelsOption = None,
    repository: RepositoryOption = None,
    config_name: ConfigNameOption = None,
    triton_binary: TritonBinaryOption = None,
) -> None:
    """Serve the models through the gateway, which shapes their traffic by priority."""
    import uvloop

    from control_plane.api.service import ControlPlane
    from control_plane.gateway import serving
    from control_plane.gateway.recorder import Recorder
    from control_plane.triton.server import Ports

    _show_log()
    written = load_agreements(sla or ["chat"])
    settings = load_gateway(config, written.slas)
    # The settings file may have a class of its own under a preset's name.
    agreements = Agreements(tuple((settings.classes[each.name.lower()], n) for each, n in written.shares))
    name = (
        agreements.name if config_name is None else parse_option("--config-name", checked_name, config_name)
    )
    if not (settings.file.tenants or allow_anonymous or _is_loopback(host)):
        raise BadInput(f"--host {host} would let anyone in: add tenants with keys, or pass --allow-anonymous")
    if len({http_port, grpc_port, metrics_port}) < 3:
        raise BadInput("--http-port, --grpc-port and --metrics-port must differ")
    require([check_port(host, http_port, "--http-port"), check_port(host, grpc_port, "--grpc-port")])
    if metrics_port:
        require([check_port(host, metrics_port, "--metrics-port")])
    elif (metrics_port := http_port + 2) in (grpc_port, 65536, 65537) or check_port(
        host, metrics_port, ""
    ).fix:
        progress(
            f"warning: port {metrics_port} is taken, so Triton's metrics are not served; set --metrics-port"
        )
        metrics_port = None

    trace_path = record_trace or settings.trace_path
    recorder = Recorder(trace_path) if trace_path else None
    with ExitStack() as stack:
        if triton:
            backend = _running_triton(triton, metrics_url(triton_metrics), repository, models or [])
        else:
            backend = _own_triton(repository, models or [], name, triton_binary, stack)
        control_plane = functools.partial(
            ControlPlane, agreements=agreements, config_name=name, repository=backend.repository
        )
        ports = Ports(host, http_port, grpc_port, metrics_port)
        uvloop.run(serving.serve(settings, backend, ports, recorder, control_plane))


def _running_triton(
    addresses: list[str], metrics: str | None, root: Path | None, models: list[str]
) -> "Backend":
    from control_plane.gateway.serving import Backend
    from control_plane.triton.repository import Repository

    if len(addresses) > 1:
        raise BadInput("--triton: one gateway serves one Triton; give one address")
    address = triton_address(addresses[0])
    return Backend(address, metrics, root and Repository.open(root).root, frozenset(models), None)


def _own_triton(
    root: Path | None, models: list[str], config_name: str, binary: Path | None, stack: ExitStack
) -> "Backend":
    from control_plane.export.install import export_missing
    from control_plane.gateway.serving import Backend
    from control_plane.gateway.supervisor import Supervisor
    from control_plane.triton.launch import require_startable
    from control_plane.triton.repository import Repository

    repository = Repository.open(root)
    repository.require(models)
    required = repository.with_dependencies(models or repository.default_models())
    require_startable(binary)
    export_missing(repository, map(repository.owner, required), progress)
    optional = [] if models else repository.ready_models(progress)
    if not required and not optional:
        raise BadInput(f"{repository.root} has no model that is ready to load; check --repository")
    supervisor = Supervisor(repository, required, optional, config_name, binary)
    stack.callback(supervisor.stop)
    progress("starting Triton")
    server = supervisor.start()
    return Backend(server.grpc_address, server.metrics_url, repository.root, frozenset(), supervisor)


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(each[4][0]).is_loopback for each in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def _show_log() -> None:
    class ToProgress(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            progress(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    logger = logging.getLogger("control_plane")
    logger.addHandler(ToProgress())
    logger.setLevel(logging.INFO)
