"""The sections of a tune's report that set the chosen config against others."""

from control_plane.report import answer, charts, sections
from control_plane.report.blocks import Row, Section
from control_plane.report.charts import Axis, Point, Series
from control_plane.report.formats import CANNOT_MEET, amount, counted, duration, rate, ratio, settings
from control_plane.tuning.result import Candidate, Described, TuneResult

_COLOURS = {answer.CHOSEN: charts.BLUE, answer.PREVIOUS: charts.AMBER, answer.NO_BATCHING: charts.GREY}


def colour_of(comparison: str) -> str:
    return _COLOURS.get(comparison, charts.PURPLE)


def frontier_section(result: TuneResult) -> list[Section]:
    def point(each: Candidate) -> Point:
        goodput_rps = answer.goodput_rps_of(result, each.settings, each.goodput_rps)
        reading = f"{answer.carried(goodput_rps)}, median {duration(each.typical_ms)}"
        return Point(each.typical_ms, goodput_rps, [reading, settings(each.settings)])

    def having(wanted: Described | None) -> list[Point]:
        return [point(each) for each in result.candidates if each.settings == wanted]

    points, previous = list(map(point, result.candidates)), result.comparisons.get(answer.PREVIOUS)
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
    notes = _disagreement(result, [each.y or 0 for each in points])
    section = Section("The frontier of candidates", ["simulated"], lead, charts=drawn, notes=notes)
    return [section] if drawn else []


def comparisons_section(result: TuneResult) -> list[Section]:
    if not (goodputs := answer.goodputs_rps(result)):
        return []
    captions = {name: amount(each) if each else CANNOT_MEET for name, each in goodputs.items()}
    bars = [(name, each, captions[name], colour_of(name)) for name, each in goodputs.items()]
    rows = [Row(["Goodput, requests/s", *captions.values()], "good")]
    lead = "Each is by the simulator."
    if proof := result.proof:
        rows.append(Row(["Chosen over this", *(ratio(proof.rate_rps, each) for each in goodputs.values())]))
        lead = (
            "The chosen config has the goodput. The others are by the simulator that the live trials "
            "calibrated, with the same margin."
        )
    columns = {name: each.settings for name, each in result.comparisons.items()}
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
    if any(each > result.proof.rate_rps for each in shown_rps):
        return ["A config that is simulated above the goodput was not shown to beat the chosen one live."]
    return []
