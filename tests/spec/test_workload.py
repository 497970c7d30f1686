import json
import subprocess
import sys

import pytest
import typer

from control_plane.cli.workload import trace_options
from control_plane.cli.workload import workload as workload_command
from control_plane.errors import BadInput
from control_plane.spec.trace import TraceOptions
from control_plane.spec.workload import Lengths, Workload, load_workload, parse_workload

RECORDED = """timestamp,model,sla,prompt_tokens,output_tokens,outcome,headway_trace
2025-01-14T09:30:00.000000Z,chat,chat,10,4,ok,1
2025-01-14T09:30:01.000000Z,'=embed,chat,20,0,ok,1
2025-01-14T09:30:02.000000Z,chat,chat,30,8,ok,1
2025-01-14T09:30:04.000000Z,'=embed,chat,40,0,ok,1
"""


def read(tmp_path, text, **options):
    (tmp_path / "log.csv").write_text(RECORDED)
    (tmp_path / "traffic.yaml").write_text(text)
    return load_workload(tmp_path / "traffic.yaml", TraceOptions(**options))


def test_every_key(tmp_path):
    workload = read(
        tmp_path,
        "arrivals: Bursty\nprompt_tokens: {median: 48, p95: 128}\noutput_tokens: 010\n"
        "shapes: {ids: [16], mask: 8}\naudio_length: 1.5m",
    )
    assert workload.arrivals == "bursty"
    assert workload.prompt_tokens == Lengths(median=48, p95=128)
    assert workload.output_tokens == Lengths(median=10, p95=10)
    assert workload.shapes == {"ids": (16,), "mask": (8,)}
    assert workload.audio_length == 90
    assert workload.description == (
        "bursty arrivals, prompts of 48 tokens (p95 128), outputs of 10 tokens, "
        "ids of shape [16], mask of shape [8], 90s of audio"
    )


def test_a_shared_prefix_and_sampling(tmp_path):
    workload = read(
        tmp_path, "shared_prefix: {tokens: 200, groups: 4}\nsampling: {temperature: 0, top_k: 40}"
    )
    assert workload.sampling.given == {"temperature": 0, "top_k": 40}
    assert workload.description == (
        "Poisson arrivals, prompts of 232 tokens (p95 264), outputs of 24 tokens (p95 64), "
        "4 shared prefixes of 200 tokens, temperature 0, top_k 40"
    )


def test_only_a_workload_that_uses_the_newer_keys_has_a_new_fingerprint(tmp_path):
    assert Workload().fingerprint == read(tmp_path, "sampling: {}").fingerprint == "d8267a7ba5c8abf0"
    assert read(tmp_path, "trace: log.csv").fingerprint == "b409b362cfa1cc71"
    texts = ["", "sampling: {temperature: 0}", "shared_prefix: {tokens: 9}", "shared_prefix: {tokens: 8}"]
    assert len({read(tmp_path, f"prompt_tokens: 50\n{text}").fingerprint for text in texts}) == 4


def test_an_omitted_key_has_its_default(tmp_path):
    assert read(tmp_path, "arrivals: poisson") == Workload()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("arrivals: random", ["arrivals", "'poisson', 'constant' or 'bursty'"]),
        ("prompt_token: 5", ["did you mean 'prompt_tokens'"]),
        ("prompt_tokens: 0", ["prompt_tokens", "from 1 to"]),
        ("prompt_tokens: 1.5", ["prompt_tokens", "whole number"]),
        ("prompt_tokens: true", ["prompt_tokens", "whole number"]),
        ("prompt_tokens: {median: 9}", ["prompt_tokens.p95", "missing"]),
        ("output_tokens: {median: 9, p95: 3}", ["output_tokens", "below the median"]),
        ("output_tokens: {median: 9, p99: 30}", ["output_tokens", "did you mean 'p95'"]),
        ("audio_length: 10", ["audio_length", "needs a unit"]),
        ("shared_prefix: 200", ["shared_prefix", "mapping"]),
        ("shared_prefix: {groups: 4}", ["shared_prefix.tokens", "missing"]),
        ("shared_prefix: {tokens: 9, groups: 0}", ["shared_prefix.groups", "greater than"]),
        ("shared_prefix: {tokens: 9, group: 2}", ["did you mean 'groups'"]),
        ("shared_prefix: {tokens: 200}\nprompt_tokens: 200", ["whole prompt", "add the prefix's tokens"]),
        ("sampling: {temperature: 3}", ["sampling.temperature", "less than or equal to 2"]),
        ("sampling: {temperature: yes}", ["sampling.temperature", "a number"]),
        ("sampling: {top_p: 0}", ["sampling.top_p", "greater than 0"]),
        ("sampling: {max_tokens: 9}", ["sampling", "unknown key 'max_tokens'"]),
        ("trase: log.csv", ["did you mean 'trace'"]),
        ("trace: [log.csv]", ["trace", "a file's name"]),
        ("trace: log.csv\nrate_scale: 0", ["rate_scale", "greater than"]),
        ("rate_scale: 2", ["rate_scale is for a trace"]),
        ("trace: log.csv\narrivals: bursty\ntime_column: timestamp", ["give only one"]),
    ],
)
def test_a_bad_file_names_itself_the_key_and_the_fix(tmp_path, text, words):
    with pytest.raises(BadInput) as refusal:
        read(tmp_path, text)
    assert all(word in str(refusal.value) for word in ["traffic.yaml", *words]), refusal.value


def test_a_description_names_a_trace_beside_it_and_options_override_its_own(tmp_path):
    workload = read(tmp_path, "trace: log.csv\nrate_scale: 2\nlength_scale: 3\nshapes: {x: 4}", rate_scale=4)
    assert workload.replay.at_s.tolist() == [0, 0.25, 0.5, 1]
    assert workload.replay.prompt_tokens.tolist() == [30, 60, 90, 120]
    assert workload.prompt_tokens == Lengths(median=75, p95=116)
    assert workload.shapes == {"x": (4,)}
    assert workload.description.startswith("4 requests from log.csv over 1s, prompts of 75 tokens")
    assert workload.model_copy(update={"audio_length": 1}).replay is workload.replay


def test_what_a_description_writes_takes_the_place_of_a_column(tmp_path):
    workload = read(tmp_path, "trace: log.csv\narrivals: bursty\noutput_tokens: 5")
    assert (workload.replay.at_s, workload.replay.output_tokens) == (None, None)
    assert workload.replay.prompt_tokens.tolist() == [10, 20, 30, 40]
    assert workload.for_model("chat").output_tokens.median == 5


def test_a_trace_option_needs_a_trace(tmp_path):
    with pytest.raises(BadInput, match="--length-scale is for a trace"):
        read(tmp_path, "arrivals: poisson", length_scale=2)


def test_content_from_a_caller_names_no_file(tmp_path):
    (tmp_path / "log.csv").write_text(RECORDED)
    with pytest.raises(BadInput, match="no file can be named here"):
        parse_workload(f"trace: {tmp_path / 'log.csv'}".encode(), "workload")


@pytest.mark.parametrize(
    ("name", "text", "requests"),
    [
        ("workload", "# mine\nprompt_tokens:\n  median: 4\n  p95: 9", None),
        ("workload", "{prompt_tokens: 4}", None),
        ("a.json", '{"prompt_tokens": 4, "output_tokens": 2}', None),
        ("a.jsonl", '{"prompt_tokens": 4, "output_tokens": 2}', 1),
        ("a.json", '{"timestamp": 0, "prompt_tokens": 4}', 1),
        ("a.json", '{"prompt_tokens": 4}\n{"prompt_tokens": 4}', 2),
        ("a.json", '[{"prompt_tokens": 4}]', 1),
        ("a.log", "Exported: today\n" + RECORDED, 4),
    ],
)
def test_a_trace_is_told_from_a_description(name, text, requests):
    workload = parse_workload(text.encode(), name)
    assert (workload.replay and len(workload.replay)) == requests
    assert workload.states_lengths


def test_each_model_gets_its_own_requests():
    whole = parse_workload(RECORDED.encode(), "log.csv")
    embed = whole.for_model("=embed")
    assert (embed.replay.at_s.tolist(), embed.replay.prompt_tokens.tolist()) == ([0, 3], [20, 40])
    assert (embed.replay.output_tokens, embed.output_tokens) == (None, Workload().output_tokens)
    assert embed.replay.notes[-1] == "kept the 2 requests for '=embed', of 4"
    assert whole.for_model("chat").replay.output_tokens.tolist() == [4, 8]
    assert whole.for_model("rerank") is whole


def test_a_fingerprint_follows_the_content_and_not_the_name():
    def fingerprint(text, name="a"):
        return parse_workload(text.encode(), name).fingerprint

    assert fingerprint(RECORDED) == fingerprint(RECORDED.replace(",", ";"), "b.csv")
    texts = [
        RECORDED,
        RECORDED.replace("01.0", "01.1"),
        "arrivals: poisson",
        "arrivals: bursty",
        "shapes: {x: 1}",
    ]
    assert len(set(map(fingerprint, texts))) == len(texts)
    assert not Workload().states_lengths


def test_a_bad_option_names_its_flag():
    with pytest.raises(BadInput, match=r"^--time-unit: should be 's', .* not 'weeks'$"):
        trace_options(rate_scale=None, time_unit="weeks")


def test_the_command_shows_a_trace_or_a_description(tmp_path, capsys):
    app = typer.Typer()
    app.command()(workload_command)

    def run(name, *flags):
        app([str(tmp_path / name), *flags], standalone_mode=False)
        return capsys.readouterr().out

    read(tmp_path, "prompt_tokens: 7")
    shown = run("log.csv", "--model", "chat", "--rate-scale", "2", "--json")
    expected = {"schema": 1, "requests": 2, "duration_s": 1, "prompt_tokens_p50": 20, "output_tokens_p50": 6}
    assert expected.items() <= json.loads(shown).items()
    shown = run("traffic.yaml", "--json")
    expected = {"requests": None, "duration_s": None, "prompt_tokens_p50": 7, "output_tokens_p50": 24}
    assert expected.items() <= json.loads(shown).items()
    shown = run("log.csv", "--model", "rerank")
    assert all(words in shown for words in ("4 over 4s", "0.75 a second", "'chat': 2", "marked for 'rerank'"))


def test_the_command_line_starts_without_numpy():
    code = "import sys, control_plane.cli.workload; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
