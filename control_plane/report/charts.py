"""Plotly figures. They are plain data, which spares the import of plotly's validators."""

import html
import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from control_plane.report.blocks import Chart, LegendEntry
from control_plane.report.formats import duration, known

BLUE, AMBER, PURPLE, GREY, PALE = "#2563eb", "#d97706", "#9333ea", "#64748b", "#b6c2d2"
GREEN, RED, INK = "#15803d", "#dc2626", "#0f172a"
PALETTE = (BLUE, AMBER, PURPLE, "#0891b2", "#db2777", "#65a30d", "#92400e", "#4338ca")
_GRID = "#e9edf3"
_FONT = "-apple-system, BlinkMacSystemFont, 'Segoe UI', Roboto, 'Liberation Sans', Arial, sans-serif"

Mark = Literal["line", "dashed", "joined", "joined dashed", "dot", "faint", "cross", "star"]
# The legend's glyph, then Plotly's dash, symbol and size.
_MARKS: dict[Mark, tuple[str, str | None, str | None, int]] = {
    "line": ("line", "solid", None, 0),
    "dashed": ("dashed", "dash", None, 0),
    "joined": ("line", "solid", "circle", 8),
    "joined dashed": ("dashed", "dot", "diamond", 8),
    "dot": ("dot", None, "circle", 10),
    "faint": ("dot", None, "circle", 7),
    "cross": ("cross", None, "x", 10),
    "star": ("star", None, "star", 18),
}


@dataclass(frozen=True)
class Point:
    x: float | None
    y: float | None
    hover: Sequence[str] = ()


@dataclass(frozen=True)
class Series:
    name: str  # empty to stay out of the legend
    colour: str
    mark: Mark
    points: Sequence[Point]


@dataclass(frozen=True)
class Axis:
    """Times, in milliseconds, lie on a log scale; anything else lies on a linear one from zero."""

    title: str
    is_time: bool = False
    # Larger values are off the chart.
    top: float = math.inf

    def shows(self, value: float | None) -> bool:
        return known(value) and (value > 0 or not self.is_time)

    def span(self, values: Iterable[float | None]) -> tuple[float, float]:
        shown = [min(value, self.top) for value in values if value is not None]
        if self.is_time:
            return min(shown) / 1.5, max(shown) * 1.5
        top = max(shown) or 1
        return -0.02 * top, 1.07 * top

    def layout(self, low: float, high: float) -> dict[str, object]:
        if not self.is_time:
            return {**_axis(self.title), "range": [low, high], "separatethousands": True}
        low_power, high_power = math.log10(low), math.log10(high)
        decades = high_power - low_power
        steps = (1, 1.5, 2, 3, 5, 7) if decades < 1 else (1, 2, 5) if decades < 3 else (1,)
        ticks = [
            step * 10.0**power
            for power in range(math.floor(low_power), math.ceil(high_power))
            for step in steps
        ]
        return {
            **_axis(f"{self.title} (log scale)"),
            "type": "log",
            "range": [low_power, high_power],
            "tickvals": ticks,
            "ticktext": [duration(tick) for tick in ticks],
        }


def scatter(
    title: str,
    x: Axis,
    y: Axis,
    every: Sequence[Series],
    *,
    limit_ms: float | None = None,
    diagonal: bool = False,
    band: tuple[float, float] | None = None,
) -> list[Chart]:
    """One chart, or none with nothing to draw. Later series lie on top. `band` shades a span of x."""
    drawn = [
        replace(series, points=points)
        for series in every
        if (points := [point for point in series.points if x.shows(point.x) and y.shows(point.y)])
    ]
    if not drawn:
        return []
    xs = [point.x for series in drawn for point in series.points]
    xs += [float(edge) for edge in band or () if known(edge)]
    ys = [point.y for series in drawn for point in series.points]
    x_span, y_span = x.span(xs + ys if diagonal else xs), y.span(xs + ys if diagonal else [*ys, limit_ms])
    if diagonal:
        drawn.insert(0, Series("exact prediction", PALE, "dashed", [Point(edge, edge) for edge in x_span]))
    layout = {**_LAYOUT, "xaxis": x.layout(*x_span), "yaxis": y.layout(*y_span)}
    if band and known(band[0]):
        span = {"x0": float(band[0]), "x1": float(band[1]) if known(band[1]) else x_span[1]}
        shade = {"type": "rect", "layer": "below", "fillcolor": GREEN, "opacity": 0.14, "line": {"width": 0}}
        layout["shapes"] = [{**shade, **span, "yref": "paper", "y0": 0, "y1": 1}]
    if limit_ms:
        drawn.insert(0, Series("SLA", RED, "dashed", [Point(edge, limit_ms) for edge in x_span]))
        label = {"text": f"SLA {duration(limit_ms)}", "font": {"color": RED}, "showarrow": False}
        place = {
            "xref": "paper",
            "x": 0.01,
            "xanchor": "left",
            "y": math.log10(limit_ms),
            "yanchor": "bottom",
        }
        layout["annotations"] = [label | place]
    legend = [
        LegendEntry(series.name, series.colour, _MARKS[series.mark][0]) for series in drawn if series.name
    ]
    return [Chart(title, {"data": list(map(_trace, drawn)), "layout": layout}, 360, legend)]


def bars(axis_title: str, rows: Sequence[tuple[str, float, str, str]]) -> list[Chart]:
    """A horizontal bar for each row, which is a label, a length, its caption and a colour."""
    rows = [row for row in rows if known(row[1])]
    if not rows:
        return []
    labels, lengths, captions, colours = zip(*rows, strict=True)
    # By position, since Plotly would merge equal labels, and read "8" as a number.
    places = list(range(len(rows)))
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": list(map(float, lengths)),
        "y": places,
        "text": [_text([caption]) for caption in captions],
        "textposition": "outside",
        "cliponaxis": False,
        "marker": {"color": colours},
        "hoverinfo": "skip",
    }
    wrapped = [_text([label], width=24) for label in labels]
    ticks = {"tickvals": places, "ticktext": wrapped, "showgrid": False}
    layout = {
        **_LAYOUT,
        "xaxis": {**_axis(axis_title), "range": [0, 1.45 * (max(lengths) or 1)], "fixedrange": True},
        "yaxis": {**_axis(""), **ticks, "autorange": "reversed", "fixedrange": True},
        "bargap": 0.35,
    }
    return [Chart("", {"data": [trace], "layout": layout}, 70 + 44 * max(len(rows), 2))]


def histogram(x_title: str, y_title: str, counts: dict[int, int]) -> list[Chart]:
    if not (total := sum(counts.values())):
        return []
    trace = {
        "type": "bar",
        "x": list(map(int, counts)),
        "y": [float(count / total) for count in counts.values()],
        "width": 0.8,
        "hovertext": [f"{count:,} of size {size}" for size, count in counts.items()],
        "hoverinfo": "text",
        "marker": {"color": BLUE},
    }
    top = max(8, *map(int, counts))
    sizes = {
        "range": [min(1, *map(int, counts)) - 0.6, top + 0.6],
        "dtick": math.ceil(top / 12),
        "showgrid": False,
    }
    layout = {
        **_LAYOUT,
        "xaxis": {**_axis(x_title), **sizes, "tickangle": 0},
        "yaxis": {**_axis(y_title), "tickformat": ".0%"},
    }
    return [Chart("", {"data": [trace], "layout": layout}, 250)]


def frontier(points: Sequence[Point]) -> list[Point]:
    """Those that no other beats with both a lower x and a higher y."""
    best: list[Point] = []
    usable = [point for point in points if known(point.x) and known(point.y)]
    for point in sorted(usable, key=lambda point: (point.x, -(point.y or 0))):
        if (point.y or 0) > ((best[-1].y or 0) if best else 0):
            best.append(point)
    return best


_LAYOUT: dict[str, object] = {
    "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
    "font": {"family": _FONT, "size": 12, "color": "#475569"},
    "showlegend": False,
    "hovermode": "closest",
    "hoverlabel": {"align": "left", "bgcolor": "white", "font": {"family": _FONT, "color": INK}},
}


def _axis(title: str) -> dict[str, object]:
    return {
        "title": {"text": _text([title]), "standoff": 10},
        "gridcolor": _GRID,
        "zeroline": False,
        "automargin": True,
        "ticklabelstandoff": 6,
    }


def _trace(series: Series) -> dict[str, object]:
    _, dash, symbol, size = _MARKS[series.mark]
    return {
        "type": "scatter",
        "mode": "lines+markers" if dash and symbol else "lines" if dash else "markers",
        "x": [float(point.x or 0) for point in series.points],
        "y": [float(point.y or 0) for point in series.points],
        # Not a hover template, which would expand a name such as %{x}.
        "hovertext": [_text(point.hover) for point in series.points],
        "hoverinfo": "text" if any(point.hover for point in series.points) else "skip",
        "line": {"color": series.colour, "dash": dash or "solid", "width": 2},
        "marker": {
            "color": series.colour,
            "symbol": symbol or "circle",
            "size": size,
            "line": {"color": "white", "width": 1},
        },
    }


def _text(lines: Sequence[str], width: int = 60) -> str:
    """Plotly reads tags and links in any label. It does not decode &quot;, so quotes stay as they are."""
    return "<br>".join(
        html.escape(part, quote=False) for line in lines for part in textwrap.wrap(line, width, max_lines=4)
    )
