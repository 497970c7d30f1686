import pytest

from control_plane.errors import BadInput
from control_plane.spec.workload import Lengths, Workload, load_workload


def read(tmp_path, text):
    (tmp_path / "traffic.yaml").write_text(text)
    return load_workload(tmp_path / "traffic.yaml")


def test_every_key(tmp_path):
    workload = read(
        tmp_path,
        "arrivals: Bursty\nprompt_tokens: {median: 48, p95: 128}\noutput_tokens: 010\nshapes: {ids: [16]}",
    )
    assert workload.arrivals == "bursty"
    assert workload.prompt_tokens == Lengths(median=48, p95=128)
    assert workload.output_tokens == Lengths(median=10, p95=10)
    assert workload.shapes == {"ids": (16,)}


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
    ],
)
def test_a_bad_file_names_itself_the_key_and_the_fix(tmp_path, text, words):
    with pytest.raises(BadInput) as refusal:
        read(tmp_path, text)
    assert all(word in str(refusal.value) for word in ["traffic.yaml", *words]), refusal.value
