"""The HTTP ports: which handler answers which route."""

from collections.abc import Awaitable, Callable
from functools import partial

import prometheus_client
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from control_plane.errors import brief
from control_plane.gateway import control_http, kserve_http, openai_http, rerank_http, transcription_http
from control_plane.gateway.errors import NotFound
from control_plane.gateway.frontends.exchange import Endpoint, Exchange, Uploads
from control_plane.gateway.pipeline.pipeline import Pipeline

Table = list[tuple[str, str, Callable[[Exchange], Awaitable[None]]]]


def http_app(pipeline: Pipeline, more: Table) -> ASGIApp:
    table: Table = [
        ("POST", f"{model}/{handler.__name__}", handler)
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
        for handler in (kserve_http.infer, kserve_http.generate, kserve_http.generate_stream)
    ]
    table += [
        ("POST", "/v1/chat/completions", openai_http.chat),
        ("POST", "/v1/completions", openai_http.completions),
        ("POST", "/v1/embeddings", openai_http.embeddings),
        ("POST", "/v1/rerank", rerank_http.rerank),
        ("POST", "/v1/audio/transcriptions", transcription_http.transcriptions),
        ("GET", "/v1/models", openai_http.models),
        ("GET", "/v1/models/{model}", openai_http.models),
        ("GET", "/metrics", partial(_metrics, with_tritons=False)),
        *control_http.routes(),
        *more,
    ]
    return _router(pipeline, table)


def metrics_app(pipeline: Pipeline) -> ASGIApp:
    return _router(pipeline, [("GET", "/metrics", partial(_metrics, with_tritons=True))])


def _router(pipeline: Pipeline, table: Table) -> Router:
    uploads = Uploads()
    # The catch-alls come last, and give each protocol its own shape of error.
    table = [
        *table,
        *(("GET POST PUT PATCH DELETE", f"{root}/{{rest:path}}", _no_route) for root in ("/v1", "")),
    ]
    routes = []
    for methods, path, handler in table:
        error_body = openai_http.error_body if path.startswith("/v1") else kserve_http.error_body
        routes.append(Route(path, Endpoint(pipeline, uploads, handler, error_body), methods=methods.split()))
    return Router(routes, redirect_slashes=False)


async def _metrics(exchange: Exchange, *, with_tritons: bool) -> None:
    page = await exchange.pipeline.metrics.page(with_tritons=with_tritons)
    await exchange.respond(page, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)


async def _no_route(exchange: Exchange) -> None:
    raise NotFound(f"there is no {exchange.method} route for {brief(exchange.target, 200)}")
