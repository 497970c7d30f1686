import pytest

from control_plane.errors import BadInput
from control_plane.model_contract.sampling import Sampling, parse_sampling


def test_numbers_as_text_and_nulls_are_read():
    written = {"temperature": "0.5", "max_tokens": 8.0, "stop": "x", "seed": None}
    assert parse_sampling(written) == Sampling(max_tokens=8, temperature=0.5, stop=("x",))


@pytest.mark.parametrize(
    "written",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"max_tokens": True},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "warm"},
        {"top_p": 0},
        {"top_k": -2},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop": ["x"] * 17},
        {"stop": 3},
        {"ignore_eos": "no"},
        {"eos_after": 0},
    ],
)
def test_a_bad_value_names_its_parameter_and_rule(written):
    with pytest.raises(BadInput, match=f"{next(iter(written))} must be"):
        parse_sampling(written)
