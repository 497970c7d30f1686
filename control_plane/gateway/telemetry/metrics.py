"""The gateway's Prometheus metrics. Labels come from its settings or Triton, never from a client."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.telemetry.series import BUCKETS_S, COUNTERS, HISTOGRAMS, Labels, Series
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import METRICS_TIMEOUT_S, Replica
from control_plane.model_contract.metrics import LLM_METRIC_PREFIX
from control_plane.triton.metrics import merged_pages

_LABELS = ("model", "sla", "tenant")
_BOUNDS = [*map(floatToGoString, BUCKETS_S), "+Inf"]


class Metrics:
    def __init__(self, fleet: Fleet, catalog: Catalog) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.series: collections.defaultdict[Labels, Series] = collections.defaultdict(Series)
        self._fleet, self._catalog = fleet, catalog
        self._registry = registry = CollectorRegistry()
        self.changes = Counter(
            "headway_changes_total", "Entries of the history", ("model", "kind", "outcome"), registry=registry
        )
        self.restarts = Counter("headway_triton_restarts_total", "Of its own Triton", registry=registry)
        self._batches: collections.Counter[tuple[str, str, int]] = collections.Counter()
        self.worker_ids: dict[int, int] = {}  # the process of each
        registry.register(self)

    def take_series(self) -> dict[Labels, Series]:
        """The counts so far, which then start again."""
        taken = dict(self.series)
        self.series.clear()
        return taken

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"headway_{name}", text, registry=self._registry).set_function(read)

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
            with contextlib.suppress(RequestError, TimeoutError):
                async with asyncio.timeout(METRICS_TIMEOUT_S):
                    counts.update(await replica.upstream.batches())

        await asyncio.gather(*map(add, self._fleet.up))
        return counts

    def collect(self) -> Iterator[Metric]:
        """On another thread, so it copies whatever it walks."""
        yield from _process_families(list(self.worker_ids.values()))
        yield from _request_families(list(self.series.items()))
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
        read = GaugeMetricFamily(
            "headway_replica_metrics_up", "Whether they can be read", labels=("replica",)
        )
        for replica in self._fleet.replicas:
            up.add_metric((replica.name,), replica.is_up)
            if replica.metrics_url:
                read.add_metric((replica.name,), replica.is_up and not replica.metrics_trouble)
        works = GaugeMetricFamily(
            "headway_model_up", "Whether a replica can answer for it", labels=("model",)
        )
        for name in self._catalog.names():
            is_served = any(name in replica.models for replica in self._fleet.up)
            works.add_metric((name,), is_served and not self._catalog.is_out_of_order(name))
        yield from (queued, in_flight, limit, batches, up, read, works)
        yield CounterMetricFamily(
            "headway_retries", "Calls moved to another replica", self._fleet.retries.spent
        )


def _process_families(worker_ids: list[int]) -> Iterator[Metric]:
    """Memory, CPU time and files are those of all the gateway's processes together."""

    def of(process: int | str) -> Iterable[Metric]:
        return ProcessCollector("headway", lambda: process, registry=None).collect()

    workers = [family for process in worker_ids for family in of(process)]
    for family in of("self"):
        if not family.name.endswith("start_time_seconds"):
            more = sum(other.samples[0].value for other in workers if other.name == family.name)
            family.samples[0] = family.samples[0]._replace(value=family.samples[0].value + more)
        yield family


def _request_families(every: list[tuple[Labels, Series]]) -> Iterator[Metric]:
    for name, text in HISTOGRAMS.items():
        histograms = HistogramMetricFamily(f"headway_{name}_seconds", text, labels=_LABELS)
        for labels, series in every:
            if any((own := series.histograms[name]).counts):
                buckets = list(zip(_BOUNDS, itertools.accumulate(own.counts.copy()), strict=True))
                histograms.add_metric(labels, buckets, own.sum_s)
        yield histograms
    for name, (text, label) in COUNTERS.items():
        counters = CounterMetricFamily(f"headway_{name}", text, labels=(*_LABELS, label))
        for labels, series in every:
            for value, count in list(series.counters[name].items()):
                counters.add_metric((*labels, value), count)
        yield counters
    text = "Share of about the last 1,000 requests that met their targets"
    attainment = GaugeMetricFamily("headway_attainment_ratio", text, labels=_LABELS)
    for labels, series in every:
        if series.judged:
            attainment.add_metric(labels, series.attainment)
    yield attainment
