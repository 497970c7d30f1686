"""OpenTelemetry spans that continue the caller's trace. They hold names, counts and times, never text."""

import os
import time
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from control_plane.gateway.auth import Caller
from control_plane.gateway.upstreams.upstream import Metadata
from control_plane.spec.gateway import Tracing

_HEADERS = ("traceparent", "tracestate")
_PROPAGATOR = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self, settings: Tracing | None) -> None:
        self._provider: Any = None
        variables = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
        if settings or any(map(os.environ.get, variables)):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            endpoint = f"{settings.endpoint.removesuffix('/v1/traces')}/v1/traces" if settings else None
            name = os.environ.get("OTEL_SERVICE_NAME", "headway")
            self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
            self._tracer = self._provider.get_tracer("headway")

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()

    def begin(self, caller: Caller, model: str) -> tuple[trace.Span | None, Metadata]:
        """The request's span, and the metadata that carries the trace on to Triton."""
        if not self._provider and "traceparent" not in caller.headers:
            return None, ()
        carried = {
            name: value
            for name in _HEADERS
            if (value := caller.headers.get(name)) and value.isascii() and value.isprintable()
        }
        if not self._provider:
            return None, tuple(carried.items())
        span = self._tracer.start_span(
            f"infer {model}",
            _PROPAGATOR.extract(carried),
            trace.SpanKind.SERVER,
            {"headway.model": model, "headway.sla": caller.sla.name, "headway.tenant": caller.tenant.name},
            start_time=_epoch_ns(caller.arrived_at),
        )
        if request_id := caller.headers.get("x-request-id"):
            span.set_attribute("headway.request_id", request_id)
        _PROPAGATOR.inject(carried, trace.set_span_in_context(span))
        return span, tuple(carried.items())

    def end(
        self,
        span: trace.Span,
        stages: dict[str, tuple[float, float]],
        attributes: dict[str, str | int | bool],
        failure: str | None,
    ) -> None:
        for name, (began_at, ended_at) in stages.items():
            child = self._tracer.start_span(
                name, trace.set_span_in_context(span), start_time=_epoch_ns(began_at)
            )
            child.end(_epoch_ns(ended_at))
        span.set_attributes({f"headway.{key}": value for key, value in attributes.items()})
        if failure:
            span.set_status(trace.StatusCode.ERROR, failure)
        span.end()


def _epoch_ns(instant: float) -> int:
    return time.time_ns() - int((time.monotonic() - instant) * 1e9)
