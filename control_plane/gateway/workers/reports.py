"""What the primary and a worker tell each other ten times a second.

The primary's own gateway takes no requests. It is filled in from the workers' reports, so that metrics, the
dashboard, rollouts and the feedback loop read it as they would read a gateway of one process.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from control_plane.gateway.gateway import Gateway
from control_plane.gateway.models.model import Backlog
from control_plane.gateway.pipeline.pipeline import Activity
from control_plane.gateway.telemetry.recent import Log
from control_plane.gateway.telemetry.recorder import Row
from control_plane.gateway.telemetry.series import Labels, Series
from control_plane.gateway.upstreams.replica import Replica, ReplicaAddress
from control_plane.scheduling.admission.device import Flow
from control_plane.scheduling.control.feedback import Setting
from control_plane.scheduling.control.observations import RequestRecord
from control_plane.spec.gateway import GatewayConfig


class LoadReport(NamedTuple):
    rows: int
    heard_at: float
    alive_at: float
    overdue: int


@dataclass
class ReplicaReport:
    loads: dict[str, LoadReport]
    hung: dict[str, float]
    silent: dict[str, bool]
    flows: list[Flow]
    moved_off: Counter[str]


@dataclass
class Report:
    # How things stand.
    activity: Activity
    backlogs: dict[str, Backlog]
    class_seen_at: dict[str, dict[str, float]]
    replicas: dict[str, ReplicaReport]
    # What has happened since the last. Records are plain tuples, which pickle five times as fast.
    records: dict[Log, list[tuple[object, ...]]]
    trace_rows: list[Row]
    series: dict[Labels, Series]
    retries: int


@dataclass
class Directions:
    # Only when the settings have changed.
    config: GatewayConfig | None
    quota_rows: dict[str, int] | None
    addresses: list[ReplicaAddress]
    adjusted: dict[str, dict[Setting, int]]
    on_probation: dict[str, set[str]]
    # From the other workers' reports.
    class_seen_at: list[dict[str, dict[str, float]]]
    replicas: list[dict[str, ReplicaReport]]


def make_report(gateway: Gateway, trace_rows: list[Row], *, with_series: bool) -> Report:
    now, models, retries = time.monotonic(), gateway.catalog.models, gateway.fleet.retries
    retried, retries.spent = retries.spent, 0
    return Report(
        gateway.pipeline.activity,
        {name: Backlog(model.queued_by_priority(), model.rows_in_flight) for name, model in models.items()},
        {name: model.class_seen_at for name, model in models.items()},
        {replica.name: _replica_report(replica, now) for replica in gateway.fleet.replicas},
        {log: list(map(tuple, records)) for log, records in gateway.recent.take().items()},
        trace_rows,
        gateway.metrics.take_series() if with_series else {},
        retried,
    )


def _replica_report(replica: Replica, now: float) -> ReplicaReport:
    moved_off, replica.moved_off = replica.moved_off, Counter()
    loads = {
        model: LoadReport(load.rows, load.heard_at, load.alive_at, replica.overdue(model, now))
        for model, load in replica.loads.items()
    }
    return ReplicaReport(loads, replica.hung, replica.silent, replica.device.tell(), moved_off)


def count_in(gateway: Gateway, report: Report) -> None:
    """Adds what has happened."""
    for log, records in report.records.items():
        gateway.recent.extend(log, list(map(RequestRecord._make, records)))
    if gateway.record:
        for row in report.trace_rows:
            gateway.record(row)
    for labels, series in report.series.items():
        gateway.metrics.series[labels].add(series)
    gateway.fleet.retries.spent += report.retries
    for replica in gateway.fleet.replicas:
        if own := report.replicas.get(replica.name):
            replica.moved_off.update(own.moved_off)


def sum_up(gateway: Gateway, reports: Collection[Report]) -> None:
    """Sets how things stand, from the latest report of each worker that lives."""
    activities = [report.activity for report in reports]
    gateway.pipeline.elsewhere = Activity(
        sum(activity.open_requests for activity in activities),
        max([gateway.pipeline.elsewhere.last_at, *(activity.last_at for activity in activities)]),
        sum(activity.cache_bytes for activity in activities),
    )
    for name, model in gateway.catalog.models.items():
        backlogs = [report.backlogs[name] for report in reports if name in report.backlogs]
        queued = sum((backlog.queued for backlog in backlogs), Counter[int]())
        model.elsewhere = Backlog(queued, sum(backlog.rows_in_flight for backlog in backlogs))
        for report in reports:
            model.class_seen_at |= report.class_seen_at.get(name, {})
    for replica in gateway.fleet.replicas:
        own = _hear(replica, [report.replicas for report in reports])
        for name, load in replica.loads.items():
            loads = [report.loads[name] for report in own if name in report.loads]
            load.rows = sum(one.rows for one in loads)
            load.heard_at = max([load.heard_at, *(one.heard_at for one in loads)])
            replica.overdue_elsewhere[name] = sum(one.overdue for one in loads)
        replica.silent = {
            model: any(other.silent.get(model) for other in own) for report in own for model in report.silent
        }
        hung = {model: until for report in own for model, until in report.hung.items()}
        has_changed, replica.hung = hung.keys() != replica.hung.keys(), hung
        if has_changed:
            gateway.fleet.changed()


def make_directions(gateway: Gateway, others: Collection[Report]) -> Directions:
    return Directions(
        None,
        None,
        gateway.fleet.named,
        {name: model.adjusted for name, model in gateway.catalog.models.items() if model.adjusted},
        {replica.name: replica.on_probation for replica in gateway.fleet.replicas},
        [report.class_seen_at for report in others],
        [report.replicas for report in others],
    )


async def follow(gateway: Gateway, directions: Directions) -> None:
    fleet, catalog = gateway.fleet, gateway.catalog
    if directions.config:
        gateway.settings.adopt(directions.config)
        await gateway.reconfigure()
    if directions.addresses != fleet.named:
        await fleet.replace(directions.addresses[0])
        await catalog.refresh()
    for replica in fleet.replicas:
        replica.on_probation = directions.on_probation.get(replica.name, set())
        others = _hear(replica, directions.replicas)
        replica.silent_elsewhere = {model for report in others for model in report.silent}
    for name, model in catalog.models.items():
        for seen in directions.class_seen_at:
            for sla, at in seen.get(name, {}).items():
                model.class_seen_at[sla] = max(at, model.class_seen_at.get(sla, -math.inf))
        if model.adjusted != (adjusted := directions.adjusted.get(name, {})):
            model.adjusted = adjusted
            catalog.resize()


def _hear(replica: Replica, reports: Sequence[dict[str, ReplicaReport]]) -> list[ReplicaReport]:
    own = [report[replica.name] for report in reports if replica.name in report]
    replica.device.hear([flow for report in own for flow in report.flows], time.monotonic())
    for name, load in replica.loads.items():
        load.hear(max((one.loads[name].alive_at for one in own if name in one.loads), default=0.0))
    return own
