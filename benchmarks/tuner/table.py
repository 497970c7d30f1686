"""Sets each model's tunes beside its truth. A stage that has not run leaves its cells empty."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.rig import Row
from benchmarks.tuner import loadgen, truth, tunes
from benchmarks.tuner.models import Case


def row(case: Case, truth_output: Path, output: Path, seeds: Sequence[int]) -> Row:
    best, shipped = (truth.figures(case, truth_output, kind) for kind in truth.KINDS)
    results = tunes.kept(case, output, seeds)
    found: Row = {"model": case.name, "target_ms": case.target_ms}
    if best and shipped:
        found |= against_truth(results, best, shipped)
    if results:
        found |= among_themselves(results)
    boldest = tunes.boldest(results)
    if boldest and (checked := loadgen.kept(tunes.tune_folder(case, output, boldest["seed"]))):
        found |= {key: checked[key] for key in ("promised_rps", "queries", "p99_ms", "within_target")}
    return found


def against_truth(results: Sequence[Row], best: Row, shipped: Row) -> Row:
    # Where the two live figures are the wrong way round, the shipped config is the best one known.
    best = max(best, shipped, key=lambda entry: entry["goodput_rps"])
    truth_rps, (truth_low, truth_high) = best["goodput_rps"], best["interval_rps"]
    found = {
        "truth_rps": truth_rps,
        "truth_interval_rps": best["interval_rps"],
        "shipped_rps": shipped["goodput_rps"],
        "shipped_interval_rps": shipped["interval_rps"],
    }
    if not results:
        return found
    lowest_rps = min(result["goodput_rps"] for result in results)
    intervals = [result["goodput_interval_rps"] for result in results if result["goodput_interval_rps"]]
    return found | {
        "lowest_share": lowest_rps / truth_rps,
        "lowest_over_shipped": lowest_rps / shipped["goodput_rps"],
        "intervals_covering": sum(low <= truth_rps <= high for low, high in intervals),
        # The truth is itself a measurement.
        "intervals_overlapping": sum(low <= truth_high and truth_low <= high for low, high in intervals),
    }


def among_themselves(results: Sequence[Row]) -> Row:
    rates = [result["goodput_rps"] for result in results]
    evidence = ("failed" if result["exit_status"] else result["evidence"] or "unstated" for result in results)
    return {
        "goodputs_rps": [round(rate, 1) for rate in rates],
        "spread": (max(rates) - min(rates)) / median(rates) if median(rates) else 1.0,
        "evidence": dict(Counter(evidence)),
        "most_seconds": max(result["seconds"] for result in results),
    }


def _with_interval(rate_rps: float, interval_rps: Sequence[float]) -> str:
    return f"{rate_rps:.1f} ({interval_rps[0]:.1f} to {interval_rps[1]:.1f})"


# By heading: the key that a cell needs, and its text.
_COLUMNS: dict[str, tuple[str, Callable[[Row], str]]] = {
    "Model": ("model", lambda r: f"`{r['model']}`"),
    "Truth, a second": ("truth_rps", lambda r: _with_interval(r["truth_rps"], r["truth_interval_rps"])),
    "Shipped config": ("shipped_rps", lambda r: _with_interval(r["shipped_rps"], r["shipped_interval_rps"])),
    "Tunes": ("goodputs_rps", lambda r: ", ".join(f"{rate_rps:.1f}" for rate_rps in r["goodputs_rps"])),
    "Lowest, of the truth": ("lowest_share", lambda r: f"{r['lowest_share']:.3f}"),
    "Of the shipped": ("lowest_over_shipped", lambda r: f"{r['lowest_over_shipped']:.3f}"),
    "Spread": ("spread", lambda r: f"{r['spread']:.1%}"),
    "Evidence": ("evidence", lambda r: ", ".join(f"{n} {name}" for name, n in r["evidence"].items())),
    "Intervals that cover the truth (overlap its own)": (
        "intervals_covering",
        lambda r: f"{r['intervals_covering']} ({r['intervals_overlapping']}) of {len(r['goodputs_rps'])}",
    ),
    "LoadGen's p99 at the highest promise": (
        "p99_ms",
        lambda r: f"{r['p99_ms']:.0f} ms, {'within' if r['within_target'] else 'PAST'} {r['target_ms']}",
    ),
}


def markdown(rows: Sequence[Row]) -> str:
    cells = ([text(row) if key in row else "" for key, text in _COLUMNS.values()] for row in rows)
    return "".join(f"| {' | '.join(line)} |\n" for line in (_COLUMNS, ["---"] * len(_COLUMNS), *cells))
