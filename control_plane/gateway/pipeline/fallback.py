"""Tries a model and its fallbacks in turn, for as long as no byte of an answer has been sent."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from control_plane.gateway.auth import Caller
from control_plane.gateway.errors import Invalid, NotFound, RequestError, Unavailable
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.model import Model
from control_plane.gateway.pipeline.dispatch import run_to_end
from control_plane.gateway.pipeline.queueing import Queueing
from control_plane.gateway.requests.execution import Execution, run_together
from control_plane.gateway.requests.request import InferenceRequest
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.upstreams.openai.upstream import OpenAiUpstream
from control_plane.gateway.upstreams.upstream import Call, Metadata, Upstream
from control_plane.model_contract.hints import SchedulingHints
from control_plane.spec.gateway import Fallback

# Makes the request for the model that is to be tried, given the one that was asked for.
Builder = Callable[[Model, Model], Awaitable[InferenceRequest]]


class FallbackChain:
    def __init__(self, settings: LiveSettings, catalog: Catalog, queueing: Queueing) -> None:
        self._settings, self._catalog, self._queueing = settings, catalog, queueing
        self._remotes: dict[Fallback, Upstream] = {}

    async def close(self) -> None:
        for upstream in self._remotes.values():
            await upstream.close()

    async def run(
        self,
        execution: Execution,
        caller: Caller,
        asked: Model,
        request: InferenceRequest,
        build: Builder,
        trace: Metadata,
    ) -> None:
        """`request` was built for the model that was asked for."""
        # A sequence's state is in one model.
        if asked.info.state_holder:
            await run_to_end(self._queueing, execution, caller, asked, request, trace)
            return
        errors: list[RequestError] = []
        for candidate in self._in_order(asked.info.name):
            is_asked = candidate.model == asked.info.name and not candidate.url
            try:
                if candidate.url:
                    await self._run_remotely(execution, candidate, asked, request, trace)
                    return
                if self._catalog.has_hung(candidate.model):
                    raise Unavailable(f"the model '{candidate.model}' has hung", retry_after_s=1)
                try:
                    model = await self._catalog.get(candidate.model)
                    rebuilt = request if is_asked else await build(model, asked)
                except (NotFound, Invalid):
                    # A fallback that does not suit the request is not the client's fault.
                    continue
                execution.source = rebuilt.source(candidate.model)
                await run_to_end(self._queueing, execution, caller, model, rebuilt, trace)
                return
            except RequestError as error:
                # Another server's refusal says nothing of the request, which was not written for it.
                is_foreign = not is_asked and (candidate.url or isinstance(error, Invalid))
                if execution.answering or not (error.try_fallback or is_foreign):
                    raise
                errors.insert(0 if is_asked else len(errors), error)
        # What may pass is worth more to the client than what will not.
        raise min(errors, key=lambda error: error.retry_after is None)

    def _in_order(self, model: str) -> list[Fallback]:
        candidates = self._settings.file.candidates(model)
        if self._settings.file.model(model).route == "cost":
            candidates.sort(key=lambda priced: priced[1] or 0)
        return [candidate for candidate, _ in candidates]

    async def _run_remotely(
        self, execution: Execution, server: Fallback, asked: Model, request: InferenceRequest, trace: Metadata
    ) -> None:
        upstream = self._remotes[server] = self._remotes.get(server) or OpenAiUpstream.of_fallback(server)
        execution.source = request.source(server.model)
        execution.sent_at = execution.sent_at or time.monotonic()
        calls = (
            Call(asked.info, sub, SchedulingHints(), trace, partial(execution.publish, index))
            for index, sub in enumerate(request.sub_requests)
        )
        await run_together([upstream.infer(call) for call in calls])
