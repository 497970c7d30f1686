import json

import pytest

from control_plane.errors import BadInput
from control_plane.spec.sla import Targets, load_sla

CLEAN = "priority: 2\nattainment: 95%\nttft: 1.5s\nlatency: 500ms\nper_model:\n  embed:\n    latency: 100ms\n"


def read(tmp_path, content, name="gold.yaml"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_sla(path)


@pytest.mark.parametrize(
    ("name", "priority", "streaming", "once"),
    [
        ("Chat", 1, Targets(0.99, 0.5, 0.1, None, 0.1), Targets(0.99, None, None, 0.5, 0.1)),
        ("documents", 2, Targets(0.95, 2, 0.5, None, 0.5), Targets(0.95, None, None, 2, 0.5)),
        (" ANALYTICS ", 3, Targets(None, 10, 2, None, 5), Targets(None, None, None, 10, 5)),
    ],
)
def test_presets(name, priority, streaming, once):
    sla = load_sla(name)
    assert (sla.name, sla.priority) == (name.strip().lower(), priority)
    assert (sla.targets("m", streaming=True), sla.targets("m", streaming=False)) == (streaming, once)


def test_a_file_has_defaults_and_overrides(tmp_path):
    sla = read(tmp_path, CLEAN)
    assert (sla.name, sla.priority) == ("gold", 2)
    assert sla.targets("chat", streaming=True) == Targets(0.95, ttft_s=1.5)
    assert sla.targets("embed", streaming=False) == Targets(0.95, latency_s=0.1)
    assert sla.targets("other", streaming=False) == Targets(0.95, latency_s=0.5)
    minimal = read(tmp_path, "latency: 2m", "my sla (copy).yml")
    assert (minimal.name, minimal.priority, minimal.attainment, minimal.latency) == (
        "my sla _copy",
        1,
        0.99,
        120,
    )


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        ("# café\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace(" ", "\u00a0"),
        "---\n" + CLEAN.replace("95%", "0.95").replace("1.5s", "1500 MS").replace("500ms", "0.5 s"),
        json.dumps(
            {"priority": 2, "attainment": 0.95, "ttft": "1.5s", "latency": "500ms"}
            | {"per_model": {"embed": {"latency": "100ms"}}},
            indent="\t",
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("ttft: 500", ["ttft", "needs a unit", "500ms"]),
        ("ttft: 1,5s", ["ttft", "not a duration"]),
        ("ttft: -1s", ["ttft", "not a duration"]),
        ("ttft: 0ms", ["ttft", "more than zero"]),
        ("ttft: 1:30", ["ttft", "'1:30'"]),
        ("tfft: 1s", ["'tfft'", "did you mean 'ttft'"]),
        ("latency: 1s\nper_model: {embed: {latncy: 1s}}", ["per_model.embed", "did you mean 'latency'"]),
        ("latency: 1s\nattainment: 99", ["attainment", "99%"]),
        ("latency: 1s\nattainment: 100%", ["attainment", "below 100%"]),
        ("latency: 1s\nattainment: .nan", ["attainment", "not a share"]),
        ("latency: 1s\npriority: 0", ["priority", "greater than or equal to 1"]),
        ("latency: 1s\npriority: yes", ["priority", "a number"]),
        ("latency: 1s\nname: ../../escape", ["name", "cannot be a name"]),
        ("latency: 1s\nlatency: 2s", ["line 2", "set twice"]),
        ("priority: 1", ["sets no target"]),
        ("", ["is empty"]),
        ("- 1s", ["holds a list"]),
        ("ttft:500ms", ["a space after the colon"]),
        ("per_model:\n\tembed: {}", ["line 2", "spaces, not tabs"]),
        (b"\x00\x01\x02", ["control characters"]),
        pytest.param("[" * 100_000, ["nested deeper"], id="deep"),
        pytest.param("#" * 1_000_001, ["1 MB"], id="large"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            ["100,000 values"],
            id="aliases",
        ),
    ],
)
def test_a_bad_file_names_itself_the_key_and_the_fix(tmp_path, content, words):
    with pytest.raises(BadInput) as refusal:
        read(tmp_path, content)
    assert all(word in str(refusal.value) for word in ["gold.yaml", *words]), refusal.value


def test_names_are_trimmed_and_their_accents_composed(tmp_path):
    sla = read(tmp_path, "name: cafe\u0301\nlatency: 1s\nmodels: [' chat ']")
    assert (sla.name, sla.models) == ("caf\u00e9", ("chat",))


def test_an_unknown_preset_suggests_one():
    with pytest.raises(BadInput, match="did you mean 'documents'"):
        load_sla("document")


@pytest.mark.parametrize(("attainment", "sample"), [(0.99, 300), (0.95, 60), (0.999, 3000), (0.9, 30)])
def test_a_full_sample_allows_three_misses(attainment, sample):
    targets = Targets(attainment)
    assert targets.full_sample == sample
    assert (targets.allowed_misses(sample), targets.allowed_misses(sample - 1)) == (3, 2)
