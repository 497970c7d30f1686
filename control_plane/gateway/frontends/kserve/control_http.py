"""KServe's HTTP routes other than inference, carried to Triton as gRPC calls."""

import base64
import binascii
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tritonclient.grpc import service_pb2

from control_plane.gateway.errors import Invalid
from control_plane.gateway.frontends.exchange import Exchange, Routes
from control_plane.gateway.frontends.json_text import parse_json_object, to_json
from control_plane.gateway.frontends.kserve import control
from control_plane.gateway.frontends.kserve.message_json import Json, message_json
from control_plane.gateway.upstreams.protobuf import SERVICE, read_parameters


@dataclass(frozen=True)
class ControlRoute:
    """Its gRPC method, that method's request from the path and body, and its response's JSON."""

    method: str
    fields: Callable[[Mapping[str, str], Json], Json]
    answer: Callable[[Any], Any] = lambda _: None

    async def __call__(self, exchange: Exchange) -> None:
        control.authorize(exchange.gateway, self.method, exchange.headers)
        body = await exchange.body() if exchange.method == "POST" else b""
        described = SERVICE.methods_by_name[self.method]
        try:
            fields = self.fields(exchange.path, parse_json_object(body) if body.strip() else {})
            request = getattr(service_pb2, described.input_type.name)(**fields)
        except (ValueError, TypeError, LookupError, AttributeError, binascii.Error) as error:
            raise Invalid(f"the body does not suit {self.method}: {str(error)[:200]}") from None
        raw = await control.forward(exchange.gateway, self.method, request.SerializeToString())
        response = getattr(service_pb2, described.output_type.name).FromString(raw)
        if self.method.endswith("Ready") and not response.ready:
            exchange.respond(b"", 503 if self.method == "ServerReady" else 400)
            return
        answer = self.answer(response)
        exchange.respond(b"" if answer is None else to_json(answer))


def _nothing(path: Mapping[str, str], body: Json) -> Json:
    return {}


def _model(path: Mapping[str, str], body: Json) -> Json:
    return {"name": path.get("model", ""), "version": path.get("version", "")}


def _typed(value: Any, integer_field: str) -> Json:
    return {
        "bool_param"
        if isinstance(value, bool)
        else integer_field
        if isinstance(value, int)
        else "string_param": value
    }


def _loading(path: Mapping[str, str], body: Json) -> Json:
    parameters = {
        key: {"bytes_param": base64.b64decode(value)}
        if key.startswith("file:")
        else _typed(value, "int64_param")
        for key, value in body.get("parameters", {}).items()
    }
    return {"model_name": path["model"], "parameters": parameters}


def _region(path: Mapping[str, str], body: Json) -> Json:
    if "raw_handle" in body:
        body["raw_handle"] = base64.b64decode(body["raw_handle"]["b64"])
    return {"name": path.get("region", ""), **body}


def _trace_settings(path: Mapping[str, str], body: Json) -> Json:
    settings = {
        key: {"value": [] if value is None else value if isinstance(value, list) else [str(value)]}
        for key, value in body.items()
    }
    return {"model_name": path.get("model", ""), "settings": settings}


def _trace_json(response: Any) -> Json:
    return {
        key: list(setting.value) if key == "trace_level" else "".join(setting.value)
        for key, setting in response.settings.items()
    }


def _index_json(response: Any) -> list[Json]:
    return [{key: value for key, value in message_json(model).items() if value} for model in response.models]


def _regions_json(response: Any) -> list[Json]:
    return [message_json(region) for _, region in sorted(response.regions.items())]


def routes() -> Routes:
    trace = ControlRoute("TraceSetting", _trace_settings, _trace_json)
    logging = ControlRoute(
        "LogSettings",
        lambda _, body: {"settings": {key: _typed(value, "uint32_param") for key, value in body.items()}},
        lambda response: read_parameters(response.settings),
    )
    table: Routes = [
        ("GET", "/v2", ControlRoute("ServerMetadata", _nothing, message_json)),
        ("GET", "/v2/health/live", ControlRoute("ServerLive", _nothing)),
        ("GET", "/v2/health/ready", ControlRoute("ServerReady", _nothing)),
        ("GET", "/v2/models/stats", ControlRoute("ModelStatistics", _nothing, message_json)),
        ("POST", "/v2/repository/index", ControlRoute("RepositoryIndex", lambda _, body: body, _index_json)),
        ("POST", "/v2/repository/models/{model}/load", ControlRoute("RepositoryModelLoad", _loading)),
        ("POST", "/v2/repository/models/{model}/unload", ControlRoute("RepositoryModelUnload", _loading)),
        ("GET POST", "/v2/trace/setting", trace),
        ("GET POST", "/v2/models/{model}/trace/setting", trace),
        ("GET POST", "/v2/logging", logging),
    ]
    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        table += [
            ("GET", model, ControlRoute("ModelMetadata", _model, message_json)),
            ("GET", f"{model}/ready", ControlRoute("ModelReady", _model)),
            (
                "GET",
                f"{model}/config",
                ControlRoute("ModelConfig", _model, lambda response: message_json(response.config)),
            ),
            ("GET", f"{model}/stats", ControlRoute("ModelStatistics", _model, message_json)),
        ]
    for kind in ("System", "Cuda"):
        root = f"/v2/{kind.lower()}sharedmemory"
        table.append(
            (
                "POST",
                f"{root}/region/{{region}}/register",
                ControlRoute(f"{kind}SharedMemoryRegister", _region),
            )
        )
        for place in (root, f"{root}/region/{{region}}"):
            table.append(
                ("GET", f"{place}/status", ControlRoute(f"{kind}SharedMemoryStatus", _region, _regions_json))
            )
            table.append(
                ("POST", f"{place}/unregister", ControlRoute(f"{kind}SharedMemoryUnregister", _region))
            )
    return table
