"""Which replicas lack a model's active config, having started or come back since it was set."""

import contextlib

from control_plane.gateway.errors import RequestError
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import Replica
from control_plane.operations.rollout.releases import is_loaded
from control_plane.triton.history import Release


class Reconciler:
    """Each is seen to once for a join and a release. What is then loaded by hand is left so."""

    def __init__(self, fleet: Fleet, only: frozenset[str]) -> None:
        self._fleet, self._only = fleet, only
        self._settled: dict[tuple[Replica, str], tuple[int, str]] = {}

    def settle(self, replica: Replica, model: str, release: Release) -> None:
        self._settled[replica, model] = replica.joins, release.identity

    async def due(self, active: dict[str, Release]) -> list[tuple[Replica, str]]:
        self._settled = {key: seen for key, seen in self._settled.items() if key[0] in self._fleet.replicas}
        return [
            (replica, model)
            for replica in self._fleet.up
            if replica.is_triton
            for model, release in active.items()
            if (not self._only or model in self._only) and await self._is_due(replica, model, release)
        ]

    async def _is_due(self, replica: Replica, model: str, release: Release) -> bool:
        if (earlier := self._settled.get((replica, model))) == (replica.joins, release.identity):
            return False
        if info := replica.models.get(model):
            if has_it := is_loaded(info, release):
                self.settle(replica, model, release)
            return not has_it
        # A replica that never had the model may be meant for others.
        return earlier is not None and earlier[0] != replica.joins and await _has_finished_loading(replica)


async def _has_finished_loading(replica: Replica) -> bool:
    """One that is starting may be about to load the model itself, which would undo ours."""
    with contextlib.suppress(RequestError):
        return not await replica.upstream.models(loading=True)
    return False
