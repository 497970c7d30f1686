"""Reads a trace. What is assumed goes into the notes, and what is in doubt is an error."""

import gzip
import re
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
from numpy.typing import NDArray

from control_plane.errors import BadInput, HeadwayError, brief
from control_plane.spec.trace import MAX_TOKENS, MAX_TRACE_BYTES, NO_COLUMN, TraceOptions, counted, flag
from control_plane.spec.trace.columns import MAIN_ROLES, listed, named_columns, no_known_columns
from control_plane.spec.trace.formats import KEEP_A_PART, MAX_LINE_BYTES, TraceFile, load_rows
from control_plane.spec.trace.replay import Blocks, Log, Trace
from control_plane.spec.trace.table import Table
from control_plane.spec.trace.times import arrivals_s, keep_window, read_moments

TRACE_FORMAT = 1
# What is held in memory, with room for the largest file that the gateway records.
MAX_TRACE_ROWS = 7_000_000
# A file of which only a part is kept may be far larger, since the rest goes through temporary files.
MAX_SCANNED_ROWS = 200_000_000
MAX_SCANNED_BYTES = 20_000_000_000
_SETTINGS = """set memory_limit = '512MB'; set threads = 1; set TimeZone = 'UTC';
    set enable_progress_bar = false; set autoinstall_known_extensions = false;
    set autoload_known_extensions = false"""
_HOLDS = {"time": "arrivals", "prompt": "prompt lengths", "output": "output lengths"}
# Each of these options would do nothing without one of its columns.
_NEEDS = {
    **dict.fromkeys(("rate_scale", "from", "to"), ("time",)),
    "length_scale": ("prompt", "output"),
    "max_prompt_tokens": ("prompt",),
    "max_output_tokens": ("output",),
}
# No file says its block size. Mooncake's and Bailian's come first, to win a tie.
_BLOCK_TOKENS = (512, 16, 32, 64, 128, 256, 1024, 2048, 4096, 8, 4, 2, 1)
_MIN_FITTING_SHARE = 0.9


def read_trace(content: bytes | Path, source: str, options: TraceOptions) -> Trace:
    # Bytes may come from a remote caller, who should not be able to fill the disk.
    scans = isinstance(content, Path) and bool(options.has_window or options.where)
    max_bytes = MAX_SCANNED_BYTES if scans else MAX_TRACE_BYTES
    # With room for an empty line after each row.
    max_rows = MAX_SCANNED_ROWS if scans else 2 * MAX_TRACE_ROWS + 2
    try:
        with TemporaryDirectory() as folder, duckdb.connect(config={"temp_directory": folder}) as db:
            table = Table(db.execute(_SETTINGS), source, options, max_rows)
            load_rows(TraceFile(content, source, max_bytes, Path(folder, "trace")), table)
            return _read(table)
    except RecursionError:
        raise BadInput(f"{source}: is nested too deeply; write one flat object a line") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise BadInput(f"{source}: is a gzip file that is damaged or cut short; copy it again") from None
    except OSError as error:
        raise HeadwayError(f"{source}: could not be copied ({error}); is there room in TMPDIR?") from None
    except duckdb.Error as error:
        if line := re.search(r"Original Line: (\d+)", str(error)):
            problem = f"is longer than {MAX_LINE_BYTES // 10**6} MB, or has a quote that is not closed"
            raise BadInput(f"{source}: line {line[1]} {problem}; correct or remove it") from None
        raise BadInput(f"{source}: cannot be read ({str(error).splitlines()[0][:300]})") from None


def _read(table: Table) -> Trace:
    source, options = table.source, table.options
    if table.query("select count(*) from cells")[0][0] == table.max_rows:
        limits = f"{MAX_TRACE_ROWS:,} rows, or of {MAX_SCANNED_ROWS:,} with a window"
        raise BadInput(f"{source}: has more than the limit of {limits}; {KEEP_A_PART}")
    if not (count := table.count()):
        raise BadInput(f"{source}: holds no requests; a trace has a row for each")
    _check_columns(table)
    if options.where:
        table.keep("wanted")
        if not (kept := table.count()):
            raise BadInput(f"{source}: --where {listed(options.where)} leaves none of its {count:,} rows")
        table.notes.append(f"--where kept {kept:,} of {counted(count, 'row')}")
    clock = read_moments(table) if "time" in table.columns else None
    if clock and options.has_window:
        keep_window(table, clock)
    if (count := table.count()) > MAX_TRACE_ROWS:
        fix = "narrow --from and --to" if options.has_window else KEEP_A_PART
        raise BadInput(f"{source}: has more than the limit of {MAX_TRACE_ROWS:,} rows to keep; {fix}")

    if "version" in table.columns:
        problem = f"is a newer format than {TRACE_FORMAT}, which this Headway reads; upgrade it"
        table.refuse("version", f"{table.counts('version')[1]} > {TRACE_FORMAT}", problem)
    # A provider's usage export has the usual names, but a row for each minute or day.
    if "requests" in table.columns:
        problem = "makes this row a summary; export a log that has one row for each request"
        table.refuse("requests", "requests not in ('1', '1.0')", problem)
    if "path" in table.columns:
        paths = table.query(f"select path, count(*) {table.rows} group by 1 order by 2 desc, 1 limit 4")
        if len(paths) > 1:
            commonest = ", ".join(f"{brief(path)} ({requests:,})" for path, requests in paths)
            table.notes.append(f"the commonest paths are {commonest}; --where can leave some out")
    prompts = _lengths(table, "prompt", options.max_prompt_tokens)
    outputs = _lengths(table, "output", options.max_output_tokens)
    lengths = [column for column in (prompts, outputs) if column is not None]
    if not clock and count > 3 and all(0 < column[-1] == column[:-1].sum() for column in lengths):
        role, row = "output" if prompts is None else "prompt", f"place = {table.select('max(place)')[0]}"
        table.refuse(role, row, "is the sum of the rows above it, and not a request; remove that row")
    at_s = arrivals_s(table, clock) if clock else None
    blocks = _blocks(table, prompts) if "blocks" in table.columns else None
    recorded, notes = bool(table.columns.keys() & {"version", "path"}), tuple(dict.fromkeys(table.notes))
    log = Log(source, options, at_s, prompts, outputs, *_models(table), recorded, notes, blocks)
    return Trace.from_log(log, np.arange(count))


def _check_columns(table: Table) -> None:
    if not table.columns.keys() & MAIN_ROLES:
        raise no_known_columns(table.source, table.names, table.options)
    named = named_columns(table.options)
    unused = [name for name in table.names if name and name not in table.columns.values()]
    for role in MAIN_ROLES:
        if role in table.columns:
            continue
        if named.get(role, NO_COLUMN) != NO_COLUMN:
            fix = f"give --{role}-column one of {listed([*unused, *table.columns.values()])}"
            raise BadInput(f"{table.source}: has no column {brief(named[role])}; {fix}")
        note = f"no {role} column was read, so {_HOLDS[role]} are the workload's"
        if unused and role not in named:
            note += f"; --{role}-column can name one of {listed(unused)}"
        table.notes.append(note)
    for option, roles in _NEEDS.items():
        if option in table.options.given and not table.columns.keys() & roles:
            raise BadInput(
                f"{table.source}: {flag(option)} needs a {roles[0]} column; name one with --{roles[0]}-column"
            )


def _lengths(table: Table, role: str, max_tokens: int | None) -> NDArray[np.float64] | None:
    if role not in table.columns:
        return None
    # An access log has requests without tokens, such as health checks.
    if "path" in table.columns:
        table.derive(**{role: f"if({role} in ('', '-'), '0', {role})"})
    _, value = table.counts(role)
    if not max_tokens:
        problem = f"comes to more than the limit of {MAX_TOKENS:,}; clip it with --max-{role}-tokens"
        table.refuse(role, f"{value} > {MAX_TOKENS / (table.options.length_scale or 1)}", problem)
    return table.array(value)


def _models(table: Table) -> tuple[NDArray[np.int64] | None, tuple[str, ...]]:
    """Names that differ only in letter case are one model, spelled as it first was."""
    if "model" not in table.columns:
        return None, ()
    first_seen: dict[str, tuple[int, str]] = {}
    cells = table.array("model")
    models = [first_seen.setdefault(name.casefold(), (len(first_seen), name))[0] for name in cells]
    return np.array(models, np.int64), tuple(name for _, name in first_seen.values())


def _blocks(table: Table, prompts: NDArray[np.float64] | None) -> Blocks | None:
    """`prompts` are the lengths as written."""
    if prompts is None:
        table.notes.append("hash_ids were not read, since the prompt lengths are not the trace's")
        return None
    if table.select("sum(strlen(blocks))")[0] > MAX_TRACE_BYTES:
        raise BadInput(f"{table.source}: has over {MAX_TRACE_BYTES // 10**6} MB of hash_ids; {KEEP_A_PART}")
    not_ids = r"^\[.*[\[{]|^\{|(^|[\[,]\s*)(true|false|null|-?\d+\.\d*[1-9]\d*)\s*([\],]|$)"
    problem = "holds what is not an id; write whole numbers, such as [0, 1, 2]"
    table.refuse("blocks", f"regexp_matches(blocks, '{not_ids}')", problem)
    written = r"""regexp_extract_all(blocks, '"[^"]*"|-?[\pL\pN_.]+')"""
    counts = table.array(f"len({written})")
    if not (has_ids := counts > 0).any():
        return None
    # A prompt's last block, which is not full, may have an id or not.
    fitting = {size: (np.abs(prompts / size - counts) < 1)[has_ids].mean() for size in _BLOCK_TOKENS}
    if fitting[tokens := max(fitting, key=fitting.__getitem__)] < _MIN_FITTING_SHARE:
        fix = "give each prompt an id for every block of one size, such as 512 or 16 tokens"
        table.notes.append(f"hash_ids were not read, so no prompts share a prefix: {fix}")
        return None
    table.notes.append(f"took each of the hash_ids to be a block of {tokens:,} tokens, as the lengths show")
    # An id may be a hash itself, in hexadecimal or of more than 63 bits.
    ids = table.db.execute(
        rf"""select coalesce(if(regexp_full_match(id, '-?\d{{1,19}}(\.0*)?'), try_cast(id as bigint), null),
            unhex(sha256(id)[:16])::bit::bigint) as number
        from (select replace(unnest({written}), '"', '') as id {table.rows})"""
    ).fetchnumpy()["number"]
    scaled = float(tokens * (table.options.length_scale or 1))
    return Blocks(np.asarray(ids), np.cumsum(counts) - counts, counts, scaled)
