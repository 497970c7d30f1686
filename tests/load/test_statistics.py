import numpy as np
import pytest

from control_plane.load.calls import Outcome
from control_plane.load.driver import Run
from control_plane.load.statistics import Timings, attainment_interval, driver_trouble
from control_plane.spec.mix import Mix, TrafficClass
from control_plane.spec.sla import Targets

TARGETS = Targets(0.99, ttft_s=5, tpot_s=0.1)


def timings(first_output_s):
    count = len(first_output_s)
    return Timings(np.arange(count) / 10, np.array(first_output_s, float), np.zeros(count))


def test_times_count_from_the_scheduled_send():
    outcome = Outcome(scheduled_at=10, sent_at=11, first_at=12, last_at=13, tokens=5, finished=True)
    assert (outcome.first_output_s, outcome.tpot_s) == (2, 0.25)


def test_an_unfinished_request_is_a_miss_however_well_it_began():
    run = Run([Outcome(scheduled_at=1, sent_at=1, first_at=1.1, last_at=1.2, tokens=5)], 1, 0, cut_short=True)
    assert Timings.of(run).misses(TARGETS) == Timings.of(run).misses(Targets(0.99, tpot_s=1)) == 1


def test_three_misses_in_three_hundred_pass_and_four_do_not():
    assert timings([9] * 3 + [1] * 297).passes(TARGETS)
    assert not timings([9] * 3 + [np.inf] + [1] * 296).passes(TARGETS)


@pytest.mark.parametrize("targets", [TARGETS, Targets(None, latency_s=10)])
def test_a_growing_backlog_fails_even_with_no_miss(targets):
    growing = timings(np.linspace(0.1, 3, 300))
    assert growing.misses(targets) == 0 and not growing.passes(targets)
    assert timings(np.random.default_rng(0).uniform(0.1, 1, 300)).passes(targets)


def test_each_class_of_a_mix_must_meet_its_own_share():
    mix = Mix((TrafficClass("a", 1, 0.1, Targets(0.9, latency_s=1)), TrafficClass("b", 2, 0.9, TARGETS)))
    classes = (np.arange(200) % 10 > 0).astype(np.int64)

    def run(late_in_a):
        waits_s = np.where(classes, 4.0, 0.5)
        waits_s[: 10 * late_in_a : 10] = 2
        return Timings(np.arange(200.0), waits_s, np.zeros(200), classes)

    assert run(2).meets(mix) and not run(3).meets(mix)
    assert mix.full_sample == 334


def test_the_interval_is_clopper_and_pearsons():
    assert attainment_interval(300, 300) == pytest.approx((0.025 ** (1 / 300), 1))
    assert attainment_interval(5, 10) == pytest.approx((0.187086, 0.812914), abs=1e-6)


def test_a_late_or_busy_driver_is_named():
    punctual, late = Outcome(scheduled_at=1, sent_at=1.001), Outcome(scheduled_at=1, sent_at=2)
    assert driver_trouble(Run([punctual] * 100, 10, 2, False), 5) is None
    assert "1000ms late" in driver_trouble(Run([punctual] * 95 + [late] * 5, 10, 2, False), 5)
    assert "95% of a core" in driver_trouble(Run([punctual] * 100, 10, 9.5, False), 5)


@pytest.mark.parametrize("targets", [Targets(None, ttft_s=10), Targets(0.8, ttft_s=1)])
def test_starving_a_few_requests_until_the_end_is_a_growing_backlog(targets):
    at_s, waits_s = np.arange(600.0), np.full(600, 0.1)
    waits_s[::10] = 3
    assert Timings(at_s, waits_s, 0 * at_s).passes(targets)
    waits_s[::10] = 620 - at_s[::10]
    assert not Timings(at_s, waits_s, 0 * at_s).passes(targets)
