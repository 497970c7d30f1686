import math

import numpy as np
import pytest

from control_plane.scheduling.sla import is_met, percentile, slo_ratio, time_per_token_s, unstreamed_slo_ratio
from control_plane.spec.sla import Targets

INF = math.inf


@pytest.mark.parametrize(
    ("times_s", "targets_s", "ratio"),
    [
        ((0.25, 0.0), (0.5, INF), 0.5),
        ((0.5, 0.1), (0.5, 0.1), 1.0),
        ((0.25, 0.2), (0.5, 0.1), 2.0),
        ((1.5, 0.05), (0.5, 0.1), 3.0),
        ((9e9, 0.05), (INF, 0.1), 0.5),
        ((9e9, 9e9), (INF, INF), 0.0),
        ((INF, INF), (0.5, INF), INF),
        ((INF, INF), (INF, INF), INF),
    ],
)
def test_a_request_is_judged_by_its_worst_time_alone_or_in_an_array(times_s, targets_s, ratio):
    assert slo_ratio(*times_s, *targets_s) == ratio
    ratios = slo_ratio(*(np.array([seconds, 0.0]) for seconds in times_s), *targets_s, np.maximum)
    assert ratios.tolist() == [ratio, 0]
    assert is_met(ratios).tolist() == [ratio <= 1, True]


def test_a_request_without_an_answer_misses_even_where_no_target_applies():
    assert Targets(0.99).met_by(5.0, 0.0)
    assert not Targets(0.99).met_by(INF, INF)


def test_tpot_is_the_mean_of_the_gaps():
    assert time_per_token_s(1.0, 5) == 0.25
    assert time_per_token_s(0.0, 1) == 0


def test_an_unstreamed_generation_has_the_time_of_a_stream_that_just_met_its_targets():
    assert unstreamed_slo_ratio(1.5, 5, 0.5, 0.25) == 1
    assert unstreamed_slo_ratio(3.0, 5, 0.5, 0.25) == 2
    assert unstreamed_slo_ratio(3.0, 5, 0.5, INF) == 0


@pytest.mark.parametrize("share", [0.07, 0.5, 0.9, 0.95, 0.99])
@pytest.mark.parametrize("count", [1, 2, 20, 99, 100, 101])
def test_a_percentile_is_within_a_target_exactly_when_that_share_of_requests_is(share, count):
    allowed = Targets(share).allowed_misses(count)
    assert percentile([2.0] * allowed + [1.0] * (count - allowed), share) == 1
    assert percentile([2.0] * (allowed + 1) + [1.0] * (count - allowed - 1), share) == 2


def test_the_percentile_of_nothing_is_zero():
    assert percentile([], 0.5) == 0
