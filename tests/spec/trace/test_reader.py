import gzip
import json
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from control_plane.errors import BadInput
from control_plane.spec.trace import TraceOptions, reader
from control_plane.spec.workload import parse_workload

AT_S = [0, 1.5, 2.25, 62]
PROMPTS = [374, 1396, 12, 2000]
OUTPUTS = [44, 109, 7, 16]
# The rows cross midnight.
MOMENTS = [datetime(2023, 11, 16, 23, 59, 58, tzinfo=UTC) + timedelta(seconds=at_s) for at_s in AT_S]
HEADER = "timestamp,prompt_tokens,output_tokens"


def table(times=AT_S, header=HEADER, prompts=PROMPTS, separator=","):
    rows = [header.split(","), *zip(times, prompts, OUTPUTS, strict=True)]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def spelled(form):
    return [moment.strftime(form) for moment in MOMENTS]


def records(make):
    return [make(*row) for row in zip(AT_S, PROMPTS, OUTPUTS, strict=True)]


def json_lines(make):
    return "".join(json.dumps(record) + "\n" for record in records(make))


def mooncake(at_s, prompt, output):
    return {"timestamp": int(at_s * 1000), "input_length": prompt, "output_length": output, "hash_ids": [1]}


def openai(at_s, prompt, output):
    # Chat completions and responses, in one log.
    names = ("prompt_tokens", "completion_tokens") if prompt > 1000 else ("input_tokens", "output_tokens")
    usage = dict(zip(names, (prompt, output), strict=True)) | {"total_tokens": 9, "details": {"cached": 0}}
    return {"created": 1_700_000_000 + at_s, "choices": [{"index": 0}], "usage": usage}


def read(content, name="trace", **options):
    content = content.encode() if isinstance(content, str) else content
    return parse_workload(content, name, TraceOptions(**options)).replay


def columns(trace):
    return [
        None if column is None else column.tolist()
        for column in (trace.at_s, trace.prompt_tokens, trace.output_tokens)
    ]


CLEAN = table(spelled("%Y-%m-%d %H:%M:%S.%f0"), "TIMESTAMP,ContextTokens,GeneratedTokens")
LINES = CLEAN.splitlines(keepends=True)
SAME = {
    "azure": CLEAN,
    "burstgpt": table(header="Timestamp,Request tokens,Response tokens"),
    "vidur": table(header="arrived_at,num_prefill_tokens,num_decode_tokens"),
    "mooncake": json_lines(mooncake),
    "openai": json_lines(openai),
    "json array": json.dumps(records(mooncake), indent=2),
    "json list in an object": json.dumps({"object": "list", "data": records(openai)}),
    "json over several lines": "\n\n".join(json.dumps(row, indent=1) for row in records(mooncake)),
    "json numbers as text": json_lines(lambda at, p, o: {"TS": str(at), "Tokens In": str(p), "tokensOut": o}),
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in (";", "\t", "|", ", ")},
    "sep line": "sep=^\n" + CLEAN.replace(",", "^"),
    **{codec: CLEAN.encode(codec) for codec in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "cp1252": ("Requêtes d’hier\n" + CLEAN).encode("cp1252"),
    "csv in a code block": f"```csv\n{CLEAN}```\n",
    "json in a code block": f"```\n{json_lines(mooncake)}```\n",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": 'Usage, "all" of it\nDate,2023-11-17\n# exported\n,,\n' + CLEAN,
    "title with a stray quote": '"Usage\n' + CLEAN,
    "padded quotes": table(prompts=[f'   "{n:,}"' for n in PROMPTS]),
    "json sequence": json_lines(mooncake).replace("{", "\x1e{"),
    "half an emoji": json_lines(lambda *row: mooncake(*row) | {"prompt": "\ud83d"}),
    "empty rows and columns": "".join(f",,{line.strip()},\n,,,,,\n \n" for line in LINES),
    "comments": "".join(f"{line}# so, far, so good\n" for line in LINES),
    "joined files": "".join([*LINES[:3], "\ufeff", LINES[0], *LINES[3:]]),
    "unsorted": "".join(LINES[index] for index in (0, 3, 1, 4, 2)),
    "text over two lines": "note," + '"a,\n""b""",'.join(LINES),
    "ids like comments": "id," + "#7,".join(LINES),
    "units in the header": table([at_s * 1000 for at_s in AT_S], " TIME (ms) ,Prompt (tokens),output-tokens"),
    "units in the cells": table(
        [f"{at_s * 1e6:.0f} us" for at_s in AT_S], prompts=[f"{n} tokens" for n in PROMPTS]
    ),
    **{
        f"epoch 1e{n}": table([int((1_700_000_000 + t) * 100) * 10**n // 100 for t in AT_S])
        for n in (3, 6, 9)
    },
    "epoch in full scientific": table([f"{1_700_000_000 + at_s:.18e}" for at_s in AT_S]),
    "decimal commas": table(separator=";").replace(".", ","),
    "thousands commas": table(prompts=[f'"{n:,}"' for n in PROMPTS]),
    "thousands points": table(prompts=[f"{n:,}".replace(",", ".") for n in PROMPTS], separator=";"),
    "thousands spaces": table(prompts=[f"{n:,}".replace(",", "\u202f") for n in PROMPTS]),
    "whole numbers with a point": table(prompts=[f"{n}.0" for n in PROMPTS]),
    "date and time apart": table(spelled("%d.%m.%Y,%H:%M:%S.%f"), "Date,Time,input_tokens,output_tokens"),
    "changing zones": table(
        moment.astimezone(timezone(timedelta(hours=hours))).strftime("%d %b %Y %H:%M:%S.%f %z")
        for moment, hours in zip(MOMENTS, (1, -5, 5.5, 0), strict=True)
    ),
    "summer time ends": table(
        f"2023-10-29 {time}" for time in ("2:59:58 CEST", "2:59:59.5 CEST", "2:00:00.25 CET", "2:01:00 CET")
    ),
    "elapsed clock": table(["0:00:00", "0:00:01.5", "0:00:02.25", "0:01:02"]),
    **{
        form: table(f'"{text}"' for text in spelled(form))
        for form in (
            "%Y-%m-%dT%H:%M:%S.%fZ",
            "%Y%m%dT%H%M%S.%fZ",
            "%Y年%m月%d日 %H:%M:%S.%f",
            "Do., %d.%m.%Y at %H:%M:%S.%f",
            "%Y/%m/%d %H:%M:%S,%f",
            "%m/%d/%Y %I:%M:%S.%f %p",
            "%d/%m/%y %H:%M:%S.%f",
            "%B %d, %Y at %H:%M:%S.%f",
            "%d/%b/%Y:%H:%M:%S.%f +0000",
            "%a %b %d %H:%M:%S.%f UTC %Y",
            "%Y-%m-%d %H:%M:%S.%f +0000 UTC",
            "%H:%M:%S.%f %d-%m-%Y",
        )
    },
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_every_spelling_reads_the_same(content):
    assert columns(read(content)) == [AT_S, PROMPTS, OUTPUTS]


DAY_FIRST = table(spelled("%d/02/2024 %H:%M:%S.%f")).replace("16/", "01/").replace("17/", "02/")
SERIAL_DAYS = table([45246.5 + at_s / 86400 for at_s in AT_S])
TWO_PROMPTS = table(header="timestamp,input_tokens,prompt_tokens")


@pytest.mark.parametrize(
    ("content", "words", "options"),
    [
        (DAY_FIRST, ["line 4", "02/02/2024", "--date-order dmy or mdy"], {"date_order": "dmy"}),
        (SERIAL_DAYS, ["line 2", "45246.5", "--time-unit s or d"], {"time_unit": "d"}),
        (
            table(["0", "1,500", "2,250", "62,000"], separator=";"),
            ["line 3", "'1,500' could be 1500 or 1.5", "--decimal-mark"],
            {"decimal_mark": "comma"},
        ),
        (
            table(["0", "1.500", "2.250", "62.000"], "timestamp,input_length,output_length"),
            ["line 3", "--decimal-mark"],
            {"decimal_mark": "comma"},
        ),
        (table([5e10 + at_s * 1e9 for at_s in AT_S]), ["line 2", "no clear unit"], {"time_unit": "ns"}),
        (
            TWO_PROMPTS,
            ["line 1", "'input_tokens' and 'prompt_tokens'", "--prompt-column"],
            {"prompt_column": "Input Tokens", "output_column": "prompt_tokens"},
        ),
        (
            table(header="when,in,out"),
            ["'when', 'in', 'out'", "--time-column"],
            {"time_column": "when", "prompt_column": "in", "output_column": "out"},
        ),
    ],
)
def test_doubt_is_an_error_that_an_option_settles(content, words, options):
    with pytest.raises(BadInput) as refusal:
        read(content)
    assert all(word in str(refusal.value) for word in words), refusal.value
    at_s, *lengths = columns(read(content, **options))
    assert at_s == pytest.approx(AT_S, abs=1e-5)
    assert lengths == [PROMPTS, OUTPUTS]


def test_the_order_of_day_and_month_is_not_asked_for_where_it_changes_nothing():
    assert columns(read(table(f"01/02/2024 10:00:0{n}" for n in range(4))))[0] == [0, 1, 2, 3]


REFUSED = [
    (" \n", "is empty"),
    (HEADER, "holds no requests"),
    ("[]", "holds no requests"),
    (b"PK\x03\x04...", "Excel workbook or a zip archive; save it as CSV"),
    (b"PAR1...", "cannot be read"),
    (gzip.compress(CLEAN.encode())[:-20], "damaged or cut short"),
    (CLEAN + "Total,3782,176\n", "line 6: 'TIMESTAMP': 'Total' marks a row of totals"),
    ("input_tokens\n1\n2\n4\n7\n", "line 5: 'input_tokens': '7' is the sum"),
    (CLEAN.replace(",12,", ",,"), "line 4: 'ContextTokens' has no value"),
    (CLEAN.replace(",12,7", ",12"), "line 4: 'GeneratedTokens' has no value"),
    (CLEAN.replace(",12,", ",-12,"), "line 4: 'ContextTokens': '-12' should be a whole number"),
    (CLEAN.replace(",12,", ",1.5,"), "line 4: 'ContextTokens': '1.5' should be a whole number"),
    (CLEAN.replace(",12,", ",nan,"), "line 4: 'ContextTokens': 'nan' is not a number"),
    (CLEAN.replace(",12,", ",2000000,"), "limit of 1,000,000; clip it with --max-prompt-tokens"),
    (CLEAN.replace("1396", "1,396"), "line 3 has 4 cells under a header of 3"),
    (CLEAN.replace("1396", "1,396").replace("Tokens\n", "Tokens,\n"), "line 3 has 4 cells"),
    (CLEAN.replace(",44", ',"44'), "line 2: a quote is opened and not closed"),
    (CLEAN + "#N/A,1,1\n", "line 6: 'TIMESTAMP': '#N/A' is not a date"),
    (CLEAN + "TIMESTAMP,GeneratedTokens,ContextTokens\n", "line 6 starts a table with other columns"),
    ("".join(sorted(LINES)), "line 1 looks like a request, but the header is below it"),
    (CLEAN.replace(",374", "Z,374"), "cannot be compared with the first row"),
    (CLEAN.replace("2023-11-17 00:01", "2023-02-30 00:01"), "line 5"),
    (CLEAN.replace("2023-11-17 00:01", "0001-01-01 00:01"), "is years from the other times"),
    (table(f"{day}/2024 1:00:00" for day in ("13/1", "14/1", "1/15", "1/16")), "line 4"),
    (table(spelled("%M:%S.0")), "'59:58.0' could be minutes and seconds that have lost their hour"),
    (table(spelled("%m/%d/%Y %H:%M")), "has no seconds"),
    (table(spelled("%Y-%m-%d")), "has no time of day"),
    (table(spelled("%H:%M:%S")), "line 4: 'timestamp': '00:00:00' could be on the same day or the next"),
    (table(["1.70016E+12"] * 4), "lost its last digits to scientific notation"),
    (table([0, 1_700_000_000, 1_700_000_001, 1_700_000_002]), "line 2: 'timestamp': '0' is not a Unix time"),
    (table(["0.5", "1.5", "2,5", "3"], separator=";"), "line 4: 'timestamp': '2,5' does not agree"),
    ("start_time,input_tokens,num_model_requests\n0,900,12\n", "makes this row a summary"),
    (f"{HEADER},headway_trace\n0,1,1,2\n", "newer format than 1"),
    (json_lines(mooncake).replace("109,", "109"), "line 2: not valid JSON"),
    (json_lines(mooncake).replace('"output_length": 44, ', ""), "line 1: 'output_length' has no value"),
    (json_lines(mooncake).replace("109", "true"), "line 2: 'output_length': 'true' is not a number"),
    (json.dumps([*records(mooncake), 5]), "record 5: 5 is not a request"),
    ('{"a":' * 100_000, "nested too deeply"),
]


@pytest.mark.parametrize(("content", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_a_bad_trace_names_itself_the_place_and_the_cause(content, words):
    with pytest.raises(BadInput, match=r"^log\.csv: ") as refusal:
        read(content, "log.csv")
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"time_column": "when"}, "has no column 'when'"),
        ({"rate_scale": 2}, "--rate-scale needs a time column"),
    ],
)
def test_an_option_is_never_ignored_for_want_of_its_column(options, words):
    with pytest.raises(BadInput, match=words):
        read("input_tokens\n5\n", **options)


def test_the_limits_hold_after_unpacking(monkeypatch):
    monkeypatch.setattr(reader, "MAX_TRACE_ROWS", 3)
    with pytest.raises(BadInput, match="limit of 3 rows"):
        read(CLEAN)
    monkeypatch.setattr(reader, "MAX_TRACE_BYTES", 1000)
    with pytest.raises(BadInput, match="larger than the limit"):
        read(gzip.compress(b" " * 100_000))


def test_whatever_is_assumed_or_changed_is_noted():
    text = "Yesterday\n" + table([62, 0, 1.5, 2.25], prompts=[0, 1396, 12, 1])
    trace = read(text, rate_scale=2, length_scale=0.25, max_prompt_tokens=100)
    assert columns(trace) == [[0, 0.75, 1.125, 31], [100, 3, 1, 1], [27, 2, 4, 11]]
    assert trace.notes == (
        "skipped 1 line above the header, from 'Yesterday'",
        "took the times to be in s; --time-unit changes that",
        "sorted by time: 1 row came after a later one",
        "the rate is scaled by 2",
        "lengths are scaled by 0.25",
        "1 request had 0 prompt tokens, and will have 1",
        "clipped 1 prompt to 100 tokens",
    )
    assert read(CLEAN).notes == ()
    assert "4 short rows, from line 2" in read(CLEAN.replace("Tokens\n", "Tokens,Remark\n")).notes[0]


def test_a_missing_column_is_left_to_the_workload():
    trace = read(table(header="sent,prompt_tokens,reply"))
    assert columns(trace) == [None, PROMPTS, None]
    assert (len(trace), trace.duration_s, trace.rate_rps, trace.peak_factor) == (4, None, None, 1)
    assert "--time-column can name one of 'sent', 'reply'" in trace.notes[0]


def test_rate_peak_and_burstiness():
    def arrivals(at_s):
        return read("\n".join(["timestamp", *map(str, at_s)]))

    steady = arrivals(range(0, 3001, 2))
    assert (steady.rate_rps, steady.duration_s, steady.peak_factor, steady.burstiness) == (0.5, 3000, 1, 0)
    rush = arrivals([*range(3001), *np.arange(1000, 1300, 0.1)])
    assert (rush.rate_rps, rush.peak_factor) == pytest.approx((2, 11 / 2), rel=0.001)
    assert arrivals([5, 5]).rate_rps is None
