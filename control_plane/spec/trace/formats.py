"""Loads a file's rows into a table, from CSV, JSON, Parquet or an access log.

DuckDB reads only a copy that is made here: under a name of ours, so that the user's is never taken for a glob
or a URL, and with each line's number before it, so that an error can name the line.
"""

import glob
import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from control_plane.errors import BadInput, brief
from control_plane.spec.text import BINARY_FORMATS, GZIP, PARQUET, encoding_of
from control_plane.spec.trace import MAX_TRACE_BYTES, counted
from control_plane.spec.trace.columns import MAIN_ROLES, choose, find_header, title_notes
from control_plane.spec.trace.table import Table

MAX_LINE_BYTES = 16_000_000
KEEP_A_PART = "read a part of it with --from and --to, such as --to 1h for its first hour"
_BLOCK_BYTES = 1 << 20
_HEADER_WITHIN_LINES = 100
# Cells past a CSV's header that are looked at, to notice a row with too many.
_SPARE_CELLS = 4
# Deep enough for `response.body.usage.prompt_tokens`, in the output of OpenAI's batches.
_MAX_NESTING = 3
_MAX_LAYOUTS = 10_000
_COPY = f"""getvariable('copy'), auto_detect = false, header = false, null_padding = true, parallel = false,
    new_line = '\\n', nullstr = chr(1), max_line_size = {MAX_LINE_BYTES},
    buffer_size = {2 * MAX_LINE_BYTES}"""
_LINES = rf"""(from read_csv({_COPY}, delim = chr(31), quote = '', escape = '', strict_mode = false,
    columns = {{place: 'bigint', line: 'text'}}) where regexp_matches(line, '\S'))"""
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\x1e]+|(?:#|//).*)*+")
_REQUEST = r'\[(?P<time>\d[^\]]*)\] "(?P<method>[^ "]*) ?(?P<path>[^ "]*)[^"]*" (?P<status>\d+)'
# The default formats of nginx and of Envoy. Fields that a user or Istio has added are passed over.
_ACCESS_LOGS = (
    rf"^(?P<remote_addr>\S+) \S+ (?P<remote_user>.+?) {_REQUEST} (?P<bytes_sent>\S+)"
    r'(?: "[^"]*" "(?P<user_agent>[^"]*)")?',
    rf"^{_REQUEST} (?P<response_flags>\S+)(?:.*? (?P<bytes_received>\d+) (?P<bytes_sent>\d+) \S+ \S+"
    r' "[^"]*" "(?P<user_agent>[^"]*)" "[^"]*" "(?P<authority>[^"]*)" "(?P<upstream_host>[^"]*)")?',
)


@dataclass
class TraceFile:
    content: bytes | Path
    source: str
    max_bytes: int
    copy: Path

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content) as file:
            is_packed = file.read(2) == GZIP
            self.check_size(file.seek(0, io.SEEK_END))
            file.seek(0)
            yield gzip.GzipFile(fileobj=file) if is_packed else file

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            can_scan = isinstance(self.content, Path) and self.max_bytes == MAX_TRACE_BYTES
            fix = KEEP_A_PART if can_scan else "keep a part of it, such as the busiest day"
            limit_mb = self.max_bytes // 10**6
            raise BadInput(f"{self.source}: is larger than the limit of {limit_mb:,} MB; {fix}")

    def blocks(self) -> Iterator[str]:
        """The text, in blocks that end where a line does, unless the line is too long."""
        with self.opened() as file:
            encoding = encoding_of(file.read(_BLOCK_BYTES))
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, errors="replace")
            while block := text.read(_BLOCK_BYTES) + text.readline(MAX_LINE_BYTES):
                self.check_size(file.tell())
                block = block.replace("\ufeff", "")
                # The fence of a Markdown code block.
                yield re.sub(r"(?m)^[ \t]*```\w*[ \t]*$", "", block) if "```" in block else block

    def write_numbered(self, separator: str = "\x1f", skip: int = 0, last: str = "") -> int:
        """Leaves out the first `skip` lines, and adds `last`, whose number it returns."""
        number = 1
        with self.copy.open("w", encoding="utf-8") as copy:
            for block in self.blocks():
                lines = block.removesuffix("\n").split("\n")
                numbered = enumerate(lines, number)
                text = "".join([f"{n}{separator}{line}\n" for n, line in numbered if n > skip])
                # DuckDB allows one space before an opening quote, and no more.
                copy.write(re.sub(rf'(?<={re.escape(separator)})  +"', '"', text) if '  "' in text else text)
                number += len(lines)
            copy.write(f"{number}{separator}{last}\n")
        return number


def load_rows(file: TraceFile, table: Table) -> None:
    table.db.execute("set variable copy = ?", [glob.escape(str(file.copy))])
    with file.opened() as stream:
        start = stream.read(16)
    if start.startswith(PARQUET):
        return _load_parquet(file, table)
    for magic, kind in BINARY_FORMATS.items():
        if start.startswith(magic):
            raise BadInput(f"{file.source}: is {kind}; save it as CSV, JSON Lines or Parquet")
    head = next(file.blocks(), "")
    filled = ((number, line) for number, line in enumerate(head.split("\n"), 1) if line.strip())
    if not (first_lines := dict(islice(filled, _HEADER_WITHIN_LINES))):
        raise BadInput(f"{file.source}: is empty; a trace has a header, and then a row for each request")
    # DuckDB holds 2,048 rows at a time, which is much if they have whole prompts.
    if len(head) > 1000 * head.count("\n"):
        table.db.execute("set memory_limit = '4GB'")
    if re.match(_BETWEEN_RECORDS.pattern + r'(\{\s*["}]|\[\s*[{\]])', head):
        return _load_json(file, table, list(first_lines.values()))
    for pattern in map(re.compile, _ACCESS_LOGS):
        if any(pattern.match(line[:4096]) for line in first_lines.values()):
            return _load_access_log(file, table, pattern)
    return _load_csv(file, table, first_lines)


def _roles(table: Table, where: str) -> dict[str, list[int]]:
    return {role: [index] for role, index in choose(table.names, table.options, where).items()}


def _load_csv(file: TraceFile, table: Table, first_lines: dict[int, str]) -> None:
    header = find_header(first_lines, file.source, table.options)
    table.names, table.separator = header.names, header.separator
    roles = _roles(table, f"{file.source}: line {header.line}")
    main = [indexes[0] for role, indexes in roles.items() if role in MAIN_ROLES]
    table.notes += title_notes(first_lines, header, main, file.source)
    # The last line counts as blank, and its quotes show up any that is still open.
    last_line = file.write_numbered(header.separator, header.line, '"---"')
    width = max(index for index, name in enumerate(header.names) if name) + 1
    cells = [f"c{index}" for index in range(len(header.names) + _SPARE_CELLS)]
    scan = f"""{_COPY}, delim = {table.bind(header.separator)}, quote = '"', escape = '"',
        columns = {dict.fromkeys(["place", *cells], "text")}"""
    plain = r"regexp_replace(lower(tidy({})), '[^\pL\pN]', '', 'g')".format
    size, names = f"list_count([{', '.join(cells)}])", table.bind(header.names)
    # Nearly every row is full and has a number where one belongs, and needs no closer look.
    kind = rf"""case when c{main[0]} between '0' and ':' and c{width - 1} is not null and c{width} is null
            and not c0 ^@ '#' then 'request'
        when regexp_full_match(tidy(concat({", ".join(cells)})), '([:+]?[-=_]{{3}}[-=_:+\s]*)?') then 'blank'
        when ltrim(c0) ^@ '# ' or (ltrim(c0) ^@ '#' and {size} != {len(header.names)}) then 'comment'
        when {plain(cells[main[0]])} = {plain(f"{names}[{main[0] + 1}]")} then if(
            {plain(f"concat({', '.join(cells[:width])})")} = {plain(table.bind("".join(header.names)))},
            'repeated header', 'other table')
        when tidy(concat({", ".join(cells[width:])})) != '' then {size}::text
        when c{width - 1} is null then 'short row' else 'request' end"""
    # Under a column that is not read, nothing else would notice the label.
    is_total = "false" if 0 in main else r"regexp_full_match(c0, '(?i)\W*(grand )?totals?\W*')"
    table.load(f"read_csv({scan}, strict_mode = false)", cells, roles, kind=kind, is_total=is_total)
    if table.count() not in (last_line - header.line, table.max_rows):
        # Some row has several lines. If it is malformed too, a stray quote has swallowed the rows after it.
        table.query(f"select count(c0) from read_csv({scan}, store_rejects = true)")
        swallowing = r"""select regexp_extract(csv_line, '\d+')::bigint as start from reject_errors
            where error_type = 'UNQUOTED VALUE' and start + 1 not in (select place from cells) order by 1"""
        for (line,) in table.query(swallowing):
            raise BadInput(f"{file.source}: line {line}: a quote is opened and not closed; close it")
    _keep_requests(table, width)


def _keep_requests(table: Table, width: int) -> None:
    """A CSV row's `kind` says what it is, or how many cells it has if they are too many."""
    kinds = table.query("select kind, count(*), min(place) from cells group by 1 order by 3")
    for kind, count, line in kinds:
        if kind == "other table":
            raise BadInput(f"{table.source}: line {line} starts a table with other columns; keep one table")
        if kind.isdigit():
            fix = f"put quotes around a value that holds {table.separator!r}"
            raise BadInput(f"{table.source}: line {line} has {kind} cells under a header of {width}; {fix}")
        if kind == "short row":
            table.notes.append(f"took the last cells to be empty in {counted(count, kind)}, from line {line}")
        elif kind in ("comment", "repeated header"):
            table.notes.append(f"skipped {counted(count, kind)}")
    table.keep("kind in ('request', 'short row')")
    line, is_total = table.select("max(place), arg_max(is_total, place)")
    if is_total:
        raise BadInput(f"{table.source}: line {line} is a row of totals, which is not a request; remove it")


def _load_access_log(file: TraceFile, table: Table, pattern: re.Pattern[str]) -> None:
    file.write_numbered()
    table.names = list(pattern.groupindex)
    fields = f"regexp_extract(line, {table.bind(pattern.pattern)}, {table.names})"
    rows, cells = f"(select place, {fields} as log from {_LINES})", [f"log.{name}" for name in table.names]
    table.load(rows, cells, _roles(table, file.source), is_request="log.status != ''")
    # A container's log has the server's own messages between the requests.
    count, line = table.select("count(*), min(place)", "not is_request")
    if count:
        table.notes.append(f"skipped {counted(count, 'line')} with no request, from line {line}")
    table.keep("is_request")


def _load_parquet(file: TraceFile, table: Table) -> None:
    with file.opened() as stream, file.copy.open("wb") as copy:
        while block := stream.read(_BLOCK_BYTES):
            file.check_size(stream.tell())
            copy.write(block)
    flat = """select unnest(record, recursive := true, keep_parent_names := true)
        from (select struct_pack(*columns(*)) as record
            from read_parquet(getvariable('copy'), hive_partitioning = false))"""
    described = table.query(f"describe {flat}")
    table.names, table.place_unit = [column[0] for column in described], "row"
    roles = _roles(table, file.source)
    table.typed = {role for role, indexes in roles.items() if described[indexes[0]][1] != "VARCHAR"}
    cells = [f"c{index}" for index in range(len(described))]
    rows = f"(select *, row_number() over () as place from ({flat}) as flat({', '.join(cells)}))"
    table.load(rows, [f"{cell}::text" for cell in cells], roles)


def _load_json(file: TraceFile, table: Table, first_lines: list[str]) -> None:
    # The keys and types that records have, each with its first place. A line that is no object comes first.
    find_layouts = f"""select if(line ^@ '{{' and json_valid(line), json_structure(line), null) as layout,
        min(place) from {_LINES} group by layout order by layout is not null, 2 limit {_MAX_LAYOUTS}"""
    layouts = [(None, 1)]
    if len(first_lines) > 1 and all(re.fullmatch(r"\{.*\}\s*", line) for line in first_lines[:2]):
        file.write_numbered()
        layouts = table.query(find_layouts)
    if layouts[0][0] is None:
        _write_as_json_lines(file, table, layouts[0][1])
        layouts = table.query(find_layouts)
    # Records may differ in their keys, as those of two APIs in one log do.
    pointers: dict[str, str] = {}
    keys: dict[str, dict[str, None]] = {}
    passed_over, as_text = set(), set()
    for layout, place in layouts:
        fields = dict(_json_fields(json.loads(str(layout))))
        names, where = list(fields), f"{file.source}: {table.place_unit} {place}"
        chosen = {role: names[index] for role, index in choose(names, table.options, where).items()}
        pointers |= {name: pointer for name, (pointer, _) in fields.items()}
        passed_over |= fields.keys() - chosen.values()
        as_text |= {role for role, name in chosen.items() if fields[name][1] == "VARCHAR"}
        for role, name in chosen.items():
            keys.setdefault(role, {})[name] = None
    table.names, table.typed = list(pointers), keys.keys() - as_text
    paths = table.bind(list(pointers.values()))
    cells = [f"json_extract_string(line, {paths}[{index + 1}])" for index in range(len(pointers))]
    # A `time` counts only in the records that have no `timestamp`.
    ranked = {role: sorted(found, key=passed_over.__contains__) for role, found in keys.items()}
    table.load(_LINES, cells, {role: list(map(table.names.index, found)) for role, found in ranked.items()})


def _json_fields(layout: Any, name: str = "", pointer: str = "") -> Iterator[tuple[str, tuple[str, Any]]]:
    """Each field's dotted name, with its JSON pointer and its type."""
    for key, kind in layout.items() if isinstance(layout, dict) else ():
        child = f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"
        if isinstance(kind, dict) and pointer.count("/") < _MAX_NESTING:
            yield from _json_fields(kind, f"{name}{key}.", child)
        else:
            yield name + key, (child, kind)


def _write_as_json_lines(file: TraceFile, table: Table, odd_line: int) -> None:
    """For an array, and for records that are indented or have comments between them."""
    text = io.StringIO()
    for block in file.blocks():
        if text.tell() + text.write(block) > MAX_TRACE_BYTES:
            fix = f"past {MAX_TRACE_BYTES // 10**6} MB, only JSON Lines is read"
            raise BadInput(f"{file.source}: line {odd_line} is not a whole JSON object; {fix}")
    with file.copy.open("w", encoding="utf-8", errors="replace") as copy:
        for place, record in _json_records(text.getvalue(), table):
            if not isinstance(record, dict):
                where = f"{file.source}: {table.place_unit} {place}"
                raise BadInput(f"{where}: {brief(record)} is not a request; write one object each")
            copy.write(f"{place}\x1f{json.dumps(record, ensure_ascii=False)}\n")


def _json_records(text: str, table: Table) -> Iterator[tuple[int, Any]]:
    decode = json.JSONDecoder().raw_decode
    line, start, end, comments = 1, 0, 0, 0
    while between := _BETWEEN_RECORDS.match(text, end):
        comments += len(re.findall(r"(?:#|//).*", between[0]))
        if between.end() == len(text):
            break
        line += text.count("\n", start, between.end())
        is_first, start = not end, between.end()
        try:
            record, end = decode(text, start)
        except ValueError as error:
            # A later record that was cut short shows only on the next line, which is not the one to mend.
            where = f"{table.source}: line {getattr(error, 'lineno', line) if is_first else line}"
            cause = getattr(error, "msg", "a number has thousands of digits")
            raise BadInput(f"{where}: not valid JSON ({cause}); mend or remove it") from None
        if is_first and _BETWEEN_RECORDS.fullmatch(text, end):
            # The file is one array, or one object around an array, like `{"data": [...]}`.
            values = record.values() if isinstance(record, dict) and "usage" not in record else ()
            lists = [value for value in values if type(value) is list and value and type(value[0]) is dict]
            if isinstance(record, list) or len(lists) == 1:
                table.place_unit = "record"
                yield from enumerate(lists[0] if lists else record, 1)
                return
        yield line, record
    if comments:
        table.notes.append(f"skipped {counted(comments, 'comment')}")
