"""The gateway's Prometheus metrics. Labels come from its settings or Triton, never from a client."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import grpc
import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from control_plane.gateway.cache import Cache
from control_plane.gateway.catalog import Catalog
from control_plane.gateway.upstream import Upstream
from control_plane.triton.metrics import read_page

_LABELS = ("model", "sla", "tenant")
_BUCKETS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 120)
_HISTOGRAMS = {
    "queue": "Time held in the gateway",
    "ttft": "Time to the first token",
    "tpot": "Time a token, after the first",
    "latency": "Time to the whole answer",
}
_ATTAINMENT_MEMORY = 1000


class Metrics:
    def __init__(self, upstream: Upstream, catalog: Catalog, cache: Cache | None) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._upstream, self._catalog, self._cache = upstream, catalog, cache
        self._registry = registry = CollectorRegistry()
        self._families: dict[str, Any] = {
            name: Histogram(f"headway_{name}_seconds", text, _LABELS, buckets=_BUCKETS_S, registry=registry)
            for name, text in _HISTOGRAMS.items()
        }
        for name, text, label in (
            ("requests", "Requests that ended, by how", "outcome"),
            ("refusals", "Requests refused, by why", "reason"),
            ("sla_requests", "Requests judged against their targets", "met"),
            ("cache_requests", "Cacheable requests, by where the answer came from", "result"),
            ("tokens", "Tokens served; rows, for a model without text", "kind"),
            ("fallbacks", "Requests that another model answered", "to"),
        ):
            self._families[name] = Counter(
                f"headway_{name}_total", text, (*_LABELS, label), registry=registry
            )
        self._families["attainment"] = Gauge(
            "headway_attainment_ratio",
            "Share of about the last 1,000 requests that met their targets",
            _LABELS,
            registry=registry,
        )
        self.open_requests = Gauge("headway_open_requests", "Requests queued or under way", registry=registry)
        self._judged: dict[tuple[str, ...], tuple[int, float]] = {}
        self._statistics: list[Any] = []
        # Looking a series up through its family takes several times as long as updating it.
        self.series = functools.cache(lambda name, *labels: self._families[name].labels(*labels))
        ProcessCollector(namespace="headway", registry=registry)
        registry.register(self)

    def judge(self, labels: tuple[str, str, str], met: bool) -> None:
        self.series("sla_requests", *labels, "true" if met else "false").inc()
        count, share = self._judged.get(labels, (0, 0.0))
        count = min(count + 1, _ATTAINMENT_MEMORY)
        share += (met - share) / count
        self._judged[labels] = count, share
        self.series("attainment", *labels).set(share)

    def refused(self, labels: tuple[str, str, str], reason: str) -> None:
        self.series("refusals", *labels, reason).inc()

    async def page(self, *, with_tritons: bool) -> bytes:
        """Without Triton's own metrics, the page still has those of Headway's engines, which run in it."""
        self._statistics, tritons = [], ""
        with contextlib.suppress(grpc.aio.AioRpcError):
            self._statistics = list((await self._upstream.ask("ModelStatistics")).model_stats)
        if url := self._upstream.metrics_url:
            with contextlib.suppress(OSError):
                tritons = await asyncio.to_thread(read_page, url)
        lines = tritons.splitlines(keepends=True)
        kept = [line for line in lines if with_tritons or "headway_llm_" in line[:20]]
        # With many tenants, writing the page takes long enough to delay requests.
        return (
            await asyncio.to_thread(prometheus_client.generate_latest, self._registry)
            + "".join(kept).encode()
        )

    def collect(self) -> Iterator[Metric]:
        queued = GaugeMetricFamily("headway_queued_requests", "Requests held", labels=("model", "priority"))
        in_flight = GaugeMetricFamily("headway_in_flight_rows", "Rows sent to Triton", labels=("model",))
        limit = GaugeMetricFamily("headway_in_flight_limit_rows", "Most rows sent at once", labels=("model",))
        for name, model in list(self._catalog.models.items()):
            gate = model.turnstile.gate
            for priority, count in gate.queued_by_priority().items():
                queued.add_metric((name, str(priority)), count)
            in_flight.add_metric((name,), gate.rows_in_flight)
            limit.add_metric((name,), gate.capacity.limit_rows)
        batches = CounterMetricFamily(
            "headway_batches", "Batches that Triton ran", labels=("model", "version", "size")
        )
        for each in self._statistics:
            for batch in each.batch_stats:
                batches.add_metric(
                    (each.name, each.version, str(batch.batch_size)), batch.compute_infer.count
                )
        yield from (queued, in_flight, limit, batches)
        if self._cache:
            yield GaugeMetricFamily("headway_cache_bytes", "Size of the cache", self._cache.size_bytes)
