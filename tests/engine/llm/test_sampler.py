import numpy as np
import pytest

from control_plane.engine.llm.sampler import Sampler
from control_plane.engine.runtimes.sampling import choose
from control_plane.model_contract.sampling import parse_sampling

LOGITS = np.log(np.array([0.1, 0.5, 0.15, 0.25], np.float32))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, np.array([0.01, 0.25, 0.0225, 0.0625]) / 0.345),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_k": 99}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_p": 0.8}, [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 2 / 3, 0, 1 / 3]),
    ],
)
def test_tokens_are_drawn_with_the_right_odds(written, expected):
    sampler = Sampler(parse_sampling({"seed": -1, **written}))
    shares = np.bincount([choose(LOGITS, sampler.draw()) for _ in range(4000)], minlength=4) / 4000
    assert shares == pytest.approx(expected, abs=0.025)
    assert (shares == 0).tolist() == (np.array(expected) == 0).tolist()
