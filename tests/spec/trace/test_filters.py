"""Access logs and Parquet, and reading a part of a trace."""

import gzip
import json
import os
import tempfile
from pathlib import Path

import duckdb
import pytest
import typer

from control_plane.cli.workload import workload as workload_command
from control_plane.errors import BadInput
from control_plane.spec.trace import TraceOptions, formats, reader
from control_plane.spec.workload import load_workload, parse_workload

REQUESTS = [
    (0, "/ready", 200),
    (2, "/v1/embeddings?key=secret", 200),
    (3, "/v1/chat", 429),
    (7, "/v1/chat", 200),
]
LOGS = {
    "nginx": '192.0.2.7 - - [05/Mar/2025:14:00:0{} +0100] "POST {} HTTP/1.1" {} 512 "-" "curl/8.5"',
    "nginx over IPv6": 'fd00::7 - a [05/Mar/2025:14:00:0{} +0100] "GET {} HTTP/2.0" {} 512 "-" "curl" "-"',
    "common": '192.0.2.7 - - [05/Mar/2025:14:00:0{} +0100] "POST {} HTTP/1.1" {} 512',
    "envoy": '[2025-03-05T13:00:0{}.250Z] "POST {} HTTP/2" {} - 80 512 9 8 "-" "curl/8.5" "r" "api" "-"',
    "istio": '[2025-03-05T13:00:0{}.250Z] "POST {} HTTP/2" {} - via_upstream - "-" 80 512 9 8 "-" "curl/8.5" '
    '"r" "api" "192.0.2.9:80" outbound|80||api - - - default',
    "json": '{{"start_time": "2025-03-05T13:00:0{}.250Z", "path": "{}", "status": {}}}',
}
MODELS = """timestamp,Model Name,region,prompt_tokens
2024-05-12 09:00:00+02:00,Chat,eu,1
2024-05-12 09:30:00+02:00,embed,us,2
2024-05-12 10:00:00+02:00,CHAT,us,4
2024-05-13 09:00:00+02:00,rerank,,8
"""


def log(form):
    return "".join(LOGS[form].format(*request) + "\n" for request in REQUESTS)


def read(text, **options):
    return parse_workload(text.encode(), "log", TraceOptions(**options)).replay


def prompts(text=MODELS, **options):
    return read(text, **options).prompt_tokens.tolist()


def numbered(times, header="timestamp,prompt_tokens"):
    return "\n".join([header, *(f"{time},{2**row}" for row, time in enumerate(times))])


@pytest.mark.parametrize("form", LOGS)
def test_an_access_log_gives_arrivals_and_can_lose_its_health_checks(form):
    whole = read(log(form))
    assert whole.at_s.tolist() == [0, 2, 3, 7] and whole.prompt_tokens is None
    assert "'/v1/chat' (2), '/ready' (1), '/v1/embeddings' (1)" in whole.notes[-1]
    assert read(log(form), where="path!=/ready").at_s.tolist() == [0, 1, 5]
    assert len(read(log(form), where=["path=/v1/chat", "path=/v1/embeddings", "status=200"])) == 2
    assert len(read(log(form), **{"from": "2025-03-05T13:00:02Z", "to": "7s"})) == 2


@pytest.mark.parametrize("form", ["envoy", "istio"])
def test_envoys_sizes_can_stand_in_for_lengths(form):
    options = {"prompt_column": "bytes_received", "length_scale": 0.25, "where": "authority=api"}
    assert prompts(log(form), **options) == [20] * 4


def test_a_servers_own_messages_are_skipped_with_a_note():
    trace = read("[2025-03-05 13:00:00.000][1][info][main] starting\n" + log("envoy") + "\nbye")
    assert len(trace) == 4 and "skipped 2 lines with no request, from line 1" in trace.notes


def test_a_bad_time_in_an_access_log_names_its_line():
    with pytest.raises(BadInput, match="line 3: 'time': '35/Mar"):
        read(log("nginx").replace("05/Mar/2025:14:00:03", "35/Mar/2025:14:00:03"))


@pytest.mark.parametrize("missing", [None, "-"])
def test_a_proxys_request_may_have_no_tokens(missing):
    rows = [("/ready", missing), ("/v1/chat", 30)]
    text = "\n".join(json.dumps({"ts": 1, "path": path, "gen_ai.usage.input_tokens": n}) for path, n in rows)
    assert prompts(text) == [1, 30]
    assert prompts(text, where="path!=/ready") == [30]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        (["model=chat"], [1, 4]),
        (["Model Name = EMBED", "model_name==rerank"], [2, 8]),
        (["model!=chat", "model!=embed"], [8]),
        (["model=chat", "region=us"], [4]),
        (["region!="], [1, 2, 4]),
        (["region!=' or '1'='1", "region!=%", "region!=*"], [1, 2, 4, 8]),
    ],
)
def test_where_keeps_or_leaves_out_rows(where, kept):
    trace = read(MODELS, where=where)
    assert trace.prompt_tokens.tolist() == kept
    assert f"--where kept {len(kept)} of 4 rows" in trace.notes


def test_a_row_that_is_left_out_need_not_be_valid():
    text = MODELS + "soon,embed,us,\n"
    assert prompts(text, where="model=chat") == [1, 4]
    assert prompts(text, where="prompt_tokens!=") == [1, 2, 4, 8]


@pytest.mark.parametrize("name", ["a'); drop table cells; --", 'a"b', "$.*", "a/b~0", "0"])
def test_a_columns_name_is_only_text(name):
    as_json = json.dumps([{"ts": at, name: 5 + at} for at in (0, 1)])
    as_csv = 'ts,"{}"\n0,5\n1,6\n'.format(name.replace('"', '""'))
    for text in (as_json, as_csv):
        assert prompts(text, prompt_column=name, where=f"{name}!=5") == [6]


def test_a_path_is_only_a_path(tmp_path, monkeypatch):
    folder = tmp_path / "model=x [1]'"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    (folder / "day*.csv").write_text(MODELS + "\n" * 1_000_000)
    (folder / "day2.csv").write_text(MODELS)
    assert len(load_workload(folder / "day*.csv").replay) == 4
    assert len(list(folder.iterdir())) == 2, "the temporary copy is gone"


def test_a_pipe_is_read():
    out, into = os.pipe()
    with os.fdopen(out) as pipe:
        with os.fdopen(into, "w") as writer:
            writer.write(MODELS)
        assert len(load_workload(Path(f"/dev/fd/{pipe.fileno()}")).replay) == 4


@pytest.mark.parametrize(
    ("text", "start", "end", "kept"),
    [
        (MODELS, "2024-05-12 09:30", "2024-05-12T10:00:00", [2]),
        (MODELS, "2024-05-12T07:30Z", None, [2, 4, 8]),
        (MODELS, None, "2024-05-13", [1, 2, 4]),
        (MODELS, "9:30", "23:00", [2, 4]),
        (MODELS, "1s", "2h", [2, 4]),
        (MODELS.replace("+02:00", " CEST"), "09:30", "2024-05-12T08:00:01Z", [2, 4]),
        (numbered([1715497200000, 1715497200001, 1715500800000]), "2024-05-12T07:00:00.001", "1h", [2]),
        (numbered([500, 1500, 2500], "timestamp,input_length"), "1s", "2501", [2, 4]),
        (numbered([500, 1500, 2500]), "0", "1500", [1]),
        (numbered(["0:10:00", "1:00:00", "1:30:00"]), "01:00", None, [2, 4]),
    ],
)
def test_a_window_has_its_start_and_not_its_end(text, start, end, kept):
    assert prompts(text, **{key: time for key, time in (("from", start), ("to", end)) if time}) == kept


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (MODELS, {"where": "zone=eu"}, "no column 'zone'; give --where one of 'timestamp', 'Model Name'"),
        (MODELS, {"where": "model=gpt"}, "--where 'model=gpt' leaves none of its 4 rows"),
        ('[{"ts": 0, "a": {"id": 1}, "b": {"id": 1}}]', {"where": "id=1"}, "more than one column 'id'"),
        (MODELS, {"from": "2025-01-01"}, "run from 2024-05-12 09:00:00 to 2024-05-13 09:00:00"),
        (MODELS, {"from": "2h", "to": "1h"}, "no request within --from and --to"),
        (MODELS, {"to": "3600"}, "cannot place '3600'"),
        (
            numbered([0, 5]),
            {"to": "2024-05-12"},
            "cannot place '2024-05-12', since its times run from 0 to 5",
        ),
        ("input_tokens\n5", {"from": "1h"}, "--from needs a time column"),
        (numbered(["01/02/2024 10:00:00"]), {"from": "2024-01-15"}, "give --date-order dmy or mdy"),
    ],
)
def test_a_filter_that_cannot_be_met_says_why(text, options, words):
    with pytest.raises(BadInput, match=words):
        read(text, **options)


def test_a_zone_that_is_assumed_for_a_window_is_noted():
    trace = read(MODELS.replace("+02:00", ""), **{"from": "2024-05-12T11:30+02:00"})
    assert len(trace) == 3 and "taken as UTC" in trace.notes[1]


def test_a_file_past_the_limits_is_read_through_a_window_only(tmp_path, monkeypatch):
    path = tmp_path / "week.csv"
    path.write_text("timestamp,note\n" + "".join(f"{at},{'é' * 2001}\n" for at in range(600)))
    window = TraceOptions(**{"from": "5m", "to": "310s"})
    for limit, value in (("MAX_TRACE_ROWS", 10), ("MAX_TRACE_ROWS", 400), ("MAX_TRACE_BYTES", 1_500_000)):
        with monkeypatch.context() as patch:
            patch.setattr(reader, limit, value)
            patch.setattr(formats, "MAX_TRACE_BYTES", reader.MAX_TRACE_BYTES)
            with pytest.raises(BadInput, match=r"the limit of .* with --from and --to"):
                load_workload(path)
            trace = load_workload(path, window.model_copy(update={"where": ["note=" + "É" * 2001]})).replay
            assert trace.at_s.tolist() == list(range(10))


def test_a_callers_bytes_stay_within_the_limit_even_with_a_window(monkeypatch):
    monkeypatch.setattr(reader, "MAX_TRACE_BYTES", 1000)
    with pytest.raises(BadInput, match="larger than the limit"):
        parse_workload(gzip.compress(MODELS.encode() * 100), "workload", TraceOptions(to="1h"))


def test_a_description_has_the_filters_as_keys_and_flags_override_them(tmp_path, capsys):
    (tmp_path / "log.csv").write_text(MODELS)
    path = tmp_path / "traffic.yaml"
    path.write_text("trace: log.csv\nwhere: model!=embed\nfrom: 2024-05-12 09:30:00\nto: 2024-05-14")
    assert load_workload(path).replay.prompt_tokens.tolist() == [4, 8]
    app = typer.Typer()
    app.command()(workload_command)
    flags = ["--where", "region=us", "--where", "region=eu", "--from", "09:00", "--to", "1h", "--json"]
    app([str(path), *flags], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["prompt_tokens_max"] == 2
    for flag, words in (("--where", "should be COLUMN=VALUE"), ("--from", "is not a time")):
        with pytest.raises(BadInput, match=f"^{flag}: 'noon' {words}"):
            app([str(path), flag, "noon"], standalone_mode=False)


def test_a_models_name_matches_in_any_letter_case():
    trace = read(MODELS)
    assert trace.models == {"Chat": 2, "embed": 1, "rerank": 1}
    assert trace.for_model("chat").prompt_tokens.tolist() == [1, 4]


@pytest.mark.parametrize(
    ("text", "words", "unit", "duration_s"),
    [
        (numbered([61.5, 63.5], "timestamp,input_length"), "has a fraction", "s", 2),
        (numbered([1715497200, 1715497202], "time_ms,input_tokens"), "looks like a Unix time in s", "s", 2),
        (numbered([0, 2_000_000]), "over a day between requests", "us", 2),
    ],
)
def test_a_unit_that_the_values_contradict_is_not_assumed(text, words, unit, duration_s):
    with pytest.raises(BadInput, match=f"{words}.*--time-unit"):
        read(text)
    assert read(text, time_unit=unit).duration_s == duration_s


def parquet(tmp_path, columns):
    path = tmp_path / "requests"
    with duckdb.connect() as db:
        db.sql(f"select {columns} from range(3) as rows(n)").write_parquet(str(path))
    return path


@pytest.mark.parametrize(
    "time",
    [
        "timestamp '2024-05-12' + to_milliseconds(1125 * n)",
        "timestamptz '2024-05-12 00:00:00+02' + to_milliseconds(1125 * n)",
        "make_timestamp_ns(1715497200000000000 + 1125000000 * n)",
        "(1.125 * (n + 1))::double",
    ],
)
def test_parquet_is_read_with_its_types(tmp_path, time):
    nested = "{'input_tokens': 600 + n, 'output_tokens': 9.0} as usage, [1, n] as hash_ids"
    path = parquet(tmp_path, f"{time} as created, {nested}, 'm' || n as model, '\\xff'::blob as body")
    trace = load_workload(path).replay
    assert (trace.at_s.tolist(), trace.prompt_tokens.tolist()) == ([0, 1.125, 2.25], [600, 601, 602])
    assert trace.blocks.ids_of(2) == [1, 2]
    part = load_workload(path, TraceOptions(where="model!=m0", to="1s")).replay
    assert part.prompt_tokens.tolist() == [601]


def test_parquet_names_the_bad_row(tmp_path):
    with pytest.raises(BadInput, match="row 2: 'input_tokens' has no value"):
        load_workload(parquet(tmp_path, "nullif(n, 1) as input_tokens"))
