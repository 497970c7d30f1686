import asyncio

from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import SHARED, ReplicaAddress
from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.spec.gateway import load_gateway
from control_plane.triton.connection import Address
from control_plane.triton.repository import Repository


def test_a_changed_config_drops_the_forecasts_of_an_idle_queue_only(backend):
    config = Repository(backend.root).config("spare")

    async def check():
        settings = load_gateway(None, [])
        fleet = Fleet([ReplicaAddress(Address.parse(backend.grpc_address))], settings.file)
        catalog = Catalog(fleet, settings, None, frozenset(["spare"]))
        await fleet.start()

        async def queue_after_loading(*changed):
            backend.load("spare", *changed)
            await catalog.refresh("spare")
            return catalog.models["spare"].queues[SHARED]

        first = await queue_after_loading()
        assert await queue_after_loading() is first
        config.parameters["note"].string_value = "changed"
        second = await queue_after_loading(config)
        assert second is not first
        second.admission.offer(QueuedRequest("tenant", 1, 1, 0, 1))
        second.admission.dispatch(0)
        config.parameters["note"].string_value = "changed again"
        assert await queue_after_loading(config) is second
        await fleet.close()

    try:
        asyncio.run(check())
    finally:
        backend.load("spare")
