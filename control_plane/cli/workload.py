"""`headway workload`, and the trace options that every command with a workload takes."""

from pathlib import Path
from typing import Annotated, Any

import typer

from control_plane.cli.common import JsonOption, print_json, with_groups
from control_plane.errors import BadInput, brief
from control_plane.spec.trace import OPTION_KEYS, TraceOptions, flag
from control_plane.spec.units import format_duration
from control_plane.spec.workload import Sampling, SharedPrefix, Workload, load_workload

_MODELS_SHOWN = 8


def _option(metavar: str, meaning: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=meaning)


def trace_options(
    time_column: Annotated[str | None, _option("NAME", "The trace's column of times, or 'none'.")] = None,
    prompt_column: Annotated[str | None, _option("NAME", "Its column of prompt lengths, or 'none'.")] = None,
    output_column: Annotated[str | None, _option("NAME", "Its column of output lengths, or 'none'.")] = None,
    time_unit: Annotated[
        str | None, _option("s|ms|us|ns|d", "The unit of the trace's times; d for a spreadsheet's days.")
    ] = None,
    date_order: Annotated[str | None, _option("dmy|mdy|ymd", "How to read a date like 01/02/2024.")] = None,
    decimal_mark: Annotated[str | None, _option("point|comma", "How to read a number like 1,234.")] = None,
    where: Annotated[
        list[str] | None,
        _option("COLUMN=VALUE", "Keeps the trace's rows with this value; != leaves them out. Repeatable."),
    ] = None,
    start: Annotated[
        str | None,
        _option("TIME", "Reads the trace from 2024-05-12T09:00, 09:00, or 90m after its start.", "--from"),
    ] = None,
    end: Annotated[str | None, _option("TIME", "Reads the trace until just before this.", "--to")] = None,
    rate_scale: Annotated[float | None, _option("X", "Multiplies the trace's rate; bursts stay.")] = None,
    length_scale: Annotated[float | None, _option("X", "Multiplies its prompt and output lengths.")] = None,
    max_prompt_tokens: Annotated[int | None, _option("N", "Clips its prompts, after scaling.")] = None,
    max_output_tokens: Annotated[int | None, _option("N", "Clips its outputs, after scaling.")] = None,
) -> TraceOptions:
    values = dict(locals())
    keys = dict(zip(TraceOptions.model_fields, OPTION_KEYS, strict=True))
    options = {keys[name]: value for name, value in values.items() if value is not None}
    for key, value in options.items():
        try:
            TraceOptions.from_mapping({key: value}, flag(key))
        except BadInput as error:
            raise BadInput(str(error).replace(f" {key}:", "", 1)) from None
    return TraceOptions.model_validate(options)


def chosen_workload(path: Path | None, trace: TraceOptions) -> Workload:
    if path is None and trace != TraceOptions():
        raise BadInput("the options of a trace need one: give it with --workload")
    return load_workload(path, trace) if path else Workload()


@with_groups(options=trace_options)
def workload(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A description, or a trace: CSV, JSON, Parquet or a log.")
    ],
    model: Annotated[
        str | None, typer.Option(metavar="M", help="Only this model's requests, if the trace names models.")
    ] = None,
    as_json: JsonOption = False,
    *,
    options: TraceOptions,
) -> None:
    """Show what a workload description or a trace holds."""
    whole = load_workload(file, options)
    facts = _facts(whole.for_model(model) if model else whole)
    if model and whole.replay and whole.replay.model_index(model) is None:
        facts["notes"].append(f"no request is marked for {brief(model)}, so it gets them all")
    if as_json:
        print_json(**facts)
    else:
        print("\n".join(f"{label:<10}{text}" for label, text in _lines(facts)))


def _facts(traffic: Workload) -> dict[str, Any]:
    from control_plane.spec.trace.replay import median_and_p95

    trace = traffic.replay
    facts: dict[str, Any] = {
        "requests": trace and len(trace),
        "duration_s": trace and trace.duration_s,
        "arrivals": "trace" if trace and trace.at_s is not None else traffic.arrivals,
        "rate_rps": trace and trace.rate_rps,
        "burstiness": trace and trace.burstiness,
        "peak_factor": trace.peak_factor if trace and trace.rate_rps else None,
    }
    for key in ("prompt_tokens", "output_tokens"):
        lengths, column = getattr(traffic, key), getattr(trace, key, None)
        spread = (lengths.median, lengths.p95) if column is None else median_and_p95(column)
        facts[f"{key}_p50"], facts[f"{key}_p95"] = (int(n) if n == int(n) else n for n in spread)
        facts[f"{key}_max"] = None if column is None else int(column.max())
    return facts | {
        "shapes": traffic.shapes,
        "audio_length_s": traffic.audio_length if "audio_length" in traffic.model_fields_set else None,
        "shared_prefix": traffic.shared_prefix and traffic.shared_prefix.model_dump(),
        "sampling": traffic.sampling.given,
        "models": trace.models if trace else {},
        "notes": list(trace.notes) if trace else [],
    }


def _lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    lines = []
    if facts["requests"]:
        span = "" if facts["duration_s"] is None else f" over {format_duration(facts['duration_s'])}"
        lines.append(("requests", f"{facts['requests']:,}{span}"))
    if rate_rps := facts["rate_rps"]:
        peak = f", and {facts['peak_factor']:.2f} times that in the busiest 5 minutes"
        rate = f"{rate_rps:,.0f}" if rate_rps >= 100 else f"{rate_rps:.3g}"
        lines.append(("rate", f"{rate} a second{peak if facts['peak_factor'] > 1 else ''}"))
        lines.append(("bursts", f"the gaps vary {facts['burstiness']:.2f} times as much as Poisson ones"))
    else:
        lines.append(("arrivals", "all at once" if facts["arrivals"] == "trace" else facts["arrivals"]))
    for kind in ("prompt", "output"):
        median, p95, max_tokens = (facts[f"{kind}_tokens_{figure}"] for figure in ("p50", "p95", "max"))
        longest = f", longest {max_tokens:,}" if max_tokens else ""
        lines.append((f"{kind}s", f"median {median:,} tokens, p95 {p95:,.0f}{longest}"))
    if facts["shared_prefix"]:
        lines.append(("prefix", str(SharedPrefix(**facts["shared_prefix"]))))
    if facts["sampling"]:
        lines.append(("sampling", str(Sampling(**facts["sampling"]))))
    lines += [("shape", f"{brief(name)}: {list(shape)}") for name, shape in facts["shapes"].items()]
    if facts["audio_length_s"]:
        lines.append(("audio", format_duration(facts["audio_length_s"])))
    busiest = sorted(facts["models"].items(), key=lambda model: -model[1])
    lines += [("model", f"{brief(name)}: {count:,}") for name, count in busiest[:_MODELS_SHOWN]]
    if len(busiest) > _MODELS_SHOWN:
        lines.append(("model", f"and {len(busiest) - _MODELS_SHOWN:,} more"))
    return lines + [("note", note) for note in facts["notes"]]
