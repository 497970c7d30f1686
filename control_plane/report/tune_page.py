"""A tune's report."""

from control_plane.report import charts, findings, sections
from control_plane.report.blocks import Figure, Page, Row, Section, Table, Tone
from control_plane.report.charts import Axis, Point, Series
from control_plane.report.cost import Estimate
from control_plane.report.cost_text import CANNOT_MEET, cost_section
from control_plane.report.formats import (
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
from control_plane.tuning.result import Candidate, LiveTrial, TuneResult

_COLOURS = {"chosen": charts.BLUE, "previous": charts.AMBER, findings.NO_BATCHING: charts.GREY}


def tune_page(result: TuneResult, pricing: Pricing) -> Page:
    setup, proof, cost = result.setup, result.proof, findings.tune_cost(result, pricing)
    shown = proof or (result.trials[-1].trial if result.trials else None)
    which = "the trial that proved the goodput" if proof else "the last trial"
    written = f"The tuned config is {result.config}." if result.config else "No config file was written."
    method = (
        "Headway profiles the model, simulates settings at many rates, and tries the best live. This tune "
        f"ran {counted(result.simulations, 'simulation')} and {counted(len(result.trials), 'live trial')}. "
        "A goodput is always a rate that passed live."
    )
    return Page(
        kind="Tune",
        model=setup.model,
        sla=setup.sla,
        answer=_answer(result),
        targets=str(setup.mix),
        tone="good" if proof else "bad",
        figures=_figures(result, cost),
        settings=[(key, str(value)) for key, value in result.settings.items()],
        error=str(result.error) if result.error else None,
        warnings=findings.tune_warnings(result),
        notes=result.notes,
        sections=[
            *_latency(result),
            *(sections.classes_section(setup, shown) if shown else []),
            *_frontier(result),
            *(sections.inside_sections(setup, shown, which) if shown else []),
            *_predictions(result),
            *_comparisons(result),
            *sections.diff_section(result.config_texts, written),
            *([cost_section(cost)] if cost else []),
            *_trials(result),
            sections.method_section(setup, result.seconds, method),
        ],
    )


def _answer(result: TuneResult) -> str:
    model, sla = result.setup.model, result.setup.sla
    if result.proof:
        return f"{model} carries {rate(result.proof.rate_rps)} within the SLA ‘{sla}’."
    if result.error:
        return f"The tune of {model} ended before any rate was proven for the SLA ‘{sla}’."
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
    figures = [
        Figure("Goodput", amount(proof.rate_rps), "requests/s, passed live", "measured"),
        sections.attainment_figure(proof),
    ]
    chosen, previous = result.comparisons.get("chosen"), result.comparisons.get("previous")
    if chosen and previous:
        gain = ratio(chosen.goodput_rps, previous.goodput_rps)
        detail = f"the goodput of the previous config, {rate(previous.goodput_rps)}"
        if not previous.goodput_rps:
            gain, detail = (
                f"0 → {amount(chosen.goodput_rps)}",
                f"requests/s; the previous config {CANNOT_MEET}",
            )
        figures.append(Figure("Gain", gain, detail, "simulated"))
    return [*figures, sections.cost_figure(cost)] if cost else figures


def _latency(result: TuneResult) -> list[Section]:
    def series(panel: Panel) -> list[Series]:
        def live(trials: list[LiveTrial]) -> list[Point]:
            return [
                Point(
                    each.trial.rate_rps,
                    panel.ms(each.trial),
                    [f"measured: {each.trial.verdict}", panel.reading(each.trial), settings(each.settings)],
                )
                for each in trials
            ]

        curves = [
            Series(
                f"{name} (simulated)",
                _COLOURS.get(name, charts.PURPLE),
                "line",
                [
                    Point(p.rate_rps, panel.ms(p), [f"{name}, simulated", panel.reading(p)])
                    for p in each.curve
                ],
            )
            # Reversed, so that the chosen one lies on top.
            for name, each in reversed(result.comparisons.items())
        ]
        proofs = [each for each in result.trials if each.trial == result.proof]
        others = [each for each in result.trials if each.trial != result.proof]
        return [
            *curves,
            Series("failed (measured)", charts.RED, "cross", live([t for t in others if not t.trial.passed])),
            Series("passed (measured)", charts.GREEN, "dot", live([t for t in others if t.trial.passed])),
            Series("goodput (measured)", charts.GREEN, "star", live(proofs)),
        ]

    drawn = sections.latency_charts(result.setup, [each.trial for each in result.trials], series)
    lead = "Marks are live trials, whose settings may differ: point at one to see them."
    if not drawn:
        return []
    if not result.comparisons:
        return [Section("Latency against rate", ["measured"], lead, charts=drawn)]
    lead = f"Lines are simulated. {lead} A rate below the SLA line still fails if its backlog grows."
    return [Section("Latency against rate", ["simulated", "measured"], lead, charts=drawn)]


def _frontier(result: TuneResult) -> list[Section]:
    def point(each: Candidate) -> Point:
        reading = f"{rate(each.goodput_rps)}, median {duration(each.typical_ms)}, simulated"
        return Point(each.typical_ms, each.goodput_rps, [reading, settings(each.settings)])

    def like(name: str) -> list[Point]:
        other = result.comparisons.get(name)
        wanted = result.settings if name == "chosen" else other and other.settings
        return [point(each) for each in result.candidates if each.settings == wanted]

    points = list(map(point, result.candidates))
    typical = "time to first token" if result.setup.traffic.generates else "latency"
    drawn = charts.scatter(
        "",
        Axis(f"median {typical} at {rate(result.common_rate_rps)}", is_time=True),
        Axis("goodput, requests/s"),
        [
            Series("candidate", charts.PALE, "faint", points),
            Series("frontier", charts.INK, "joined", charts.frontier(points)),
            Series("previous", charts.AMBER, "dot", like("previous")),
            Series("chosen", charts.BLUE, "star", like("chosen")),
        ],
    )
    lead = (
        f"{counted(len(points), 'candidate')}, as simulated before any live trial. Up and to the left is "
        "better: nothing beats a config on the frontier at both goodput and latency."
    )
    return [Section("The frontier of candidates", ["simulated"], lead, charts=drawn)] if drawn else []


def _predictions(result: TuneResult) -> list[Section]:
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
    tables = []
    if proof := result.proof:
        predicted_rps = result.predicted_rps
        rows = [
            Row(["goodput", rate(predicted_rps), rate(proof.rate_rps), _miss(predicted_rps, proof.rate_rps)])
        ]
        predicted = next((each.predicted_ms for each in result.trials if each.trial == proof), {})
        for key, ms in predicted.items():
            live_ms = proof.latencies_ms.get(key)
            rows.append(Row([latency_name(key), duration(ms), duration(live_ms), _miss(ms, live_ms)]))
        tables.append(Table(["At the goodput", "Predicted", "Measured", "Error"], rows))
    lead = "Each trial was simulated before it ran. Above the diagonal, the model was slower than predicted."
    section = Section(
        "Predicted against measured", ["simulated", "measured"], lead, charts=drawn, tables=tables
    )
    return [section] if drawn or tables else []


def _miss(predicted: float, measured: float | None) -> str:
    return (
        f"{predicted / measured - 1:+.0%}" if known(predicted) and known(measured) and measured else MISSING
    )


def _comparisons(result: TuneResult) -> list[Section]:
    if not (compared := result.comparisons):
        return []
    captions = {name: amount(c.goodput_rps) if c.goodput_rps else CANNOT_MEET for name, c in compared.items()}
    bars = [
        (name, each.goodput_rps, captions[name], _COLOURS.get(name, charts.PURPLE))
        for name, each in compared.items()
    ]
    rows = [Row(["Goodput, requests/s", *captions.values()], "good")]
    if chosen := compared.get("chosen"):
        rows.append(
            Row(["Chosen over this", *(ratio(chosen.goodput_rps, c.goodput_rps) for c in compared.values())])
        )
    return [
        Section(
            "Against the alternatives",
            ["simulated"],
            "Each is simulated by the cost model that the live trials corrected, with a trial's margin.",
            charts=charts.bars("goodput, requests/s", bars),
            tables=[sections.settings_table({name: each.settings for name, each in compared.items()}, rows)],
        )
    ]


def _trials(result: TuneResult) -> list[Section]:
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
        tone: Tone = "good" if trial == result.proof else "" if trial.passed else "bad"
        rows.append(Row([*cells, settings(each.settings, varying)] if varying else cells, tone))
    header = ["#", "Requests/s", "Met", "Attainment", *map(latency_name, keys), "Verdict"]
    table = Table([*header, "Settings"] if varying else header, rows, (0, len(header) - 1, len(header)))
    shared = settings(every[0], [key for key in every[0] if key not in varying])
    return [
        Section(
            "Live trials",
            ["measured"],
            tables=[table],
            notes=[f"Every trial had {shared}."] if shared else [],
        )
    ]
