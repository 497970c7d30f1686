"""Passes a request on to a server that speaks OpenAI's protocol, and its answer back as it came."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple

from control_plane.gateway.errors import Invalid
from control_plane.gateway.frontends.exchange import Exchange
from control_plane.gateway.frontends.json_text import INLINE_JSON_BYTES, parse_json_object
from control_plane.gateway.frontends.openai.bodies import PRIORITIES, Body, checked_body, error_body
from control_plane.gateway.models.model import Model
from control_plane.gateway.pipeline.fallback import Builder
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.forwarded import Forwarded
from control_plane.gateway.requests.request import InferenceRequest

# Each would need the next request to reach the same replica, as the same tenant.
_STATEFUL = ("previous_response_id", "conversation", "background")


class Plan(NamedTuple):
    """How a checked body is asked of a model in Triton, and how that model's answer is written."""

    build: Builder
    send: Callable[[Reply], Awaitable[None]]


class _Passed(NamedTuple):
    model: str
    priority: int
    request: Forwarded


@dataclass(frozen=True)
class Route(Generic[Body]):
    path: str  # under /v1
    kind: type[Body]
    plan: Callable[[Exchange, Body], Awaitable[Plan]]

    async def __call__(self, exchange: Exchange) -> None:
        exchange.authenticate()
        body = await self._read(exchange, await exchange.body(), exchange.gateway.catalog.in_triton)
        if isinstance(body, _Passed):
            priority, plan = body.priority, self._passing(exchange, body)
        else:
            priority, plan = body.priority, await self.plan(exchange, body)
        pipeline = exchange.gateway.pipeline
        with await pipeline.submit(exchange.hand_over(), body.model, plan.build, priority) as reply:
            await plan.send(reply)

    async def _read(self, exchange: Exchange, raw: bytes, in_triton: frozenset[str] | None) -> Body | _Passed:
        known = self.path, self.kind, in_triton, exchange.gateway.settings.file.aliases
        if len(raw) > INLINE_JSON_BYTES:
            return await exchange.parse_elsewhere(_parsed, raw, *known)
        return _parsed(raw, *known)

    def _passing(self, exchange: Exchange, passed: _Passed) -> Plan:
        request = passed.request

        async def for_triton() -> Plan:
            """Its fallback may be there, or the model may just have been loaded there."""
            body = await self._read(exchange, request.body(request.options | {"model": passed.model}), None)
            assert not isinstance(body, _Passed)
            return await self.plan(exchange, body)

        async def build(model: Model, asked: Model) -> InferenceRequest:
            if model.info.passes_through:
                return InferenceRequest([model.forwarded_request(request)])
            return await (await for_triton()).build(model, asked)

        async def send(reply: Reply) -> None:
            if await reply.ready() and reply.next_chunk.verbatim is None:
                await (await for_triton()).send(reply)
            elif request.streams:
                await exchange.send_stream(_verbatim(reply), reply, error_body)
            else:
                exchange.respond(b"".join([raw async for raw in _verbatim(reply)]), headers=reply.headers)

        return Plan(build, send)


def _parsed(
    raw: bytes, path: str, kind: type[Body], in_triton: frozenset[str] | None, aliases: Mapping[str, str]
) -> Body | _Passed:
    """`in_triton` is None where every model is."""
    written = parse_json_object(raw)
    for key in _STATEFUL if path == "responses" else ():
        if written.get(key):
            raise Invalid(f"{key} is not supported: send the whole conversation as input", parameter=key)
    if not isinstance(model := written.get("model"), str):
        return checked_body(kind, written)
    written["model"] = model = aliases.get(model, model)
    if in_triton is None or model in in_triton:
        return checked_body(kind, written)
    return _Passed(model, PRIORITIES.get(str(written.get("service_tier")), 0), Forwarded.of(path, written))


async def _verbatim(reply: Reply) -> AsyncIterator[bytes]:
    async for _, chunk in reply:
        if chunk.verbatim:
            yield chunk.verbatim
