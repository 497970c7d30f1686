"""A tune's report: the answer, the live trials behind it, and the configs that it beat."""

import math
from collections.abc import Sequence

from control_plane.report import charts, findings, sections
from control_plane.report.blocks import Figure, Page, Row, Section, Source, Table, Tone
from control_plane.report.charts import Axis, Point, Series
from control_plane.report.cost import Estimate
from control_plane.report.cost_text import cost_section
from control_plane.report.findings import deploy_commands
from control_plane.report.formats import (
    CANNOT_MEET,
    MISSING,
    amount,
    counted,
    duration,
    keys_of,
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
from control_plane.tuning.result import Candidate, Described, LiveTrial, TuneResult

_COLOURS = {findings.CHOSEN: charts.BLUE, findings.PREVIOUS: charts.AMBER, findings.NO_BATCHING: charts.GREY}


def tune_page(result: TuneResult, pricing: Pricing, sla_options: Sequence[str]) -> Page:
    setup, proof, cost = result.setup, result.proof, findings.tune_cost(result, pricing)
    shown = proof or (result.trials[-1].trial if result.trials else None)
    which = "the live requests at the goodput" if proof else "the last trial"
    written = f"The tuned config is {result.config}." if result.config else "No config file was written."
    method = (
        "Headway profiles the model, simulates settings, and runs the best live. "
        f"This tune ran {counted(len(result.trials), 'live trial')}, which also calibrate the simulator."
    )
    return Page(
        kind="Tune",
        result=result,
        answer=_headline(result),
        tone="good" if proof else "bad",
        figures=_figures(result, cost),
        facts=findings.facts(result),
        commands=deploy_commands(result, sla_options),
        settings=[(key, str(value)) for key, value in result.settings.items()],
        warnings=findings.tune_warnings(result),
        sections=[
            *_latency_section(result),
            *(sections.classes_section(setup, shown) if shown else []),
            *_frontier_section(result),
            *(sections.inside_sections(setup, shown, which) if shown else []),
            *_predictions_section(result),
            *_comparisons_section(result),
            *sections.diff_section(result.config_texts, written),
            *([cost_section(cost)] if cost else []),
            *_trials_section(result),
            sections.method_section(setup, result.seconds, method),
        ],
    )


def _headline(result: TuneResult) -> str:
    model, sla = result.setup.model, result.setup.sla
    if result.proof:
        return f"{model} carries {rate(result.proof.rate_rps)} within the SLA ‘{sla}’."
    if result.error:
        return f"The tune of {model} ended before it had a goodput for the SLA ‘{sla}’."
    return f"{model} cannot meet the SLA ‘{sla}’, even under a light load, so no config was written."


def _figures(result: TuneResult, cost: Estimate | None) -> list[Figure]:
    if not (proof := result.proof):
        return [
            Figure(
                f"Nearest {name}",
                duration(limit_s * 1e3),
                "a target that a light load meets",
                "measured" if result.nearest_is_live else "simulated",
            )
            for name, limit_s in result.nearest_targets_s.items()
        ]
    detail = f"requests/s; {findings.interval(result.goodput_interval_rps)}"
    return [
        Figure("Goodput", amount(proof.rate_rps), detail, result.evidence),
        sections.attainment_figure(proof),
        *_gain(result, proof.rate_rps),
        *([sections.cost_figure(cost)] if cost else []),
    ]


def _gain(result: TuneResult, goodput_rps: float) -> list[Figure]:
    if findings.PREVIOUS not in result.comparisons:
        return []
    if findings.kept_previous(result):
        label, value, detail = "Previous config", "Kept", "nothing beat it"
    elif not result.previous_rps:
        label, value, detail = "Previous config", "Misses", f"it {CANNOT_MEET}"
    else:
        label, value = "Gain", ratio(goodput_rps, result.previous_rps)
        detail = f"the goodput of the previous config, {rate(result.previous_rps)}"
    # The previous config's goodput is never proven, even when the new one is.
    return [Figure(label, value, detail, "estimated" if result.previous_is_live else "simulated")]


def _colour_of(comparison: str) -> str:
    return _COLOURS.get(comparison, charts.PURPLE)


def _frontier_section(result: TuneResult) -> list[Section]:
    def point(candidate: Candidate) -> Point:
        goodput_rps = findings.goodput_rps_of(result, candidate.settings, candidate.goodput_rps)
        reading = f"{findings.carried(goodput_rps)}, median {duration(candidate.typical_ms)}"
        return Point(candidate.typical_ms, goodput_rps, [reading, settings(candidate.settings)])

    def having(wanted: Described | None) -> list[Point]:
        return [point(candidate) for candidate in result.candidates if candidate.settings == wanted]

    points, previous = list(map(point, result.candidates)), result.comparisons.get(findings.PREVIOUS)
    typical = "time to first token" if result.setup.traffic.generates else "latency"
    drawn = charts.scatter(
        "",
        Axis(f"median {typical} at {rate(result.common_rate_rps)}", is_time=True),
        Axis("goodput, requests/s"),
        [
            Series("candidate", charts.GREY, "faint", points),
            Series("frontier", charts.INK, "joined", charts.frontier(points)),
            Series("previous", charts.AMBER, "dot", having(previous.settings if previous else None)),
            Series("chosen", charts.BLUE, "star", having(result.settings)),
        ],
    )
    lead = (
        f"The best {counted(len(points), 'candidate')}, simulated with the same margin as the goodput. "
        "Up and to the left is better: nothing beats a config on the frontier at both goodput and latency."
    )
    notes = _disagreement(result, [point.y or 0 for point in points])
    section = Section("The frontier of candidates", ["simulated"], lead, charts=drawn, notes=notes)
    return [section] if drawn else []


def _comparisons_section(result: TuneResult) -> list[Section]:
    if not (goodputs := findings.goodputs_rps(result)):
        return []
    captions = {name: amount(rate_rps) if rate_rps else CANNOT_MEET for name, rate_rps in goodputs.items()}
    bars = [(name, rate_rps, captions[name], _colour_of(name)) for name, rate_rps in goodputs.items()]
    rows = [Row(["Goodput, requests/s", *captions.values()], "good")]
    lead = "Each is by the simulator."
    if proof := result.proof:
        rows.append(Row(["Chosen over this", *(ratio(proof.rate_rps, rps) for rps in goodputs.values())]))
        lead = (
            "The chosen config has the goodput. The others are by the simulator that the live trials "
            "calibrated, with the same margin."
        )
    columns = {name: comparison.settings for name, comparison in result.comparisons.items()}
    return [
        Section(
            "Against the alternatives",
            ["simulated"],
            lead,
            charts=charts.bars("goodput, requests/s", bars),
            tables=[sections.settings_table(columns, rows)],
            notes=_disagreement(result, list(goodputs.values())),
        )
    ]


def _disagreement(result: TuneResult, shown_rps: list[float]) -> list[str]:
    """Why a simulated rate above the answer is not the answer."""
    if not result.proof:
        return ["No rate here is promised: none was shown to hold live."] if any(shown_rps) else []
    if any(rate_rps > result.proof.rate_rps for rate_rps in shown_rps):
        return ["A config that is simulated above the goodput was not shown to beat the chosen one live."]
    return []


def _latency_section(result: TuneResult) -> list[Section]:
    proof = result.proof

    def series(panel: Panel) -> list[Series]:
        def live(*, passed: bool) -> list[Point]:
            return [
                Point(
                    live.trial.rate_rps,
                    panel.ms(live.trial),
                    [f"measured: {live.trial.verdict}", panel.reading(live.trial), settings(live.settings)],
                )
                for live in result.trials
                if live.trial.passed == passed
            ]

        curves = [
            Series(
                f"{name} (simulated)",
                _colour_of(name),
                "line",
                [
                    Point(p.rate_rps, panel.ms(p), [f"{name}, simulated", panel.reading(p)])
                    for p in comparison.curve
                ],
            )
            # Reversed, so that the chosen one lies on top.
            for name, comparison in reversed(result.comparisons.items())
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
    drawn = sections.latency_charts(result.setup, [live.trial for live in result.trials], series, band_rps)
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


def _predictions_section(result: TuneResult) -> list[Section]:
    def point(live: LiveTrial, key: str) -> Point:
        predicted_ms, measured_ms = live.predicted_ms.get(key), live.trial.latencies_ms.get(key)
        reading = f"predicted {duration(predicted_ms)}, measured {duration(measured_ms)}"
        return Point(
            predicted_ms, measured_ms, [f"{latency_name(key)} at {rate(live.trial.rate_rps)}", reading]
        )

    keys = keys_of([live.predicted_ms for live in result.trials])
    drawn = charts.scatter(
        "",
        Axis("predicted", is_time=True),
        Axis("measured", is_time=True),
        [
            Series(latency_name(key), colour, "dot", [point(live, key) for live in result.trials])
            for key, colour in zip(keys, charts.PALETTE, strict=False)
        ][::-1],
        diagonal=True,
    )
    at_goodput = [live for live in result.trials if live.predicted_ms and _is_at_goodput(result, live)]
    tables = [_errors(live) for live in at_goodput[-1:]]
    lead = "Each trial was simulated before it ran. Above the diagonal, the model was slower than predicted."
    section = Section(
        "Predicted against measured", ["simulated", "measured"], lead, charts=drawn, tables=tables
    )
    return [section] if drawn or tables else []


def _trials_section(result: TuneResult) -> list[Section]:
    if not result.trials:
        return []
    keys, every = findings.latency_keys(result.setup), [live.settings for live in result.trials]
    varying = varying_keys(every)
    rows = []
    for number, live in enumerate(result.trials, 1):
        trial = live.trial
        cells = [str(number), amount(trial.rate_rps), f"{trial.met:,} of {trial.requests:,}"]
        cells.append(percent(trial.attainment))
        cells += [*(duration(trial.latencies_ms.get(key)) for key in keys), trial.verdict]
        tone: Tone = "good" if _is_at_goodput(result, live) else "" if trial.passed else "bad"
        rows.append(Row([*cells, settings(live.settings, varying)] if varying else cells, tone))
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
