import time
from typing import Annotated

import typer

from control_plane.cli.common import (
    ConfigNameOption,
    ModelsOption,
    RepositoryOption,
    TritonBinaryOption,
    progress,
)
from control_plane.spec.sla import load_sla


def serve(
    sla: Annotated[str, typer.Option(metavar="NAME|FILE", help="Whose tuned configs to serve.")] = "chat",
    host: str = "127.0.0.1",
    http_port: int = 8000,
    grpc_port: int = 8001,
    models: ModelsOption = None,
    repository: RepositoryOption = None,
    config_name: ConfigNameOption = None,
    triton_binary: TritonBinaryOption = None,
) -> None:
    """Serve the repository's models with their tuned configs."""
    from control_plane.export.install import export_missing
    from control_plane.triton.host import check_port, require
    from control_plane.triton.repository import Repository
    from control_plane.triton.server import Ports, TritonServer

    name = config_name or load_sla(sla).name
    require([check_port(host, http_port, "--http-port"), check_port(host, grpc_port, "--grpc-port")])
    opened = Repository.open(repository)
    served = opened.with_dependencies(models or opened.models())
    export_missing(opened, served, progress)
    ports = Ports(host, http_port, grpc_port, http_port + 2)
    with TritonServer(opened.root, binary=triton_binary, config_name=name, ports=ports) as server:
        for model in served:
            server.load(model)
        progress(f"serving on {server.http_address} (HTTP) and {server.grpc_address} (gRPC)")
        while True:
            server.require_running()
            time.sleep(0.5)
