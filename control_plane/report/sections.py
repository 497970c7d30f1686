"""The parts that a tune's report and a sweep's have in common."""

import difflib
import importlib.metadata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from control_plane.report import charts
from control_plane.report.blocks import Chart, Diff, Figure, Row, Section, Table
from control_plane.report.charts import Axis, Series
from control_plane.report.cost import Estimate
from control_plane.report.findings import attainment_interval, judged_percentile, latency_keys, wanted_share
from control_plane.report.formats import (
    MISSING,
    amount,
    counted,
    dollars,
    duration,
    keys_of,
    known,
    latency_name,
    percent,
)
from control_plane.tuning.gpu_watch import HEADROOM
from control_plane.tuning.result import Described, Setup, SimulatedPoint, Trial

RATE_AXIS = "requests/s"
_TARGET_NAMES = {"ttft": "Time to first token", "tpot": "Time per output token", "latency": "Latency"}
# Past saturation a latency has no bound, and would flatten the part of the chart that matters.
_MAX_OVER_LIMIT = 20


@dataclass(frozen=True)
class Panel:
    """One chart of latency against rate: one target, and in a mix, one class."""

    key: str
    class_name: str | None

    def ms(self, run: Trial | SimulatedPoint) -> float | None:
        if self.class_name is None:
            return run.latencies_ms.get(self.key)
        return next((c.latencies_ms.get(self.key) for c in run.classes if c.name == self.class_name), None)

    def reading(self, run: Trial | SimulatedPoint) -> str:
        return f"{latency_name(self.key)} {duration(self.ms(run))} at {amount(run.rate_rps)} requests/s"


def latency_charts(
    setup: Setup,
    live: Sequence[Trial],
    series: Callable[[Panel], list[Series]],
    band_rps: tuple[float, float] | None = None,
) -> list[Chart]:
    drawn = []
    for sla_class in setup.mix.classes:
        class_name = sla_class.name if len(setup.mix.classes) > 1 else None
        percentile, limits_s = judged_percentile(sla_class.targets), sla_class.targets.limits_s
        for target in ("ttft", "tpot") if setup.traffic.generates else ("latency",):
            panel = Panel(f"{target}_p{percentile}", class_name)
            limit_ms = limits_s[target] * 1e3 if target in limits_s else None
            measured_ms = [ms for trial in live if known(ms := panel.ms(trial))]
            max_ms = max([_MAX_OVER_LIMIT * limit_ms, *measured_ms]) if limit_ms else float("inf")
            title = f"{_TARGET_NAMES[target]}, p{percentile}"
            drawn += charts.scatter(
                f"{class_name}: {title}" if class_name else title,
                Axis(RATE_AXIS),
                Axis(latency_name(panel.key), is_time=True, top=max_ms),
                series(panel),
                limit_ms=limit_ms,
                band=band_rps,
            )
    return drawn


def attainment_figure(trial: Trial) -> Figure:
    detail = f"of {trial.requests:,} requests; {attainment_interval(trial)}"
    return Figure("Met the targets", percent(trial.attainment), detail, "measured")


def cost_figure(cost: Estimate) -> Figure:
    terms = {"price": cost.price_per_hour, "volume": cost.daily_requests, "peak": cost.peak_factor}
    assumed = ", ".join(name for name, term in terms.items() if term.source == "assumed")
    detail = (
        f"{counted(cost.batched.replicas, 'replica')} for {amount(cost.daily_requests.value)} requests a day"
    )
    detail += f"; assumed: {assumed}" if assumed else ""
    return Figure("Cost a month", dollars(cost.batched.bill.per_month), detail, "estimated")


def classes_section(setup: Setup, trial: Trial) -> list[Section]:
    if len(setup.mix.classes) == 1:
        return []
    results, keys = {by_class.name: by_class for by_class in trial.classes}, latency_keys(setup)
    rows = []
    for sla_class in setup.mix.classes:
        cells = [sla_class.name, f"{sla_class.share * 100:.3g}%", str(sla_class.priority)]
        cells.append(wanted_share(sla_class.targets))
        if (result := results.get(sla_class.name)) and result.requests:
            cells += [percent(result.attainment), f"{result.met:,} of {result.requests:,}"]
            cells += [duration(result.latencies_ms.get(key)) for key in keys]
        else:
            cells += [MISSING] * (2 + len(keys))
        rows.append(Row(cells))
    header = ["Class", "Traffic", "Priority", "SLA", "Attainment", "Met", *map(latency_name, keys)]
    lead = f"At {amount(trial.rate_rps)} requests/s. A rate passes only if every class meets its own SLA."
    return [Section("Each class", ["measured"], lead, tables=[Table(header, rows)])]


def inside_sections(setup: Setup, trial: Trial, which: str) -> list[Section]:
    """Batch sizes, and where the time goes."""
    at = f"{which}, at {amount(trial.rate_rps)} requests/s"
    sections = []
    unit = "steps" if setup.traffic.generates else "batches"
    if drawn := charts.histogram("batch size", f"share of {unit}", trial.batch_sizes):
        count = sum(trial.batch_sizes.values())
        mean = sum(size * batches for size, batches in trial.batch_sizes.items()) / count
        lead = f"The mean of {count:,} {unit} was {mean:.1f}, in {at}."
        sections.append(Section("Batch sizes", ["measured"], lead, charts=drawn, half=True))
    stages = {stage: ms for stage, ms in trial.time_ms.items() if known(ms)}
    if (total_ms := sum(stages.values())) > 0:
        rows = [
            (name, ms, f"{duration(ms)} ({ms / total_ms:.0%})", charts.BLUE) for name, ms in stages.items()
        ]
        lead = f"The mean request took {duration(total_ms)}, in {at}."
        drawn = charts.bars("milliseconds", rows)
        sections.append(Section("Where the time goes", ["measured"], lead, charts=drawn, half=True))
    if gpu := trial.gpu:
        memory = f"{gpu.memory_share:.0%} of {gpu.memory_total_bytes / 1e9:.1f} GB"
        facts = [("Memory, at most", memory), ("Utilization, on average", f"{gpu.utilization:.0%}")]
        lead = f"From Triton's metrics, in {at}. The search keeps {HEADROOM:.0%} of the memory free."
        sections.append(Section("The GPU", ["measured"], lead, facts=facts))
    return sections


def settings_table(columns: dict[str, Described], first_rows: Sequence[Row]) -> Table:
    keys = keys_of(list(columns.values()))
    rows = [Row([key, *(str(cells.get(key, MISSING)) for cells in columns.values())]) for key in keys]
    return Table(["", *columns], [*first_rows, *rows])


def diff_section(config_texts: dict[str, tuple[str, str]], lead: str) -> list[Section]:
    diffs = []
    for model, (before, after) in config_texts.items():
        # The first two lines name the files.
        changes = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm=""))[2:]
        kinds = {"+": "added", "-": "removed", " ": "same"}
        lines = [(kinds[line[0]], line) if line[0] in kinds else ("gap", line) for line in changes]
        diffs.append(Diff(model, lines or [("gap", "no change")]))
    return [Section("The config's diff", lead=lead, diffs=diffs)] if diffs else []


def method_section(setup: Setup, seconds: float, method: str) -> Section:
    facts = [
        ("Model", setup.model),
        ("SLA", f"{setup.sla}: {setup.mix}"),
        ("Workload", setup.traffic.description),
        ("Hardware", setup.hardware),
        ("Triton", setup.triton_version or MISSING),
        ("Headway", importlib.metadata.version("headway")),
        ("Finished", f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, after {duration(seconds * 1e3)}"),
    ]
    notes = [
        "At a set rate, load is open loop, and times count from when a request was due. A refused, failed "
        "or unfinished request is a miss. A run passes when the SLA's share is met and no backlog grows.",
        "The figures hold for this machine and workload. On a machine whose speed moves, leave a margin.",
    ]
    return Section("Method and hardware", lead=method, facts=facts, notes=notes)
