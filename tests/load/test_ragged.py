"""Whether requests of different shapes share a batch inside an ensemble."""

import json

import pytest

from control_plane.load.tensor_maker import TensorMaker
from control_plane.spec.input_data import parse_input_data
from control_plane.spec.workload import Workload
from control_plane.triton.repository import Repository
from tests.support.repositories import RAGGED, add_chain, add_model

LENGTHS = Workload(prompt_tokens={"median": 9, "p95": 20})


@pytest.fixture
def maker_for(tmp_path):
    add_model(tmp_path, "ragged", flag=RAGGED)
    add_model(tmp_path, "rigid")
    add_chain(tmp_path, "inner", "ragged")

    def maker(*members, flag="", workload=LENGTHS, data=None):
        add_chain(tmp_path, "top", *members, flag=flag)
        repository = Repository(tmp_path)
        configs = {name: repository.config(name) for name in repository.with_dependencies(["top"])}
        return TensorMaker("top", configs["top"], workload, data, members=configs)

    return maker


@pytest.mark.parametrize("member", ["ragged", "inner"])
def test_the_flag_counts_on_a_member_at_any_depth(maker_for, member):
    maker = maker_for(member)
    assert maker.sizes_mix and not maker.notes


def test_the_flag_does_nothing_on_the_ensemble(maker_for):
    maker = maker_for("rigid", flag=RAGGED)
    assert not maker.sizes_mix
    assert "it belongs on the input 'x' in rigid/config.pbtxt" in maker.notes[-1]


def test_lengths_carry_over_to_later_members(maker_for):
    maker = maker_for("ragged", "rigid")
    assert maker.sizes_mix_in("ragged") and not maker.sizes_mix_in("rigid")
    assert "'rigid' has no allow_ragged_batch on 'x'" in maker.notes[0]


@pytest.mark.parametrize(("second", "mix"), [([3, 4], True), ([3], False)])
def test_given_inputs_need_the_flag_only_if_their_shapes_differ(maker_for, second, mix):
    data = parse_input_data(json.dumps({"data": [{"x": [1, 2]}, {"x": second}]}).encode(), "data.json")
    assert maker_for("rigid", workload=Workload(), data=data).sizes_mix == mix
