import json

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from control_plane.errors import BadInput
from control_plane.load import tensor_values
from control_plane.load.tensor_maker import TensorMaker
from control_plane.spec.input_data import parse_input_data
from control_plane.spec.workload import Workload
from control_plane.triton.configs import parse_config

CONFIG = parse_config(
    """
    max_batch_size: 4
    input [
      { name: "ids" data_type: TYPE_INT32 dims: [-1] },
      { name: "attention_mask" data_type: TYPE_INT8 dims: [-1] },
      { name: "image" data_type: TYPE_BF16 dims: [3, -1, -1] optional: true },
      { name: "name" data_type: TYPE_STRING dims: [1] optional: true }
    ]""",
    "test",
)


def sent(maker, size=None):
    message = maker.message(size or maker.limits.sizes[0], 0, np.random.default_rng(0))
    request = service_pb2.ModelInferRequest.FromString(message.encoded)
    pairs = zip(request.inputs, request.raw_input_contents, strict=True)
    return {each.name: (list(each.shape), raw) for each, raw in pairs}


def from_data(*requests, **workload):
    data = parse_input_data(json.dumps({"data": requests}).encode(), "data.json")
    return TensorMaker("m", CONFIG, Workload(**workload), data)


def test_a_shape_may_name_only_its_variable_dimensions_and_carries_over_to_a_mask():
    tensors = sent(TensorMaker("m", CONFIG, Workload(shapes={"ids": [5], "image": [2, 4]})))
    assert {name: (shape, len(raw)) for name, (shape, raw) in tensors.items()} == {
        "ids": ([1, 5], 20),
        "attention_mask": ([1, 5], 5),
        "image": ([1, 3, 2, 4], 48),
    }
    assert tensors["attention_mask"][1] == b"\1" * 5


def test_an_unstated_dimension_is_assumed_aloud_or_takes_the_workloads_lengths():
    assert "assumed the shape [16] for 'ids'" in TensorMaker("m", CONFIG, Workload()).notes[0]
    maker = TensorMaker("m", CONFIG, Workload(prompt_tokens={"median": 9, "p95": 20}))
    assert sent(maker, 7)["ids"][0] == [1, 7] and not maker.sizes_mix


def test_given_values_arrive_exactly():
    image = {"content": [1.0, -2.0, 0.5], "shape": [3, 1, 1]}
    tensors = sent(from_data({"ids": [7, -8], "attention_mask": [1, 0], "image": image, "name": ["é"]}))
    assert tensors["ids"] == ([1, 2], np.array([7, -8], np.int32).tobytes())
    assert tensor_values.as_numbers(tensors["image"][1], "BF16").tolist() == [1, -2, 0.5]
    assert tensors["name"] == ([1, 1], b"\2\0\0\0\xc3\xa9")


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"ids": [1]}, "lacks the input 'attention_mask'"),
        ({"idz": [1]}, "did you mean 'ids'"),
        ({"ids": [1.5], "attention_mask": [1]}, "1.5 is not a valid INT32"),
        ({"ids": [1], "attention_mask": [300]}, "300 is not a valid INT8"),
        ({"ids": {"content": [1, 2], "shape": [3]}, "attention_mask": [1]}, "2 values"),
    ],
)
def test_data_that_does_not_fit_is_refused(request_, words):
    with pytest.raises(BadInput, match=words):
        from_data(request_)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"data": [{"image": [1] * 12, "shape": [3, 2, 2]}]}, "the key 'shape' stands among the inputs"),
        ({"data": [{"image": [1] * 12, "image_dims": [3, 2, 2]}]}, "the key 'image_dims' stands among"),
        ({"data": [{"image": [1] * 12}], "shape": [3, 2, 2]}, "the 'shape' beside \"data\" is not read"),
    ],
)
def test_a_shape_in_the_wrong_place_is_named(document, words):
    data = parse_input_data(json.dumps(document).encode(), "data.json")
    with pytest.raises(BadInput, match=words) as refusal:
        TensorMaker("m", CONFIG, Workload(), data)
    assert '"image": {"content": [...], "shape": [...]}' in str(refusal.value)


def test_a_shape_that_does_not_fit_is_refused():
    with pytest.raises(BadInput, match=r"\[4, 2, 2\] does not fit the input 'image'"):
        TensorMaker("m", CONFIG, Workload(shapes={"image": [4, 2, 2]}))
