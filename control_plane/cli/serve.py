"""`serve`, which runs the gateway, and `replica`, which runs Triton alone."""

import functools
import ipaddress
import itertools
import logging
import signal
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from control_plane.cli.common import (
    ConfigNameOption,
    KeyVariableOption,
    LoadTimeoutOption,
    ModelsOption,
    RepositoryOption,
    SlasOption,
    TritonBinaryOption,
    api_key,
    metrics_url,
    progress,
    triton_address,
)
from control_plane.errors import BadInput, HeadwayError, parse_option
from control_plane.spec.gateway import GatewayFile, load_gateway, upstream_at
from control_plane.spec.mix import SlaMix, load_sla_mix
from control_plane.spec.names import checked_name
from control_plane.spec.units import parse_duration_s
from control_plane.triton.server.host import check_port, listen, require

if TYPE_CHECKING:
    from control_plane.gateway.gateway import Backend
    from control_plane.gateway.tls import ServerTls
    from control_plane.gateway.upstreams.replica import ReplicaAddress
    from control_plane.triton.history import History
    from control_plane.triton.repository import Repository
    from control_plane.triton.server.supervisor import Supervisor

_WATCH_S = 1.0
_MAX_WORKERS = 64


def _port_option(help_text: str, lowest: int = 1) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=lowest, max=65535, metavar="PORT", help=help_text)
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
    http_port: Annotated[int, _port_option("KServe and OpenAI over HTTP. 0 is any free port.", 0)] = 8000,
    grpc_port: Annotated[int, _port_option("KServe over gRPC. 0 is any free port.", 0)] = 8001,
    metrics_port: Annotated[
        int | None, _port_option("Metrics, with Triton's own. Default: the HTTP port + 2.", 0)
    ] = None,
    ready_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Exists while it serves, with its addresses as JSON.")
    ] = None,
    workers: Annotated[
        int,
        typer.Option(min=1, max=_MAX_WORKERS, metavar="N", help="Processes that take requests, a core each."),
    ] = 1,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Serve beyond loopback without keys.")
    ] = False,
    triton: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST:PORT",
            help="A running Triton's gRPC address, or a name for several; repeatable. Default: start one.",
        ),
    ] = None,
    triton_metrics: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="The metrics page of each --triton, in the same order."),
    ] = None,
    url: Annotated[
        list[str] | None,
        typer.Option(
            "--url", metavar="URL", help="A running OpenAI-compatible server, such as vLLM; repeatable."
        ),
    ] = None,
    key_variable: KeyVariableOption = None,
    feedback: Annotated[bool, typer.Option(help="Adjust limits to the traffic while serving.")] = True,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where the history and batches are kept. Default: .headway in the repository."
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve HTTPS and gRPC over TLS, with this PEM.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's key.")] = None,
    record_trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Append the traffic, without content, to a .csv or .jsonl."),
    ] = None,
    models: ModelsOption = None,
    repository: RepositoryOption = None,
    config_name: ConfigNameOption = None,
    triton_binary: TritonBinaryOption = None,
    load_timeout: LoadTimeoutOption = "5m",
) -> None:
    """Serve the models through the gateway, which shapes their traffic by priority."""
    import uvloop

    from control_plane.api.service import ControlPlane
    from control_plane.gateway import server
    from control_plane.gateway.gateway import Backend
    from control_plane.gateway.models.own_triton import address_of
    from control_plane.gateway.settings import LiveSettings
    from control_plane.gateway.telemetry.recorder import Recorder
    from control_plane.operations.operations import Started
    from control_plane.triton.history import History
    from control_plane.triton.repository import DEFAULT_OUTPUT, Repository

    _show_log()
    written = load_sla_mix(sla or ["chat"])
    settings = load_gateway(config, written.slas)
    # The settings file may have a class of its own under a preset's name.
    sla_mix = SlaMix(tuple((settings.classes[named.name.lower()], n) for named, n in written.shares))
    name = _config_name_of(config_name, sla_mix)
    if not (settings.file.tenants or allow_anonymous or _is_loopback(host)):
        raise BadInput(f"--host {host} would let anyone in: add tenants with keys, or pass --allow-anonymous")
    tls = _server_tls(tls_cert, tls_key)
    flags = {"--http-port": http_port, "--grpc-port": grpc_port, "--metrics-port": metrics_port}
    named = {flag: port for flag, port in flags.items() if port}
    if len(set(named.values())) < len(named):
        raise BadInput("--http-port, --grpc-port and --metrics-port must differ")
    # Now too, so that a port in use does not cost the user Triton's start.
    require([check_port(host, port, flag) for flag, port in named.items()])
    if ready_file:
        ready_file.unlink(missing_ok=True)

    trace_path = record_trace or settings.trace_path
    recorder = Recorder(trace_path) if trace_path else None
    urls = _url_replicas(url or [], api_key(key_variable), settings.file)
    opened = Repository.open(repository) if repository or not (triton or urls) else None
    state = (state or (opened.root if opened else DEFAULT_OUTPUT) / ".headway").resolve()
    history = History(state)
    with ExitStack() as stack:
        if opened and not triton:
            supervisor = _own_triton(opened, models or [], name, triton_binary, history, load_timeout)
            stack.callback(supervisor.stop)
            backend = Backend(
                (address_of(supervisor.start()), *urls), opened.root, frozenset(), supervisor, state
            )
        else:
            backend = _running_tritons(triton or [], triton_metrics or [], opened, models or [], state)
            backend = replace(backend, addresses=(*backend.addresses, *urls))
        started = Started(sla_mix, name, backend.repository, history, feedback)
        http = stack.enter_context(listen(host, http_port, "--http-port"))
        metrics = _metrics_listener(host, metrics_port, http_port, grpc_port)
        listeners = server.Listeners(host, grpc_port, http, metrics, tls, ready_file, workers)
        live = LiveSettings(settings, config, functools.partial(load_gateway, config, written.slas))
        uvloop.run(
            server.serve(live, backend, listeners, recorder, functools.partial(ControlPlane, started=started))
        )


def replica(
    sla: SlasOption = ["chat"],  # noqa: B006
    host: Annotated[str, typer.Option(help="The address to listen on. Triton checks no keys.")] = "127.0.0.1",
    http_port: Annotated[int, _port_option("Triton's HTTP.")] = 8000,
    grpc_port: Annotated[int, _port_option("Triton's gRPC, for the gateways.")] = 8001,
    metrics_port: Annotated[int, _port_option("Triton's metrics.")] = 8002,
    models: ModelsOption = None,
    repository: RepositoryOption = None,
    config_name: ConfigNameOption = None,
    triton_binary: TritonBinaryOption = None,
    load_timeout: LoadTimeoutOption = "5m",
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve gRPC over TLS, with this PEM.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's key.")] = None,
    tls_name: Annotated[str, typer.Option(metavar="NAME", help="The name that it is for.")] = "localhost",
    ready_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Exists while the models are loaded.")
    ] = None,
) -> None:
    """Run Triton alone, with the tuned configs, for gateways elsewhere to use."""
    from control_plane.triton.repository import Repository
    from control_plane.triton.server.process import Ports, TritonTls

    _show_log()
    if ready_file:
        ready_file.unlink(missing_ok=True)
    checked = _server_tls(tls_cert, tls_key)
    tls = TritonTls(checked.certificate, checked.key, tls_name) if checked else None
    name = _config_name_of(config_name, load_sla_mix(sla))
    flags = {"--http-port": http_port, "--grpc-port": grpc_port, "--metrics-port": metrics_port}
    require([check_port(host, port, flag) for flag, port in flags.items()])
    supervisor = _own_triton(
        Repository.open(repository), models or [], name, triton_binary, None, load_timeout
    )
    ports = Ports(host, http_port, grpc_port, metrics_port)
    try:
        server = supervisor.start(ports=ports, tls=tls, echo=progress)
        loaded = [model for model, is_ready in server.models().items() if is_ready]
        if ready_file:
            ready_file.touch()
        progress(f"serving {', '.join(loaded)} on gRPC {ports.address(grpc_port)}")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        while server.healthy:
            server.require_running()
            time.sleep(_WATCH_S)
        # Whatever started this can start it again, and the gateways route around it meanwhile.
        raise HeadwayError(f"Triton or one of its models has died: {server.last_words()}")
    except KeyboardInterrupt:
        progress("stopping")
    finally:
        if ready_file:
            ready_file.unlink(missing_ok=True)
        supervisor.stop()


def _metrics_listener(host: str, port: int | None, http_port: int, grpc_port: int) -> socket.socket | None:
    if port is not None or not http_port:
        return listen(host, port or 0, "--metrics-port")
    if (port := http_port + 2) not in (grpc_port, 65536, 65537):
        with suppress(HeadwayError):
            return listen(host, port, "--metrics-port")
    progress(f"warning: port {port} is taken, so Triton's metrics are not served; set --metrics-port")
    return None


def _running_tritons(
    written: list[str], metrics: list[str], repository: "Repository | None", models: list[str], state: Path
) -> "Backend":
    from control_plane.gateway.gateway import Backend
    from control_plane.gateway.upstreams.replica import ReplicaAddress
    from control_plane.triton.connection import Address

    addresses = [
        Address.parse(triton_address(item.strip())) for option in written for item in option.split(",")
    ]
    urls = [metrics_url(item.strip()) for option in metrics for item in option.split(",")]
    if len(urls) not in (0, len(addresses)):
        raise BadInput("--triton-metrics: give one for each --triton, in the same order, or none")
    seeds = tuple(dict.fromkeys(ReplicaAddress(*pair) for pair in itertools.zip_longest(addresses, urls)))
    return Backend(seeds, repository.root if repository else None, frozenset(models), None, state)


def _url_replicas(written: list[str], key: str | None, file: GatewayFile) -> "list[ReplicaAddress]":
    """Where the settings name the same URL, their key is the one that is used."""
    from control_plane.gateway.upstreams.replica import ReplicaAddress

    if key and not written:
        raise BadInput("--key-variable: it names the key of a --url, and there is none")
    given = [upstream_at(item, key) for option in written for item in option.split(",")]
    return [*map(ReplicaAddress.of_url, {one.url: one for one in (*given, *file.upstreams)}.values())]


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(info[4][0]).is_loopback for info in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def _config_name_of(written: str | None, sla_mix: SlaMix) -> str:
    return sla_mix.name if written is None else parse_option("--config-name", checked_name, written)


def _server_tls(certificate: Path | None, key: Path | None) -> "ServerTls | None":
    from control_plane.gateway.tls import ServerTls

    if bool(certificate) != bool(key):
        raise BadInput("--tls-cert and --tls-key go together")
    return ServerTls(certificate, key) if certificate and key else None


def _own_triton(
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


def _show_log() -> None:
    class ToProgress(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            progress(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    logger = logging.getLogger("control_plane")
    logger.addHandler(ToProgress())
    logger.setLevel(logging.INFO)
