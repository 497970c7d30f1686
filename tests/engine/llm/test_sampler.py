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


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"presence_penalty": 0.5}, [2, 0.5, -1.5, -2]),
        ({"frequency_penalty": 0.5}, [2, 0, -1.5, -2]),
        ({"repetition_penalty": 2}, [1, 0.5, -2, -2]),
        ({"logit_bias": {"3": 7, "0": -1}}, [1, 1, -1, 5]),
        ({"min_p": 0.3}, [2, 1, -np.inf, -np.inf]),
        ({"min_p": 0.3, "temperature": 0.5}, [2, -np.inf, -np.inf, -np.inf]),
    ],
)
def test_logits_are_adjusted_for_a_prompt_of_token_0_and_an_answer_of_1_1_2(written, expected):
    sampler, logits = Sampler(parse_sampling(written), [0]), np.array([2, 1, -1, -2], np.float32)
    for token in (1, 1, 2):
        sampler.accept(token)
    sampler.adjust(logits)
    assert logits.tolist() == expected
