import json

import pytest

from control_plane.errors import BadInput
from control_plane.spec import input_data
from control_plane.spec.input_data import GivenTensor, load_input_data, parse_input_data

STEP = {"x": [1]}


def read(document):
    text = document if isinstance(document, str) else json.dumps(document)
    return parse_input_data(text.encode(), "inputs.json").requests


@pytest.mark.parametrize(
    ("written", "tensor"),
    [
        ([1, 2.5, True], GivenTensor(values=[1, 2.5, True])),
        ("hello", GivenTensor(values=["hello"])),
        (2**63 + 1, GivenTensor(values=[2**63 + 1])),
        ([[1, 2, 3], [4, 5, 6]], GivenTensor(values=[1, 2, 3, 4, 5, 6], shape=(2, 3))),
        ({"content": [1, 2, 3, 4], "shape": [2, 2]}, GivenTensor(values=[1, 2, 3, 4], shape=(2, 2))),
        ({"content": [[1, 2], [3, 4]], "shape": [4]}, GivenTensor(values=[1, 2, 3, 4], shape=(4,))),
        ({"content": [7]}, GivenTensor(values=[7])),
        ({"content": [], "shape": [0]}, GivenTensor(values=[], shape=(0,))),
        ({"b64": "AAEC\n/w"}, GivenTensor(raw=b"\0\1\2\xff")),
        ({"b64": "AAE=", "shape": [2]}, GivenTensor(raw=b"\0\1", shape=(2,))),
        ({"content": {"b64": "AAE="}, "shape": [2]}, GivenTensor(raw=b"\0\1", shape=(2,))),
        ([{"b64": "AAE="}, "a"], GivenTensor(values=[b"\0\1", "a"])),
        ([{"max_tokens": 4}], GivenTensor(values=['{"max_tokens": 4}'])),
    ],
)
def test_each_way_to_write_a_tensor(written, tensor):
    assert read({"data": [{"x": written}]}) == ({"x": tensor},)


def test_streams_are_joined_in_order_and_validation_data_is_ignored():
    requests = read({"data": [[{"x": [1]}, {"x": [2]}], [{"x": [3]}]], "validation_data": [[{"y": None}]]})
    assert [request["x"].values for request in requests] == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("data", "lengths"),
    [([[STEP, STEP], [], [STEP]], (2, 1)), ([STEP, STEP, STEP], (3,)), ([STEP, [STEP, STEP]], (1, 2))],
)
def test_each_list_of_requests_is_a_sequence(data, lengths):
    assert parse_input_data(json.dumps({"data": data}).encode(), "inputs.json").sequence_lengths == lengths


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_any_usual_encoding(tmp_path, encoding):
    (tmp_path / "inputs.json").write_bytes('{"data":\r\n[{"text": ["café"]}]}'.encode(encoding))
    assert load_input_data(tmp_path / "inputs.json").requests == ({"text": GivenTensor(values=["café"])},)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ('{"data":\n[}', "line 2: not valid JSON"),
        ([{"x": [1]}], 'no "data" list'),
        ({"data": [[]]}, "no request"),
        ({"data": [{"x": [1]}, 5]}, "request 2 should map"),
        ('{"data": [{"x": [1], "x": [2]}]}', "'x' is set twice"),
        ({"data": [{"x": {"contents": [1]}}]}, "request 1, input 'x': unknown key 'contents': did you mean"),
        ({"data": [{"x": {"shape": [1]}}]}, 'needs either "content" or "b64"'),
        ({"data": [{"x": {"content": [1], "shape": [-1]}}]}, "none negative"),
        ({"data": [{"x": {"content": [1, 2, 3], "shape": [2, 2]}}]}, "has 3 values, but its shape"),
        ({"data": [{"x": [[1, 2], [3]]}]}, "differ in length or depth"),
        ({"data": [{"x": [[1], 2]}]}, "differ in length or depth"),
        ({"data": [{"x": [1, None]}]}, "holds null"),
        ({"data": [{"x": {"b64": "not base64!"}}]}, "should be base64"),
        pytest.param('{"data": [{"x": ' + "[" * 17 + "]" * 17 + "}]}", "16 dimensions", id="deep"),
        pytest.param('{"data": ' + "[" * 100_000, "nested too deeply", id="very deep"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(document, words):
    with pytest.raises(BadInput, match=r"^inputs\.json: ") as refusal:
        read(document)
    assert words in str(refusal.value)


def test_a_folder_and_an_oversized_file_are_refused(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="is a folder"):
        load_input_data(tmp_path)
    monkeypatch.setattr(input_data, "MAX_INPUT_BYTES", 10)
    with pytest.raises(BadInput, match="larger than the limit"):
        read({"data": [{"x": [1]}]})
