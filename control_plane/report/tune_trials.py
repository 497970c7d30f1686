"""The sections of a tune's report that show its live trials, and the simulator beside them."""

import math

from control_plane.report import charts, findings, sections
from control_plane.report.blocks import Row, Section, Source, Table, Tone
from control_plane.report.charts import Axis, Point, Series
from control_plane.report.formats import (
    MISSING,
    amount,
    duration,
    keys_of,
    known,
    latency_name,
    percent,
    rate,
    settings,
    varying_keys,
)
from control_plane.report.sections import Panel
from control_plane.report.tune_rivals import colour_of
from control_plane.tuning.result import LiveTrial, TuneResult


def latency_section(result: TuneResult) -> list[Section]:
    proof = result.proof

    def series(panel: Panel) -> list[Series]:
        def live(*, passed: bool) -> list[Point]:
            return [
                Point(
                    each.trial.rate_rps,
                    panel.ms(each.trial),
                    [f"measured: {each.trial.verdict}", panel.reading(each.trial), settings(each.settings)],
                )
                for each in result.trials
                if each.trial.passed == passed
            ]

        curves = [
            Series(
                f"{name} (simulated)",
                colour_of(name),
                "line",
                [
                    Point(p.rate_rps, panel.ms(p), [f"{name}, simulated", panel.reading(p)])
                    for p in each.curve
                ],
            )
            # Reversed, so that the chosen one lies on top.
            for name, each in reversed(result.comparisons.items())
        ]
        pooled = []
        if proof:
            hover = ["all live requests at the goodput", panel.reading(proof), settings(result.settings)]
            pooled = [Point(proof.rate_rps, panel.ms(proof), hover)]
        return [
            *curves,
            Series("did not pass (measured)", charts.RED, "cross", live(passed=False)),
            Series("passed (measured)", charts.GREEN, "dot", live(passed=True)),
            Series("at the goodput (measured)", charts.GREEN, "star", pooled),
        ]

    band_rps = result.goodput_interval_rps if proof else None
    drawn = sections.latency_charts(result.setup, [each.trial for each in result.trials], series, band_rps)
    lead = "Marks are live trials, whose settings may differ: point at one to see them."
    sources: list[Source] = ["measured"]
    notes = []
    if result.comparisons:
        lead, sources = f"Lines are simulated. {lead}", ["simulated", *sources]
        notes = ["A rate below the SLA line still fails if its backlog grows, or it misses another target."]
    if proof:
        lead += (
            f" The goodput, {rate(proof.rate_rps)}, is the star, and its 90% interval is shaded. It keeps a "
            "margin, so the chosen config's line may cross the SLA at a higher rate."
        )
    return [Section("Latency against rate", sources, lead, charts=drawn, notes=notes)] if drawn else []


def predictions_section(result: TuneResult) -> list[Section]:
    def point(each: LiveTrial, key: str) -> Point:
        predicted_ms, measured_ms = each.predicted_ms.get(key), each.trial.latencies_ms.get(key)
        reading = f"predicted {duration(predicted_ms)}, measured {duration(measured_ms)}"
        return Point(
            predicted_ms, measured_ms, [f"{latency_name(key)} at {rate(each.trial.rate_rps)}", reading]
        )

    keys = keys_of([each.predicted_ms for each in result.trials])
    drawn = charts.scatter(
        "",
        Axis("predicted", is_time=True),
        Axis("measured", is_time=True),
        [
            Series(latency_name(key), colour, "dot", [point(each, key) for each in result.trials])
            for key, colour in zip(keys, charts.PALETTE, strict=False)
        ][::-1],
        diagonal=True,
    )
    at_goodput = [each for each in result.trials if each.predicted_ms and _is_at_goodput(result, each)]
    tables = [_errors(each) for each in at_goodput[-1:]]
    lead = "Each trial was simulated before it ran. Above the diagonal, the model was slower than predicted."
    section = Section(
        "Predicted against measured", ["simulated", "measured"], lead, charts=drawn, tables=tables
    )
    return [section] if drawn or tables else []


def trials_section(result: TuneResult) -> list[Section]:
    if not result.trials:
        return []
    keys, every = findings.latency_keys(result.setup), [each.settings for each in result.trials]
    varying = varying_keys(every)
    rows = []
    for number, each in enumerate(result.trials, 1):
        trial = each.trial
        cells = [
            str(number),
            amount(trial.rate_rps),
            f"{trial.met:,} of {trial.requests:,}",
            percent(trial.attainment),
        ]
        cells += [*(duration(trial.latencies_ms.get(key)) for key in keys), trial.verdict]
        tone: Tone = "good" if _is_at_goodput(result, each) else "" if trial.passed else "bad"
        rows.append(Row([*cells, settings(each.settings, varying)] if varying else cells, tone))
    header = ["Trial", "Requests/s", "Met", "Attainment", *map(latency_name, keys), "Verdict"]
    table = Table([*header, "Settings"] if varying else header, rows, (0, len(header) - 1, len(header)))
    shared = settings(every[0], [key for key in every[0] if key not in varying])
    lead = (
        "The trials at the goodput are highlighted, and the figures at the top pool them. A single "
        "trial may pass above the goodput, or miss below it, by chance or with other settings."
    )
    notes = [f"Every trial had {shared}."] if shared else []
    return [Section("Live trials", ["measured"], lead if result.proof else "", tables=[table], notes=notes)]


def _is_at_goodput(result: TuneResult, live: LiveTrial) -> bool:
    return (
        result.proof is not None
        and live.settings == result.settings
        and math.isclose(live.trial.rate_rps, result.proof.rate_rps)
    )


def _errors(live: LiveTrial) -> Table:
    rows = []
    for key, ms in live.predicted_ms.items():
        live_ms = live.trial.latencies_ms.get(key)
        error = f"{ms / live_ms - 1:+.0%}" if known(ms) and known(live_ms) and live_ms else MISSING
        rows.append(Row([latency_name(key), duration(ms), duration(live_ms), error]))
    return Table(["The last trial at the goodput", "Predicted", "Measured", "Error"], rows)
