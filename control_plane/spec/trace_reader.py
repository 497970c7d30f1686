"""Reads a trace file's bytes. What is assumed goes into the notes, and what is in doubt is an error."""

import numpy as np
from numpy.typing import NDArray

from control_plane.errors import BadInput, brief
from control_plane.spec.trace import Log, Trace
from control_plane.spec.trace_blocks import read_blocks
from control_plane.spec.trace_columns import MAIN_ROLES, Table, listed, named_columns
from control_plane.spec.trace_csv import read_csv
from control_plane.spec.trace_json import is_json, read_json
from control_plane.spec.trace_numbers import Counts, first_row, read_counts, tidy
from control_plane.spec.trace_options import MAX_TOKENS, MAX_TRACE_ROWS, NO_COLUMN, TraceOptions, flag
from control_plane.spec.trace_sniffing import trace_text
from control_plane.spec.trace_times import read_times

TRACE_FORMAT = 1
_HOLDS = {"time": "arrivals", "prompt": "prompt lengths", "output": "output lengths"}
# Each of these options would do nothing without one of its columns.
_NEEDS = {
    "rate_scale": ("time",),
    "length_scale": ("prompt", "output"),
    "max_prompt_tokens": ("prompt",),
    "max_output_tokens": ("output",),
}


def parse_trace(content: bytes, source: str, options: TraceOptions) -> Trace:
    table = _table(trace_text(content, source), source, options)
    recorded = _is_recorded(table)
    _refuse_summaries(table)
    _check_columns(table, options)
    prompts = _counts(table, "prompt", options, options.max_prompt_tokens)
    outputs = _counts(table, "output", options, options.max_output_tokens)
    counts = [each for each in (prompts, outputs) if each]
    at_s = None
    if "time" in table.columns:
        marks = {each.decimal_mark for each in counts} - {None}
        at_s = read_times(table, options, marks.pop() if len(marks) == 1 else None)
    elif len(table.places) > 3 and all(0 < each.values[-1] == each.values[:-1].sum() for each in counts):
        role = "prompt" if prompts else "output"
        raise table.refusal(role, -1, "is the sum of the rows above it, and not a request; remove that row")
    models, model_names = _models(table)
    blocks = read_blocks(table, prompts.values if prompts else None, options.length_scale or 1)
    log = Log(
        source,
        options,
        at_s,
        prompts.values if prompts else None,
        outputs.values if outputs else None,
        models,
        model_names,
        recorded,
        tuple(dict.fromkeys(table.notes)),
        blocks,
    )
    return Trace.from_log(log, np.arange(len(table.places)))


def _table(text: str, source: str, options: TraceOptions) -> Table:
    too_long = BadInput(
        f"{source}: has more than the limit of {MAX_TRACE_ROWS:,} rows; keep a part, such as the busiest day"
    )
    if not text or text.isspace():
        raise BadInput(f"{source}: is empty; a trace has a header, and then a row for each request")
    # With room for an empty line after each row.
    if text.count("\n") > 2 * MAX_TRACE_ROWS:
        raise too_long
    table = (read_json if is_json(text) else read_csv)(text, source, options)
    if len(table.places) > MAX_TRACE_ROWS:
        raise too_long
    if not table.places:
        raise BadInput(f"{source}: holds no requests; a trace has a row for each")
    return table


def _is_recorded(table: Table) -> bool:
    if "version" not in table.columns:
        return False
    versions = read_counts(table, "version", None).values
    if (row := first_row(versions > TRACE_FORMAT)) is not None:
        raise table.refusal(
            "version", row, f"is a newer format than {TRACE_FORMAT}, which this Headway reads; upgrade it"
        )
    return True


def _refuse_summaries(table: Table) -> None:
    """A provider's usage export has the usual names, but a row for each minute or day."""
    for row, cell in enumerate(table.columns["requests"].cells if "requests" in table.columns else ()):
        if tidy(cell) not in ("1", "1.0"):
            raise table.refusal(
                "requests", row, "makes this row a summary; export a log that has one row for each request"
            )


def _check_columns(table: Table, options: TraceOptions) -> None:
    named = named_columns(options)
    for role in MAIN_ROLES:
        if role in table.columns:
            continue
        if named.get(role, NO_COLUMN) != NO_COLUMN:
            names = [*table.unused, *(column.name for column in table.columns.values())]
            raise BadInput(
                f"{table.source}: has no column {brief(named[role])}; "
                f"give --{role}-column one of {listed(names)}"
            )
        note = f"no {role} column was read, so {_HOLDS[role]} are the workload's"
        if table.unused and role not in named:
            note += f"; --{role}-column can name one of {listed(table.unused)}"
        table.notes.append(note)
    for option, roles in _NEEDS.items():
        if option in options.given and not table.columns.keys() & roles:
            raise BadInput(
                f"{table.source}: {flag(option)} needs a {roles[0]} column; name one with --{roles[0]}-column"
            )


def _counts(table: Table, role: str, options: TraceOptions, most: int | None) -> Counts | None:
    if role not in table.columns:
        return None
    counts = read_counts(table, role, options.decimal_mark)
    if not most and (row := first_row(counts.values > MAX_TOKENS / (options.length_scale or 1))) is not None:
        raise table.refusal(
            role, row, f"comes to more than the limit of {MAX_TOKENS:,}; clip it with --max-{role}-tokens"
        )
    return counts


def _models(table: Table) -> tuple[NDArray[np.int64] | None, tuple[str, ...]]:
    if "model" not in table.columns:
        return None, ()
    indexes: dict[str, int] = {}
    models = [indexes.setdefault(tidy(cell), len(indexes)) for cell in table.columns["model"].cells]
    return np.array(models, np.int64), tuple(indexes)
