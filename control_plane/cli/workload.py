"""`headway workload`, and the trace options that every command with a workload takes."""

from pathlib import Path
from typing import Annotated, Any

import typer

from control_plane.cli.common import JsonOption, print_json, with_groups
from control_plane.errors import BadInput, brief
from control_plane.spec.trace_options import TraceOptions, flag
from control_plane.spec.units import format_duration
from control_plane.spec.workload import Sampling, SharedPrefix, Workload, load_workload

_MODELS_SHOWN = 8

TimeColumnOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The trace's column of arrival times, or 'none'.")
]
PromptColumnOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The trace's column of prompt lengths, or 'none'.")
]
OutputColumnOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The trace's column of output lengths, or 'none'.")
]
TimeUnitOption = Annotated[
    str | None,
    typer.Option(metavar="s|ms|us|ns|d", help="The unit of the trace's times; d for a spreadsheet's days."),
]
DateOrderOption = Annotated[
    str | None, typer.Option(metavar="dmy|mdy|ymd", help="How to read a date like 01/02/2024 in the trace.")
]
DecimalMarkOption = Annotated[
    str | None, typer.Option(metavar="point|comma", help="How to read a number like 1,234 in the trace.")
]
RateScaleOption = Annotated[
    float | None, typer.Option(metavar="X", help="Multiplies the trace's rate, and keeps its bursts.")
]
LengthScaleOption = Annotated[
    float | None, typer.Option(metavar="X", help="Multiplies the trace's prompt and output lengths.")
]
MaxPromptTokensOption = Annotated[
    int | None, typer.Option(metavar="N", help="Clips the trace's prompt lengths, after scaling.")
]
MaxOutputTokensOption = Annotated[
    int | None, typer.Option(metavar="N", help="Clips the trace's output lengths, after scaling.")
]


def trace_options(
    time_column: TimeColumnOption = None,
    prompt_column: PromptColumnOption = None,
    output_column: OutputColumnOption = None,
    time_unit: TimeUnitOption = None,
    date_order: DateOrderOption = None,
    decimal_mark: DecimalMarkOption = None,
    rate_scale: RateScaleOption = None,
    length_scale: LengthScaleOption = None,
    max_prompt_tokens: MaxPromptTokensOption = None,
    max_output_tokens: MaxOutputTokensOption = None,
) -> TraceOptions:
    options = dict(locals())
    for name, value in options.items():
        try:
            TraceOptions.from_mapping({name: value}, flag(name))
        except BadInput as error:
            raise BadInput(str(error).replace(f" {name}:", "", 1)) from None
    return TraceOptions.model_validate(options)


def chosen_workload(path: Path | None, trace: TraceOptions) -> Workload:
    if path is None and trace != TraceOptions():
        raise BadInput("the options of a trace need one: give it with --workload")
    return load_workload(path, trace) if path else Workload()


@with_groups(options=trace_options)
def workload(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A description, or a CSV or JSON Lines trace.")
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
    if model and whole.replay and model not in whole.replay.models:
        facts["notes"].append(f"no request is marked for {brief(model)}, so it gets them all")
    if as_json:
        print_json(**facts)
    else:
        print("\n".join(f"{label:<10}{text}" for label, text in _lines(facts)))


def _facts(traffic: Workload) -> dict[str, Any]:
    from control_plane.spec.trace import median_and_p95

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
        median, p95, most = (facts[f"{kind}_tokens_{figure}"] for figure in ("p50", "p95", "max"))
        longest = f", longest {most:,}" if most else ""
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
