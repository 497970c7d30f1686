"""A sweep's report. Everything in it was measured."""

from control_plane.report import charts, findings, sections
from control_plane.report.blocks import Figure, Page, Row, Section, Table
from control_plane.report.charts import Axis, Point, Series
from control_plane.report.cost import Estimate
from control_plane.report.cost_text import cost_section
from control_plane.report.findings import SweptConfig
from control_plane.report.formats import (
    MISSING,
    amount,
    counted,
    duration,
    known,
    latency_name,
    percent,
    rate,
    ratio,
    settings,
    varying_keys,
)
from control_plane.report.sections import Panel
from control_plane.spec.prices import Pricing
from control_plane.tuning.result import Setup, SweepPoint, SweepResult


def sweep_page(result: SweepResult, pricing: Pricing) -> Page:
    setup, best, cost = result.setup, result.best, findings.sweep_cost(result, pricing)
    configs, shown = findings.swept_configs(result), best or _busiest(result)
    which = "the best run" if best else "the run with the most throughput"
    method = (
        f"Headway ran {counted(len(result.points), 'point')} live, on {counted(len(configs), 'config')}. "
        "Nothing was simulated. With a set number of callers, each waits for its answer, so the load eases "
        "off when the model is slow; such a point shows throughput, and is never the best rate."
    )
    only_closed = bool(result.points) and not any(point.rate_rps for point in result.points)
    return Page(
        kind="Sweep",
        result=result,
        answer=_answer(result),
        tone="good" if best else "" if only_closed else "bad",
        figures=_figures(result, configs, cost),
        settings=[(key, str(value)) for key, value in best.settings.items()] if best else [],
        warnings=findings.sweep_warnings(result),
        sections=[
            *_latency(result, configs),
            *(sections.classes_section(setup, shown.trial) if shown else []),
            *_frontier(result),
            *(sections.inside_sections(setup, shown.trial, which) if shown else []),
            *_best_against_existing(result, configs),
            *sections.diff_section(result.config_texts, "From the existing config to the best point's."),
            *([cost_section(cost)] if cost else []),
            *([Section("Every point", ["measured"], tables=[_full_table(result)])] if result.points else []),
            sections.method_section(setup, result.seconds, method),
        ],
    )


def brief_table(setup: Setup, points: list[SweepPoint], best: SweepPoint | None) -> Table:
    """Narrow enough for a terminal."""
    keys, rows = findings.latency_keys(setup), []
    for point in points:
        trial = point.trial
        cells = [_load(point, "/s"), f"{amount(trial.throughput_rps)}/s", percent(trial.attainment)]
        cells += [*(duration(trial.latencies_ms.get(key)) for key in keys), "yes" if trial.passed else "no"]
        rows.append(Row(cells, "good" if point is best else "" if trial.passed else "bad"))
    header = ["Load", "Served", "Met", *map(latency_name, keys), "Passed"]
    return Table(header, rows, (len(header) - 1,))


def _full_table(result: SweepResult) -> Table:
    varying = varying_keys([point.settings for point in result.points])
    brief, rows = brief_table(result.setup, result.points, result.best), []
    for point, row in zip(result.points, brief.rows, strict=True):
        values = [str(point.settings.get(key, MISSING)) for key in varying]
        rows.append(
            Row([*values, *row.cells[:-1], f"{point.trial.requests:,}", point.trial.verdict], row.tone)
        )
    header = [*varying, *brief.header[:-1], "Requests", "Verdict"]
    return Table(header, rows, (*range(len(varying)), len(header) - 1))


def _load(point: SweepPoint, unit: str = " requests/s") -> str:
    return counted(point.concurrency, "caller") if point.concurrency else amount(point.rate_rps) + unit


def _busiest(result: SweepResult) -> SweepPoint | None:
    measured = [point for point in result.points if known(point.trial.throughput_rps)]
    return max(measured, key=lambda point: point.trial.throughput_rps, default=None)


def _answer(result: SweepResult) -> str:
    model, sla = result.setup.model, result.setup.sla
    if best := result.best:
        return f"{model} carried {rate(best.rate_rps)} within the SLA ‘{sla}’, the best of this sweep."
    if any(point.rate_rps for point in result.points):
        return f"{model} missed the SLA ‘{sla}’ at every rate that was tried."
    if busiest := _busiest(result):
        return f"{model} served up to {rate(busiest.trial.throughput_rps)}, with {_load(busiest)}."
    return f"The sweep of {model} ended before any point was measured."


def _figures(result: SweepResult, configs: list[SweptConfig], cost: Estimate | None) -> list[Figure]:
    figures = []
    if best := result.best:
        figures += [
            Figure("Best rate", amount(best.rate_rps), "requests/s, passed live", "measured"),
            sections.attainment_figure(best.trial),
        ]
    existing_rps = next((config.passed_rps for config in configs if config.is_existing), 0)
    if best and existing_rps and len(configs) > 1:
        detail = f"the best rate of the existing config, {rate(existing_rps)}"
        figures.append(Figure("Gain", ratio(best.rate_rps or 0, existing_rps), detail, "measured"))
    elif busiest := _busiest(result):
        detail = f"requests/s, in time or not, at a load of {_load(busiest)}"
        figures.append(Figure("Most served", amount(busiest.trial.throughput_rps), detail, "measured"))
    return [*figures, sections.cost_figure(cost)] if cost else figures


def _having(result: SweepResult, *, passed: bool) -> list[SweepPoint]:
    return [point for point in result.points if point.trial.passed == passed]


def _hover(point: SweepPoint, reading: str) -> list[str]:
    return [f"{_load(point)}: {point.trial.verdict}", reading, settings(point.settings)]


def _latency(result: SweepResult, configs: list[SweptConfig]) -> list[Section]:
    varying, best = varying_keys([config.settings for config in configs]), result.best
    # More colours than these cannot be told apart, so they go to the configs that matter most.
    ranked = sorted(
        configs,
        key=lambda config: (not (best and best in config.points), not config.is_existing, -config.passed_rps),
    )

    def series(panel: Panel) -> list[Series]:
        def marks(points: list[SweepPoint]) -> list[Point]:
            return [
                Point(point.trial.rate_rps, panel.ms(point.trial), _hover(point, panel.reading(point.trial)))
                for point in sorted(points, key=lambda point: point.concurrency or point.rate_rps or 0)
            ]

        lines = []
        for rank, config in enumerate(ranked):
            name = settings(config.settings, varying) or "measured"
            name += " (existing)" if config.is_existing and varying else ""
            name, colour = (
                (name, charts.PALETTE[rank]) if rank < len(charts.PALETTE) else ("others", charts.PALE)
            )
            opened = marks([point for point in config.points if point.rate_rps])
            closed = marks([point for point in config.points if not point.rate_rps])
            lines += [Series(name, colour, "joined", opened)]
            lines += [Series("" if opened else name, colour, "joined dashed", closed)]
        return [
            *reversed(lines),
            Series("failed", charts.RED, "cross", marks(_having(result, passed=False))),
            Series("best", charts.GREEN, "star", marks([best] if best else [])),
        ]

    drawn = sections.latency_charts(result.setup, [point.trial for point in result.points], series)
    lead = "One line for each config. A rate below the SLA line still fails if its backlog grows."
    if any(point.concurrency for point in result.points):
        lead += " Dotted lines have a set number of callers, and show the rate that they reached."
    return [Section("Latency against rate", ["measured"], lead, charts=drawn)] if drawn else []


def _frontier(result: SweepResult) -> list[Section]:
    key = "ttft_p99" if result.setup.traffic.generates else "latency_p99"

    def marks(points: list[SweepPoint]) -> list[Point]:
        found = []
        for point in points:
            ms, served_rps = point.trial.latencies_ms.get(key), point.trial.throughput_rps
            reading = f"served {rate(served_rps)}, {latency_name(key)} {duration(ms)}"
            found.append(Point(ms, served_rps, _hover(point, reading)))
        return found

    drawn = charts.scatter(
        "",
        Axis(latency_name(key), is_time=True),
        Axis("throughput, requests/s"),
        [
            Series("frontier", charts.INK, "line", charts.frontier(marks(result.points))),
            Series("failed", charts.RED, "cross", marks(_having(result, passed=False))),
            Series("passed", charts.BLUE, "dot", marks(_having(result, passed=True))),
            Series("best", charts.GREEN, "star", marks([result.best] if result.best else [])),
        ],
    )
    lead = (
        "Up and to the left is better: nothing beats a point on the frontier at both throughput and latency."
    )
    return [Section("Throughput against latency", ["measured"], lead, charts=drawn)] if drawn else []


def _best_against_existing(result: SweepResult, configs: list[SweptConfig]) -> list[Section]:
    if not (best := result.best):
        return []
    existing = next((config for config in configs if config.is_existing), None)
    title = "The best against the existing config"
    if existing and best in existing.points:
        lead = "No config in this sweep did better than the existing one."
        return [Section(title, ["measured"], lead)] if len(configs) > 1 else []
    bars, caption = [], "not swept"
    if existing:
        caption = amount(existing.passed_rps) if existing.passed_rps else "none passed"
        bars = [
            ("best", best.rate_rps or 0, amount(best.rate_rps), charts.BLUE),
            ("existing", existing.passed_rps, caption, charts.AMBER),
        ]
    rates = Row(["Highest rate that passed, requests/s", amount(best.rate_rps), caption], "good")
    table = sections.settings_table(
        {"best": result.existing | best.settings, "existing": result.existing}, [rates]
    )
    lead = "Only the rates of the grid were tried, so a config's goodput may lie between two of them."
    return [Section(title, ["measured"], lead, charts=charts.bars("requests/s", bars), tables=[table])]
