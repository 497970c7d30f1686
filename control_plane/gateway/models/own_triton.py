"""Starts the gateway's own Triton again if it dies, freezes or hangs."""

import asyncio
import logging
from collections.abc import Callable

from control_plane.errors import HeadwayError
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import ReplicaAddress
from control_plane.triton.connection import Address
from control_plane.triton.server.process import TritonServer
from control_plane.triton.server.supervisor import Supervisor

_WATCH_S = 0.5
_MAX_PAUSE_S = 30
_log = logging.getLogger(__name__)


def address_of(server: TritonServer) -> ReplicaAddress:
    return ReplicaAddress(Address.parse(server.grpc_address), server.metrics_url)


async def keep_alive(
    supervisor: Supervisor, fleet: Fleet, catalog: Catalog, on_restart: Callable[[str], None]
) -> None:
    while True:
        await asyncio.sleep(_WATCH_S)
        if not (trouble := await _trouble(supervisor, fleet)):
            continue
        _log.warning("%s; starting it again", trouble)
        on_restart(trouble)
        # Killing what is left of it fails every waiting call at once.
        await asyncio.to_thread(supervisor.stop, at_once=True)
        supervisor.keep_only(catalog.names())
        await fleet.replace(address_of(await _start_again(supervisor)))
        await catalog.refresh()
        _log.info("Triton is serving again")


async def _trouble(supervisor: Supervisor, fleet: Fleet) -> str:
    if not await asyncio.to_thread(lambda: supervisor.server and supervisor.server.healthy):
        return "Triton or one of its models has died"
    for replica in [replica for replica in fleet.replicas if replica.is_triton]:
        if replica.is_frozen:
            return "Triton is frozen"
        # Unloading it would wait for the hung call for ever.
        if hung := [model for model, is_awaited in replica.silent.items() if not is_awaited]:
            return f"Triton's model '{hung[0]}' has hung"
    return ""


async def _start_again(supervisor: Supervisor) -> TritonServer:
    pause_s = 1
    while True:
        try:
            return await asyncio.to_thread(supervisor.start)
        except (HeadwayError, OSError) as error:
            _log.warning("%s; trying again in %d s", error, pause_s)
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _MAX_PAUSE_S)
