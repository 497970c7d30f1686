import numpy as np
import pytest
from tokenizers import Tokenizer

from control_plane.load.schedule import LengthLimits, draw_schedule
from control_plane.load.texts import TextMaker
from control_plane.spec.workload import Workload, parse_workload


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


def test_a_replay_keeps_a_traces_bursts_and_its_pairs_of_lengths():
    rows = [f"{10 * (n // 4) + n % 4 / 100},{n + 1},{2 * n + 2}" for n in range(400)]
    workload = parse_workload("\n".join(["arrived_at,input_tokens,output_tokens", *rows]).encode(), "t.csv")
    limits = LengthLimits(4096, generates=True)
    for count in (40, 400, 1000):
        schedule = draw_schedule(workload, limits, count, 2, np.random.default_rng(count))
        gaps = np.diff(schedule.at_s)
        assert (gaps < 0.01).mean() == pytest.approx(0.75, abs=0.03) and gaps.max() == pytest.approx(
            2, rel=0.05
        )
        assert schedule.at_s[-1] == pytest.approx(count / 2, abs=2.1)
        assert (schedule.output_tokens == 2 * schedule.prompt_tokens).all()
        assert set(np.diff(schedule.prompt_tokens)) <= {1, -399}


def test_classes_have_their_exact_shares():
    limits = LengthLimits(9, generates=False)
    schedule = draw_schedule(Workload(), limits, 1000, 1, np.random.default_rng(0), [0.3, 0.5, 0.2])
    assert np.bincount(schedule.classes).tolist() == [300, 500, 200]


def test_a_seed_repeats_a_schedule():
    assert draw(1).at_s.tolist() == draw(1).at_s.tolist() != draw(2).at_s.tolist()


@pytest.mark.parametrize("model", ["chat", "embed"])
def test_texts_are_unique_and_of_the_exact_length(tiny_repository, model):
    file = tiny_repository.weights_folder(model) / "tokenizer.json"
    maker, random = TextMaker(file), np.random.default_rng(0)
    texts = [maker.make(20, random) for _ in range(200)]
    assert len(set(texts)) == 200
    assert {len(encoded) for encoded in Tokenizer.from_file(str(file)).encode_batch(texts)} == {20}
