import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from control_plane.cli.common import (
    ConfigNameOption,
    LoadTimeoutOption,
    ModelsOption,
    RepositoryOption,
    SlasOption,
    TritonBinaryOption,
    progress,
)
from control_plane.cli.serving import config_name_of, own_triton, port_option, server_tls, show_log
from control_plane.errors import HeadwayError
from control_plane.spec.mix import load_agreements

_WATCH_S = 1.0


def replica(
    sla: SlasOption = ["chat"],  # noqa: B006
    host: Annotated[str, typer.Option(help="The address to listen on. Triton checks no keys.")] = "127.0.0.1",
    http_port: Annotated[int, port_option("Triton's HTTP.")] = 8000,
    grpc_port: Annotated[int, port_option("Triton's gRPC, for the gateways.")] = 8001,
    metrics_port: Annotated[int, port_option("Triton's metrics.")] = 8002,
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
    from control_plane.triton.server.host import check_port, require
    from control_plane.triton.server.process import Ports, TritonTls

    show_log()
    if ready_file:
        ready_file.unlink(missing_ok=True)
    checked = server_tls(tls_cert, tls_key)
    tls = TritonTls(checked.certificate, checked.key, tls_name) if checked else None
    name = config_name_of(config_name, load_agreements(sla))
    flags = {"--http-port": http_port, "--grpc-port": grpc_port, "--metrics-port": metrics_port}
    require([check_port(host, port, flag) for flag, port in flags.items()])
    supervisor = own_triton(
        Repository.open(repository), models or [], name, triton_binary, None, load_timeout
    )
    ports = Ports(host, http_port, grpc_port, metrics_port)
    try:
        server = supervisor.start(ports, tls, progress)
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
