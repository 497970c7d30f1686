import numpy as np
import pytest
from tokenizers import Tokenizer

from control_plane.load.schedule import LengthLimits, draw_schedule
from control_plane.load.texts import TextMaker
from control_plane.spec.workload import Workload


def draw(seed=0, total_tokens=4096, **workload):
    limits = LengthLimits(total_tokens, generates=True)
    return draw_schedule(Workload(**workload), limits, 20_000, 50, np.random.default_rng(seed))


@pytest.mark.parametrize(("arrivals", "variation"), [("constant", 0), ("poisson", 1), ("bursty", 2)])
def test_arrivals_have_their_rate_and_burstiness(arrivals, variation):
    gaps = np.diff(draw(arrivals=arrivals).at_s)
    assert gaps.min() >= 0 and gaps.mean() == pytest.approx(1 / 50, rel=0.002)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, abs=0.07)


def test_lengths_have_their_median_and_p95_and_fit_the_model():
    schedule = draw(prompt_tokens={"median": 48, "p95": 128}, output_tokens=7, total_tokens=200)
    assert np.percentile(schedule.prompt_tokens, [50, 95]) == pytest.approx([48, 128], abs=1)
    assert np.median(schedule.output_tokens) == 7 and schedule.output_tokens.min() == 1
    assert (schedule.prompt_tokens + schedule.output_tokens).max() == 200


def test_a_seed_repeats_a_schedule():
    assert draw(1).at_s.tolist() == draw(1).at_s.tolist() != draw(2).at_s.tolist()


@pytest.mark.parametrize("model", ["chat", "embed"])
def test_texts_are_unique_and_of_the_exact_length(tiny_repository, model):
    file = tiny_repository.weights_folder(model) / "tokenizer.json"
    maker, random = TextMaker(file), np.random.default_rng(0)
    texts = [maker.make(20, random) for _ in range(200)]
    assert len(set(texts)) == 200
    assert {len(encoded) for encoded in Tokenizer.from_file(str(file)).encode_batch(texts)} == {20}
