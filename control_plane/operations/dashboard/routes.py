"""The page at `/`, the figures that it shows, and the designer's predictions."""

import asyncio
import contextlib
import functools
from dataclasses import asdict
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs

from pydantic import Field

from control_plane.errors import BadInput, HeadwayError, Overloaded
from control_plane.gateway.errors import Invalid, RequestError, Shed
from control_plane.gateway.frontends.exchange import Exchange, Routes
from control_plane.gateway.frontends.json_text import parse_json_object, to_json
from control_plane.machine import usable_cores
from control_plane.operations.dashboard.downloads import download
from control_plane.operations.feedback.designer import BUNDLED, BUNDLED_PRICE_PER_HOUR
from control_plane.operations.operations import Operations
from control_plane.operations.status import status_of
from control_plane.report import cost
from control_plane.spec.documents import Settings
from control_plane.spec.mix import SlaMix
from control_plane.spec.prices import Pricing
from control_plane.spec.sla import Sla
from control_plane.spec.workload import Workload
from control_plane.triton.configs import config_text, parameter
from control_plane.triton.provenance import portable, tuned_goodput_rps, tuned_lengths

_ASSETS = {
    "dashboard.css": "text/css",
    **dict.fromkeys(("page.js", "live.js", "designer.js"), "text/javascript"),
}
_HEADERS = {
    # Plotly styles its charts inline.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_MAX_CHANGES, _MAX_DESIGN_BYTES = 50, 10_000


class _DesignRequest(Settings):
    model: str
    sla: dict[str, Any]
    workload: dict[str, Any] = Field(default_factory=dict)
    price_per_hour: float | None = None
    daily_requests: float | None = None
    peak_factor: float | None = None


class Dashboard:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations

    def routes(self) -> Routes:
        return [
            ("GET", "/", self._page),
            *(("GET", f"/headway/{name}", functools.partial(_asset, name)) for name in _ASSETS),
            ("GET", "/headway/plotly.js", _plotly),
            ("GET", "/headway/dashboard", self._figures),
            ("POST", "/headway/design", self._design),
        ]

    async def _page(self, exchange: Exchange) -> None:
        """It holds no figures, so it is also the body of a refusal, where it asks for the key."""
        status, headers = 200, dict(_HEADERS)
        try:
            exchange.require_admin("the dashboard")
        except RequestError as error:
            status, headers["www-authenticate"] = error.http_status, "Bearer"
        exchange.respond(_read("dashboard.html"), status, headers, "text/html")

    async def _figures(self, exchange: Exchange) -> None:
        exchange.require_admin("the dashboard")
        operations, since = self._operations, 0.0
        with contextlib.suppress(LookupError, ValueError):
            since = float(parse_qs(exchange.query.decode())["since"][0])
        price = exchange.gateway.settings.file.price_per_hour
        designs = operations.designer.profiled() | {BUNDLED: True}
        own_price = cost.ASSUMED_DOLLARS_PER_CORE_HOUR * usable_cores() if price is None else price
        figures = await status_of(exchange.gateway, operations, _MAX_CHANGES) | {
            "schema": 1,
            "samples": [sample for sample in operations.sampler.samples if sample["at"] > since],
            "price_per_hour": own_price,
            "price_is_assumed": price is None,
            "designs": [
                {"model": model, "streams": streams, "price_per_hour": self._price(model, own_price)}
                for model, streams in designs.items()
            ],
        }
        exchange.respond(to_json(figures), headers=_HEADERS)

    async def _design(self, exchange: Exchange) -> None:
        exchange.require_admin("the dashboard")
        if len(body := await exchange.body()) > _MAX_DESIGN_BYTES:
            raise Invalid(f"a design request may have {_MAX_DESIGN_BYTES:,} bytes")
        asked = _DesignRequest.from_mapping(parse_json_object(body), "the request")
        price = asked.price_per_hour
        if price is None:
            price = self._price(asked.model, exchange.gateway.settings.file.price_per_hour)
        pricing = Pricing(price, asked.daily_requests, asked.peak_factor)
        sla_mix = SlaMix.weighted([(Sla.from_mapping({"name": "designed", **asked.sla}, "sla"), None)])
        workload = Workload.from_mapping(asked.workload, "workload")
        try:
            design = await self._operations.designer.design(asked.model, sla_mix, workload)
            in_force = await self._in_force(asked.model)
        except Overloaded as error:
            raise Shed(str(error), retry_after_s=1) from None
        except HeadwayError as error:
            raise BadInput(str(error)) from None
        answer: dict[str, Any] = {
            "schema": 1,
            "predicted": True,
            **asdict(design),
            "cost": None,
            "in_force": in_force,
        }
        if design.goodput_rps:
            basis = cost.Basis(design.goodput_rps, None, None, design.prompt_tokens, design.output_tokens)
            answer["cost"] = asdict(cost.estimate_cost(basis, pricing).batched)
            answer["download"] = download(asked.model, design.configs, "designed", is_predicted=True)
            if not in_force:
                answer["download"]["command"] = ""
        exchange.respond(to_json(answer), headers=_HEADERS)

    def _price(self, model: str, own: float | None) -> float | None:
        return BUNDLED_PRICE_PER_HOUR if self._operations.designer.is_estimate(model) else own

    async def _in_force(self, model: str) -> dict[str, Any] | None:
        if self._operations.designer.is_estimate(model):
            return None
        configs = await self._operations.designer.in_force(model)
        texts, own = {name: config_text(portable(config)) for name, config in configs.items()}, configs[model]
        return {
            "measured_rps": tuned_goodput_rps(own),
            "measured_sla": parameter(own, "tuned_sla"),
            "measured_tokens": tuned_lengths(own),
            "download": download(model, texts, "in-force", is_predicted=False),
        }


@functools.cache
def _read(name: str) -> bytes:
    return (files(__package__) / name).read_bytes()


async def _asset(name: str, exchange: Exchange) -> None:
    exchange.respond(_read(name), headers=_HEADERS, media_type=_ASSETS[name])


@functools.cache
def _plotly_js() -> bytes:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs()).encode()


async def _plotly(exchange: Exchange) -> None:
    script = await asyncio.to_thread(_plotly_js)
    exchange.respond(script, headers={"cache-control": "max-age=86400"}, media_type="text/javascript")
