"""The HTTP ports: which handler answers which route."""

import functools
import re
import time
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote

import prometheus_client

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid, NotFound, RequestError, drop_frames, log_unexpected
from control_plane.gateway.frontends.exchange import ErrorBody, Exchange, Handler, Routes, Uploads
from control_plane.gateway.frontends.http_server import Connection, HttpRequest
from control_plane.gateway.frontends.json_text import parse_json_object, to_json
from control_plane.gateway.frontends.kserve import control_http
from control_plane.gateway.frontends.kserve import http as kserve_http
from control_plane.gateway.frontends.openai import bodies, completions, encoders, responses
from control_plane.gateway.frontends.openai.forwarding import Route
from control_plane.gateway.frontends.openai.response_body import ResponseBody
from control_plane.gateway.gateway import Gateway
from control_plane.gateway.models.model import Model

_REMEMBERED_URL_BYTES = 256
_STARTED_AT = int(time.time())
OPENAI_ROUTES: tuple[Route[Any], ...] = (
    Route("chat/completions", bodies.Chat, completions.plan_chat),
    Route("completions", bodies.Completion, completions.plan_completion),
    Route("embeddings", bodies.Embeddings, encoders.plan_embeddings),
    Route("rerank", bodies.Rerank, encoders.plan_rerank),
    Route("responses", ResponseBody, responses.plan_response),
)


def http_routes(more: Routes) -> Routes:
    """`more` come first, so they can take the place of others."""
    table: Routes = [
        ("POST", f"{model}/{handler.__name__}", handler)
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
        for handler in (kserve_http.infer, kserve_http.generate, kserve_http.generate_stream)
    ]
    return [
        *more,
        *table,
        *(("POST", f"/v1/{route.path}", route) for route in OPENAI_ROUTES),
        ("POST", "/v1/audio/transcriptions", encoders.transcriptions),
        ("GET", "/v1/models", _models),
        ("GET", "/v1/models/{model}", _models),
        ("GET", "/health", _health),
        *whole_gateway_routes(),
        *control_http.routes(),
    ]


def whole_gateway_routes() -> Routes:
    """Those that concern all its workers."""
    return [
        ("GET", "/metrics", partial(_metrics, is_metrics_port=False)),
        ("POST", "/headway/cache/clear", _clear_cache),
    ]


def metrics_routes() -> Routes:
    return [("GET", "/metrics", partial(_metrics, is_metrics_port=True))]


class Router:
    def __init__(self, gateway: Gateway, routes: Routes) -> None:
        self._gateway, self._uploads = gateway, Uploads()
        self._routes = [
            (methods.replace("GET", "GET HEAD").split(), re.compile(_pattern(path)), handler)
            for methods, path, handler in routes
        ]
        self._remembered = functools.lru_cache(maxsize=1024)(self._find)

    async def answer(self, connection: Connection, request: HttpRequest) -> None:
        find = self._remembered if len(request.url) <= _REMEMBERED_URL_BYTES else self._find
        handler, path, error_body = find(request.method, request.url)
        exchange = Exchange(self._gateway, self._uploads, connection, request, path)
        try:
            await handler(exchange)
        except Exception as failure:
            if exchange.responding:
                if not isinstance(failure, RequestError):
                    log_unexpected(failure)
                connection.transport.close()
            else:
                exchange.refuse(failure, error_body)
            drop_frames(failure)

    def _find(self, method: bytes, url: bytes) -> tuple[Handler, Mapping[str, str], ErrorBody]:
        written = url.decode("latin-1").partition("?")[0]
        # A client that takes the gateway for a proxy writes the host too.
        path = unquote(re.sub(r"^https?://[^/]*", "", written))
        error_body = bodies.error_body if path.startswith("/v1/") else kserve_http.error_body
        for methods, pattern, handler in self._routes:
            if method.decode() in methods and (found := pattern.fullmatch(path)):
                return handler, found.groupdict(), error_body
        return partial(_no_route, path), {}, error_body


def _pattern(path: str) -> str:
    # A model's name on the Hugging Face hub has a slash in it.
    part = ".+" if path.startswith("/v1/models") else "[^/]+"
    return re.sub(r"\\{(\w+)\\}", rf"(?P<\1>{part})", re.escape(path))


async def _models(exchange: Exchange) -> None:
    exchange.authenticate()
    catalog, file = exchange.gateway.catalog, exchange.gateway.settings.file
    if name := exchange.path.get("model"):
        exchange.respond(to_json(_card(name, await catalog.get(file.model_named(name)))))
        return
    models = [catalog.models[name] for name in catalog.names()]
    inner = {model.info.encoder for model in models}
    listed = [
        _card(name, model)
        for model in models
        if model.info.name not in inner
        for name in (model.info.name, *file.model(model.info.name).aliases)
    ]
    exchange.respond(to_json({"object": "list", "data": listed}))


def _card(name: str, model: Model) -> dict[str, object]:
    """As in vLLM, `root` says where its tokenizer is."""
    card = {"id": name, "object": "model", "created": _STARTED_AT, "owned_by": "headway"}
    root = (model.codec and model.codec.checkpoint) or model.info.name
    return card | {"root": root, "max_model_len": model.context_tokens} | dict(model.info.listing)


async def _health(exchange: Exchange) -> None:
    exchange.respond(b"", 200 if exchange.gateway.can_answer else 503)


async def _clear_cache(exchange: Exchange) -> None:
    exchange.require_admin("clearing the cache")
    body = await exchange.body()
    scope = dict(parse_qsl(exchange.query.decode(errors="replace"), keep_blank_values=True))
    scope |= parse_json_object(body) if body.strip() else {}
    for key, value in scope.items():
        if key not in ("model", "tenant") or not isinstance(value, str):
            raise Invalid(f"cannot clear by {brief(key)}: give a name as model or tenant")
    cleared = await exchange.gateway.clear_cache(scope.get("model"), scope.get("tenant"))
    exchange.respond(to_json({"cleared": cleared}))


async def _metrics(exchange: Exchange, *, is_metrics_port: bool) -> None:
    access = exchange.gateway.settings.file.metrics_access
    if access == "admin" or (access == "metrics_port" and not is_metrics_port):
        exchange.require_admin("reading the metrics")
    await exchange.gateway.peers.sync()
    page = await exchange.gateway.metrics.page(with_tritons=is_metrics_port)
    exchange.respond(page, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)


async def _no_route(path: str, exchange: Exchange) -> None:
    raise NotFound(f"there is no {exchange.method} route for {brief(path, 200)}")
