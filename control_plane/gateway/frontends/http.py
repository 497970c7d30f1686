"""The HTTP ports: which handler answers which route."""

import time
from functools import partial
from urllib.parse import parse_qsl

import prometheus_client
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid, NotFound
from control_plane.gateway.frontends.exchange import (
    Endpoint,
    Exchange,
    Routes,
    Uploads,
    parse_json_object,
    to_json,
)
from control_plane.gateway.frontends.kserve import control_http
from control_plane.gateway.frontends.kserve import http as kserve_http
from control_plane.gateway.frontends.openai import bodies, encoders, generation
from control_plane.gateway.gateway import Gateway

_STARTED_AT = int(time.time())


def http_app(gateway: Gateway, more: Routes) -> ASGIApp:
    table: Routes = [
        ("POST", f"{model}/{handler.__name__}", handler)
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
        for handler in (kserve_http.infer, kserve_http.generate, kserve_http.generate_stream)
    ]
    table += [
        ("POST", "/v1/chat/completions", generation.chat),
        ("POST", "/v1/completions", generation.completions),
        ("POST", "/v1/embeddings", encoders.embeddings),
        ("POST", "/v1/rerank", encoders.rerank),
        ("POST", "/v1/audio/transcriptions", encoders.transcriptions),
        ("GET", "/v1/models", _models),
        ("GET", "/v1/models/{model}", _models),
        ("GET", "/metrics", partial(_metrics, with_tritons=False)),
        ("POST", "/headway/cache/clear", _clear_cache),
        *control_http.routes(),
        *more,
    ]
    return _router(gateway, table)


def metrics_app(gateway: Gateway) -> ASGIApp:
    return _router(gateway, [("GET", "/metrics", partial(_metrics, with_tritons=True))])


def _router(gateway: Gateway, table: Routes) -> Router:
    uploads = Uploads()
    # The catch-alls come last, and give each protocol its own shape of error.
    table = [
        *table,
        *(("GET POST PUT PATCH DELETE", f"{root}/{{rest:path}}", _no_route) for root in ("/v1", "")),
    ]
    routes = []
    for methods, path, handler in table:
        error_body = bodies.error_body if path.startswith("/v1") else kserve_http.error_body
        routes.append(Route(path, Endpoint(gateway, uploads, handler, error_body), methods=methods.split()))
    return Router(routes, redirect_slashes=False)


async def _models(exchange: Exchange) -> None:
    exchange.authenticate()
    catalog = exchange.gateway.catalog
    name = exchange.path.get("model")
    names = catalog.names() if name is None else [(await catalog.get(name)).info.name]
    listed = [
        {"id": model, "object": "model", "created": _STARTED_AT, "owned_by": "headway"} for model in names
    ]
    await exchange.respond(to_json({"object": "list", "data": listed} if name is None else listed[0]))


async def _clear_cache(exchange: Exchange) -> None:
    exchange.require_admin("clearing the cache")
    body = await exchange.body()
    scope = dict(parse_qsl(exchange.query.decode(errors="replace"), keep_blank_values=True))
    scope |= parse_json_object(body) if body.strip() else {}
    for key, value in scope.items():
        if key not in ("model", "tenant") or not isinstance(value, str):
            raise Invalid(f"cannot clear by {brief(key)}: give a name as model or tenant")
    cleared = await exchange.gateway.pipeline.clear_cache(scope.get("model"), scope.get("tenant"))
    await exchange.respond(to_json({"cleared": cleared}))


async def _metrics(exchange: Exchange, *, with_tritons: bool) -> None:
    page = await exchange.gateway.metrics.page(with_tritons=with_tritons)
    await exchange.respond(page, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)


async def _no_route(exchange: Exchange) -> None:
    raise NotFound(f"there is no {exchange.method} route for {brief(exchange.target, 200)}")
