"""Tries a model and its fallbacks in turn, for as long as no byte of an answer has been sent."""

from control_plane.gateway.auth import Caller
from control_plane.gateway.errors import Invalid, NotFound, RequestError
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.model import Model
from control_plane.gateway.pipeline.dispatch import Executor
from control_plane.gateway.requests.execution import Execution
from control_plane.gateway.requests.request import Builder, Work
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.openai import RemoteModels
from control_plane.gateway.upstreams.triton import Metadata
from control_plane.spec.gateway import Fallback, GatewayConfig, GatewayFile


class Router:
    def __init__(self, config: GatewayConfig, fleet: Fleet, catalog: Catalog) -> None:
        self._remote = RemoteModels()
        self._fleet, self._catalog = fleet, catalog
        self.reconfigure(config)

    def reconfigure(self, config: GatewayConfig) -> None:
        self._executor = Executor(config, self._fleet)
        self._routes = {
            name: _route(config.file, name) for name, model in config.file.models.items() if model.fallback
        }

    async def close(self) -> None:
        await self._remote.close()

    def has_fallback(self, model: str) -> bool:
        return model in self._routes

    async def run(
        self, flight: Execution, caller: Caller, asked: Model, work: Work, build: Builder, trace: Metadata
    ) -> None:
        """`work` was built for the model that was asked for."""
        route = self._routes.get(asked.info.name)
        # A sequence's state is in one model.
        if route is None or asked.info.stateful:
            await self._executor.run(flight, caller, asked, work, trace)
            return
        errors: list[RequestError] = []
        for candidate in route:
            try:
                if candidate.url:
                    flight.source = work.source(candidate.model)
                    await self._remote.run(flight, candidate, asked.info, work, trace)
                    return
                try:
                    model = await self._catalog.get(candidate.model)
                    own_work = work if candidate.model == asked.info.name else await build(model, asked)
                except (NotFound, Invalid):
                    # A fallback that does not suit the request is not the client's fault.
                    continue
                flight.source = own_work.source(candidate.model)
                await self._executor.run(flight, caller, model, own_work, trace)
                return
            except RequestError as error:
                if flight.answering or not error.try_fallback:
                    raise
                errors.append(error)
        # What may pass is worth more to the client than what will not.
        raise min(errors, key=lambda error: error.retry_after is None)


def _route(file: GatewayFile, name: str) -> list[Fallback]:
    candidates = file.candidates(name)
    if file.model(name).route == "cost":
        candidates.sort(key=lambda each: each[1] or 0)
    return [candidate for candidate, _ in candidates]
