"""What a report is made of. Every string here is plain text, which the template escapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from control_plane.tuning.result import SweepResult, TuneResult

Source = Literal["measured", "simulated", "estimated", "proven"]
Tone = Literal["", "good", "bad"]


@dataclass(frozen=True)
class Figure:
    """One of the large numbers at the top."""

    label: str
    value: str
    detail: str
    source: Source


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    tone: Tone = ""


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Row]
    # The rest hold numbers.
    text_columns: Sequence[int] = (0,)


@dataclass(frozen=True)
class LegendEntry:
    name: str
    colour: str
    glyph: str


@dataclass(frozen=True)
class Chart:
    title: str
    # For Plotly.newPlot.
    figure: dict[str, object]
    height_px: int
    legend: Sequence[LegendEntry] = ()


@dataclass(frozen=True)
class Diff:
    title: str
    # Each line's kind ("added", "removed", "same" or "gap") and text.
    lines: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Section:
    title: str
    sources: Sequence[Source] = ()
    lead: str = ""
    facts: Sequence[tuple[str, str]] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    diffs: Sequence[Diff] = ()
    notes: Sequence[str] = ()
    # Two such sections share a row.
    half: bool = False

    @property
    def legend(self) -> list[LegendEntry]:
        """One for all its charts."""
        return list(dict.fromkeys(entry for chart in self.charts for entry in chart.legend))


@dataclass(frozen=True)
class Page:
    kind: str
    result: TuneResult | SweepResult
    answer: str
    tone: Tone
    figures: Sequence[Figure]
    settings: Sequence[tuple[str, str]]
    warnings: Sequence[str]
    sections: Sequence[Section]
    # What qualifies the answer, and the commands that act on it. Each has a label.
    facts: Sequence[tuple[str, str]] = ()
    commands: Sequence[tuple[str, str]] = ()
