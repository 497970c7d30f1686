"""Sends a batch's lines through the routes that clients use: enough to fill the model, and no more."""

import asyncio
import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from control_plane.gateway.auth import Arrival, Tenant, own_quota
from control_plane.gateway.batches.lines import Line
from control_plane.gateway.batches.planning import batch_class
from control_plane.gateway.batches.results import Result, answered
from control_plane.gateway.batches.store import Batch, storage_errors
from control_plane.gateway.errors import Failed, NotFound, Unavailable, as_request_error
from control_plane.gateway.frontends.exchange import Exchange, Uploads
from control_plane.gateway.frontends.http import OPENAI_ROUTES
from control_plane.gateway.frontends.http_server import HttpRequest
from control_plane.gateway.frontends.json_text import to_json
from control_plane.gateway.frontends.openai.bodies import error_body
from control_plane.gateway.gateway import Gateway
from control_plane.gateway.upstreams.openai.answers import usage_of_whole
from control_plane.spec.sla import Sla

ROUTES = {f"/v1/{route.path}": route for route in OPENAI_ROUTES}
# More lines are open than the model takes, so that tenants' lines meet in its queue, and share it by weight.
_OPEN_SHARE = 1.25
# Of the open lines' bodies, and again of the results that are not saved yet.
_MAX_HELD_BYTES = 8 * 2**20
_READ_BYTES = 256 * 1024
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.25, 8.0
# Overload and outage, which say nothing of a line.
_PASSING = (408, 429, 499, 502, 503, 504)
# A model's own failure may be its last gasp, so it is believed only when it repeats.
_FAILURES_BELIEVED = 3
_CACHED = re.compile(rb'"cached_tokens": ?(\d+)')


class Sender:
    def __init__(self, gateway: Gateway, batch: Batch) -> None:
        self.results: list[Result] = []  # to be taken with `forget`, once they are saved
        self.has_results = asyncio.Event()
        self.trouble = ""
        self.is_raised = batch.is_raised
        self._gateway, self._batch, self._route = gateway, batch, ROUTES[batch.endpoint]
        self._room = asyncio.Event()
        self._is_held = False
        self._open = self._open_bytes = self._unsaved_bytes = 0
        self._terms: tuple[Tenant, Sla] | None = None

    def hold(self, is_held: bool) -> None:
        """Also takes up any change in the settings, the model's limit, or whether it is raised."""
        settings, self._is_held, self._terms = self._gateway.settings, is_held, None
        if tenant := settings.auth.named(self._batch.tenant):
            sla = batch_class(settings.config.classes.values(), self._batch.model, is_raised=self.is_raised)
            # A batch must not use up the quota of its own tenant's chat.
            self._terms = replace(tenant, quota=own_quota(tenant.name)), sla
        self._room.set()

    def forget(self, count: int) -> None:
        self._unsaved_bytes -= sum(len(result.written) for result in self.results[:count])
        del self.results[:count]

    async def send(self, lines: Iterator[Line]) -> None:
        async with asyncio.TaskGroup() as group:
            while some := await asyncio.to_thread(_take, lines):
                for line in some:
                    while not self._has_room():
                        self._room.clear()
                        await self._room.wait()
                    self._open, self._open_bytes = self._open + 1, self._open_bytes + len(line.body)
                    group.create_task(self._finish(line))

    def _has_room(self) -> bool:
        model = self._gateway.catalog.models.get(self._batch.model)
        most = math.ceil(_OPEN_SHARE * model.limit_rows) + 1 if model else 1
        is_light = max(self._open_bytes, self._unsaved_bytes) < _MAX_HELD_BYTES
        return self._open < most and is_light and not self._is_held

    async def _finish(self, line: Line) -> None:
        self.results.append(result := await self._answer(line))
        self._open, self._open_bytes = self._open - 1, self._open_bytes - len(line.body)
        self._unsaved_bytes += len(result.written)
        self.has_results.set()
        self._room.set()

    async def _answer(self, line: Line) -> Result:
        pause_s, failures = _FIRST_PAUSE_S, 0
        while True:
            request = HttpRequest(b"POST", b"", {}, keeps_alive=False)
            try:
                if not self._terms:
                    raise Unavailable("its tenant is no longer in the settings")
                await self._route(exchange := _LineExchange(self._gateway, request, line.body, *self._terms))
                self.trouble = ""
                return answered(
                    line, 200, request.id, exchange.answer, *_usage(exchange.answer, self._route.path)
                )
            except Exception as failure:
                error = as_request_error(failure)
            failures += type(error) is Failed
            # The model was there when the batch was checked, so it is being loaded.
            is_passing = error.http_status in _PASSING or isinstance(error, NotFound)
            if not (is_passing or (type(error) is Failed and failures < _FAILURES_BELIEVED)):
                return answered(line, error.http_status, request.id, to_json(error_body(error)))
            self.trouble = f"trying again: {error}"[:300] if is_passing else self.trouble
            await asyncio.sleep(pause_s := min(2 * pause_s, _MAX_PAUSE_S))


class _LineExchange(Exchange):
    """Has no connection. Its body is at hand, and its answer is kept."""

    answer = b""

    def __init__(self, gateway: Gateway, request: HttpRequest, body: bytes, tenant: Tenant, sla: Sla) -> None:
        self.gateway, self.request, self.headers, self.path = gateway, request, request.headers, {}
        self._uploads, self._body = Uploads(), body
        self._arrival = Arrival(tenant, request.headers, time.monotonic(), batch_class=sla)

    def authenticate(self) -> Tenant:
        return self._arrival.tenant

    def hand_over(self) -> Arrival:
        return self._arrival

    async def body(self) -> bytes:
        return self._body

    def respond(
        self, body: bytes, status: int = 200, headers: Mapping[str, str] = {}, media_type: Any = ""
    ) -> None:
        self.answer = body


def _take(lines: Iterator[Line]) -> list[Line]:
    taken, size_bytes = [], 0
    with storage_errors():
        while size_bytes < _READ_BYTES and (line := next(lines, None)):
            taken.append(line)
            size_bytes += len(line.body)
    return taken


def _usage(answer: bytes, route: str) -> tuple[int, int, int]:
    """Its input, cached and output tokens."""
    prompt_tokens, output_tokens = usage_of_whole(answer, route) or (0, 0)
    cached = _CACHED.search(answer, max(answer.rfind(b'"usage"'), 0))
    return prompt_tokens, int(cached[1]) if cached else 0, output_tokens
