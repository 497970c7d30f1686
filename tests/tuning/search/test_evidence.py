"""The rule that proves or refutes a rate, on streams of misses whose true share is known."""

import numpy as np
import pytest

from control_plane.load.statistics import Timings
from control_plane.spec.mix import Mix
from control_plane.spec.sla import Targets
from control_plane.tuning.search.evidence import Tally, live_tallies, requests_to_settle, tallies

MIX = Mix.single(Targets(0.99, latency_s=1))


def looks(random, share, mean_burst):
    """The tally after each of 60 trials of 500 requests. Bursts have geometric sizes."""
    tally = Tally(0.01)
    for _ in range(60):
        bursts = random.geometric(1 / mean_burst, random.poisson(500 * share / mean_burst))
        yield (tally := tally + Tally(0.01, 500, bursts.sum(), (bursts**2).sum()))


def timings_of(at_s, latencies_s):
    return Timings(np.array(at_s, float), np.array(latencies_s, float), np.zeros(len(at_s)))


@pytest.mark.parametrize("mean_burst", [1, 4, 15])
def test_a_rate_at_the_very_edge_is_seldom_settled_however_often_it_is_looked_at(mean_burst):
    random, burst = np.random.default_rng(0), 2 * mean_burst - 1
    runs = [list(looks(random, 0.01, mean_burst)) for _ in range(300)]
    assert np.mean([any(tally.proves(burst) for tally in run) for run in runs]) <= 0.05
    assert np.mean([any(tally.refutes(burst) for tally in run) for run in runs]) <= 0.05


def test_a_rate_with_room_is_proven_and_one_without_is_refuted():
    random = np.random.default_rng(0)
    assert all(any(tally.proves(7) for tally in looks(random, 0.003, 4)) for _ in range(30))
    assert all(any(tally.refutes(7) for tally in looks(random, 0.03, 4)) for _ in range(30))


def test_three_misses_in_300_prove_nothing():
    assert not Tally(0.01, 300, 3, 3).proves(1)
    assert not Tally(0.01, 298).proves(1) and Tally(0.01, 450).proves(1)
    assert not Tally(0.01, 450).proves(5) and Tally(0.01, 5 * 450).proves(5)


def test_misses_that_share_a_backlog_are_one_burst():
    (tally,) = tallies(timings_of([0, 1, 2, 3, 50, 90], [2, 2, np.inf, 0.5, 2, 0.5]), MIX, answer_s=1)
    assert (tally.requests, tally.misses, tally.burst) == (6, 4, (3 * 3 + 1) / 4)


def test_the_nearer_the_edge_the_longer_the_proof():
    needed = [requests_to_settle(MIX, miss_ratio, 1) for miss_ratio in (0, 0.3, 0.6, 1)]
    assert 299 < needed[0] < needed[1] < needed[2] < needed[3] == np.inf


@pytest.mark.parametrize(("rate_rps", "is_overload"), [(4, False), (400, True)])
def test_a_backlog_counts_as_misses_only_if_chance_does_not_explain_it(rate_rps, is_overload):
    at_s = np.random.default_rng(0).exponential(1 / rate_rps, 30 * rate_rps).cumsum()
    mix = Mix.single(Targets(0.99, latency_s=4))
    (tally,) = live_tallies(timings_of(at_s, 0.1 + 0.06 * at_s), mix, answer_s=1)
    assert (tally.miss_ratio > 1) == is_overload
