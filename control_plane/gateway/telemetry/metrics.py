"""The gateway's Prometheus metrics. Labels come from its settings or Triton, never from a client."""

import asyncio
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import Replica
from control_plane.model_contract.metrics import LLM_METRIC_PREFIX
from control_plane.triton.metrics import merged_pages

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
    def __init__(self, fleet: Fleet, catalog: Catalog) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._fleet, self._catalog = fleet, catalog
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
        self._families["changes"] = Counter(
            "headway_changes_total", "Entries of the history", ("model", "kind", "outcome"), registry=registry
        )
        self._judged: dict[tuple[str, ...], tuple[int, float]] = {}
        self._batches: collections.Counter[tuple[str, str, int]] = collections.Counter()
        # Looking a series up through its family takes several times as long as updating it.
        self.series = functools.cache(lambda name, *labels: self._families[name].labels(*labels))
        ProcessCollector(namespace="headway", registry=registry)
        registry.register(self)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"headway_{name}", text, registry=self._registry).set_function(read)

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
        replicas = self._fleet.up
        self._batches, pages = await asyncio.gather(
            self.batches(), asyncio.gather(*map(Replica.metrics_page, replicas))
        )
        if len(self._fleet.replicas) > 1:
            tritons = merged_pages(
                {replica.name: page for replica, page in zip(replicas, pages, strict=True)}
            )
        else:
            tritons = "".join(pages)
        lines = tritons.splitlines(keepends=True)
        kept = [line for line in lines if with_tritons or LLM_METRIC_PREFIX in line[:20]]
        # With many tenants, writing the page takes long enough to delay requests.
        return (
            await asyncio.to_thread(prometheus_client.generate_latest, self._registry)
            + "".join(kept).encode()
        )

    async def batches(self) -> collections.Counter[tuple[str, str, int]]:
        """That the replicas have run, by model, version and size."""
        counts: collections.Counter[tuple[str, str, int]] = collections.Counter()

        async def add(replica: Replica) -> None:
            with contextlib.suppress(RequestError):
                counts.update(await replica.upstream.batches())

        await asyncio.gather(*map(add, self._fleet.up))
        return counts

    def collect(self) -> Iterator[Metric]:
        queued = GaugeMetricFamily("headway_queued_requests", "Requests held", labels=("model", "priority"))
        in_flight = GaugeMetricFamily("headway_in_flight_rows", "Rows sent to Triton", labels=("model",))
        limit = GaugeMetricFamily("headway_in_flight_limit_rows", "Most rows sent at once", labels=("model",))
        for name, model in list(self._catalog.models.items()):
            for priority, count in model.queued_by_priority().items():
                queued.add_metric((name, str(priority)), count)
            in_flight.add_metric((name,), model.rows_in_flight)
            limit.add_metric((name,), model.limit_rows)
        batches = CounterMetricFamily(
            "headway_batches", "Batches that Triton ran", labels=("model", "version", "size")
        )
        for (name, version, size), count in self._batches.items():
            batches.add_metric((name, version, str(size)), count)
        up = GaugeMetricFamily("headway_replica_up", "Whether a replica gets requests", labels=("replica",))
        for replica in self._fleet.replicas:
            up.add_metric((replica.name,), replica.is_up)
        yield from (queued, in_flight, limit, batches, up)
        yield CounterMetricFamily(
            "headway_retries", "Calls moved to another replica", self._fleet.retries.spent
        )
