import math

import pytest

from control_plane.scheduling.admission.quota import Quota


def test_a_minutes_allowance_may_be_spent_at_once_and_then_refills_evenly():
    quota = Quota(60, None, None)
    assert not any(quota.take(0, now=1000) for _ in range(60))
    exceeded = quota.take(0, now=1000)
    assert (exceeded.setting, exceeded.retry_after_s) == ("requests_per_minute", pytest.approx(1))
    assert [quota.take(0, now=1002.5) is None for _ in range(3)] == [True, True, False]


def test_a_refusal_spends_nothing():
    quota = Quota(2, 100, 1)
    assert quota.take(101, 0).retry_after_s == math.inf
    assert quota.take(60, 0) is None
    assert quota.take(1, 0).setting == "max_concurrent"
    quota.refund(60, 0)
    for _ in range(2):
        assert quota.take(50, 0) is None
        quota.settle(50, 50, 0)
    assert quota.take(1, 0)


def test_tokens_are_settled_by_what_was_used():
    quota = Quota(None, 100, None)
    quota.take(90, 0)
    quota.settle(90, 10, 0)
    assert quota.take(90, 0) is None
    quota.settle(90, 140, 0)
    assert quota.take(50, 0).retry_after_s == pytest.approx(60)
