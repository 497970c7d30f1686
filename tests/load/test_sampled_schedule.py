import json

import numpy as np
import pytest

from control_plane.load.schedule import LengthLimits, sample_schedule
from control_plane.spec.trace import TraceOptions
from control_plane.spec.workload import Workload, parse_workload

LIMITS = LengthLimits(4096, generates=True)


def traced(ids, lengths, **options):
    rows = [
        {"timestamp": at * at, "input_length": length, "output_length": at + 1, "hash_ids": each}
        for at, (each, length) in enumerate(zip(ids, lengths, strict=True))
    ]
    return parse_workload(json.dumps(rows).encode(), "t.json", TraceOptions(**options))


def requests(schedule):
    columns = (schedule.prompt_tokens, schedule.output_tokens, schedule.classes)
    return list(
        zip(*(each.tolist() for each in columns), map(schedule.prefix, range(len(schedule))), strict=True)
    )


@pytest.mark.parametrize(("arrivals", "variation"), [("constant", 0), ("poisson", 1), ("bursty", 2)])
def test_a_short_draw_varies_as_its_process_does(arrivals, variation):
    spans_s = [
        sample_schedule(Workload(arrivals=arrivals), LIMITS, 100, 10, seed).at_s[-1] for seed in range(500)
    ]
    assert np.mean(spans_s) == pytest.approx(10, rel=0.03)
    assert np.std(spans_s) == pytest.approx(variation, abs=0.2)


def test_lengths_and_classes_are_independent_draws():
    schedule = sample_schedule(Workload(), LIMITS, 100_000, 1, 0, [0.3, 0.7])
    assert np.percentile(schedule.output_tokens, [50, 95]) == pytest.approx([24, 64], abs=1)
    assert schedule.classes.mean() == pytest.approx(0.7, abs=0.01)
    assert abs(np.corrcoef(schedule.prompt_tokens, schedule.output_tokens)[0, 1]) < 0.02
    long_ones = {(sample_schedule(Workload(), LIMITS, 100, 1, n).prompt_tokens > 64).sum() for n in range(50)}
    assert len(long_ones) > 5


@pytest.mark.parametrize(
    ("workload", "limits"),
    [
        (Workload(arrivals="bursty", shared_prefix={"tokens": 50, "groups": 3}), LIMITS),
        (Workload(), LengthLimits(9, generates=False, sizes=(1, 2, 3))),
        (traced([[0, n] for n in range(1, 31)], [1000] * 30), LIMITS),
    ],
)
def test_a_seed_gives_the_same_requests_at_any_rate_and_count(workload, limits):
    short, long, other = (
        sample_schedule(workload, limits, count, rate_rps, seed, [0.5, 0.5])
        for count, rate_rps, seed in ((21, 2, 1), (99, 8, 1), (21, 2, 2))
    )
    assert requests(short) == requests(long)[:21] != requests(other)
    assert short.at_s == pytest.approx(4 * long.at_s[:21])
    assert long.duration_s >= long.at_s[-1]
    assert requests(long.middle(9)) == requests(long)[45:54]


def test_a_window_of_a_trace_keeps_its_own_rate():
    workload = traced([None] * 100, [9] * 100)
    spans_s = [sample_schedule(workload, LIMITS, 11, 1, seed).at_s[-1] for seed in range(300)]
    assert min(spans_s) < 2 and max(spans_s) > 18 and np.mean(spans_s) == pytest.approx(10, rel=0.1)


def test_max_tokens_is_the_longest_answer_within_the_context():
    limits = LengthLimits(200, generates=True)
    schedule = sample_schedule(Workload(), limits, 20_000, 1, 0)
    assert schedule.max_tokens(limits).tolist() == np.minimum(152, 200 - schedule.prompt_tokens).tolist()
    assert (
        sample_schedule(traced([None] * 70, [9] * 70), limits, 3, 1, 0).max_tokens(limits).tolist()
        == [70] * 3
    )


def test_a_shared_prefix_is_part_of_every_prompt():
    workload = Workload(prompt_tokens={"median": 60, "p95": 200}, shared_prefix={"tokens": 50, "groups": 3})
    schedule = sample_schedule(workload, LIMITS, 500, 1, 0)
    assert set(schedule.prefixes) == {((group, 50),) for group in range(3)}
    assert schedule.prompt_tokens.min() == 51
    assert not sample_schedule(workload, LengthLimits(512, generates=False), 5, 1, 0).prefixes


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({}, [16, 16, 8]), ({"length_scale": 0.1}, [2, 1, 1]), ({"max_prompt_tokens": 20}, [16, 4])],
)
def test_a_traces_blocks_are_scaled_and_clipped_with_its_prompts(options, tokens):
    schedule = sample_schedule(traced([[1, 2, 3]] * 2, [40] * 2, **options), LIMITS, 1, 1, 0)
    assert [count for _, count in schedule.prefix(0)] == tokens


def test_a_block_is_shared_only_after_the_same_blocks_and_within_a_lap():
    schedule = sample_schedule(traced([[1, 2], [1, 3], [4, 2]], [32] * 3), LIMITS, 9, 1, 0)
    first = schedule.output_tokens.tolist().index(1)
    one, two, three, again = map(schedule.prefix, range(first, first + 4))
    assert one[0] == two[0] and len({*one, *two, *three, *again}) == 7
