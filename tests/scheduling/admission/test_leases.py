"""Gateways that share one in-flight limit, in simulated time."""

import random
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from control_plane.scheduling.admission.leases import Demand, Lease
from control_plane.scheduling.shares import GUARANTEED_SHARE

URGENT, BULK = 0, 2


class Holder:
    def __init__(self, name, weight):
        self.name, self.weight, self.lease = name, weight, Lease(name)
        self.queues = {URGENT: deque(), BULK: deque()}
        self.served = Counter()
        self.unread = None

    def backlog(self):
        return [Demand(level, sum(rows), rows[0], self.weight) for level, rows in self.queues.items() if rows]


class World:
    """A holder reads the claims that stood when it posted, but may do so many ticks later."""

    def __init__(self, limit, weights, seed=0, post_chance=0.5):
        self.limit, self.random, self.post_chance = limit, random.Random(seed), post_chance
        self.holders = [Holder(f"gateway-{n}", weight) for n, weight in enumerate(weights)]
        self.board, self.in_flight, self.now = {}, [], 0

    def tick(self):
        self.now += 1
        for flight in [flight for flight in self.in_flight if flight[0] <= self.now]:
            self.in_flight.remove(flight)
            flight[1].lease.ended(*flight[2:])
        for holder in self.random.sample(self.holders, len(self.holders)):
            if self.random.random() < self.post_chance:
                self._exchange(holder)
            self._send(holder)
        assert len(self.in_flight) == 1 or sum(flight[3] for flight in self.in_flight) <= self.limit

    def flood(self, holder, level):
        holder.queues[level].extend([1] * (2 * self.limit - len(holder.queues[level])))

    def _exchange(self, holder):
        if holder.unread is None:
            self.board[holder.name] = holder.lease.claim(self.limit, holder.backlog())
            holder.unread = {name: claim for name, claim in self.board.items() if name != holder.name}
        else:
            holder.lease.read(self.limit, holder.unread)
            holder.unread = None

    def _send(self, holder):
        for level, queue in holder.queues.items():
            while queue and holder.lease.admits(level, queue[0], self.limit):
                holder.lease.sent(level, rows := queue.popleft())
                holder.served[level] += rows
                self.in_flight.append((self.now + self.random.randint(20, 40), holder, level, rows))
            if queue:
                return


@settings(max_examples=60)
@given(st.integers(1, 24), st.integers(2, 5), st.sampled_from([0.1, 0.5, 1]), st.integers(0, 2**16))
def test_the_limit_holds_however_late_claims_are_read_and_all_are_served(limit, count, post_chance, seed):
    world = World(limit, [1 + n % 2 for n in range(count)], seed, post_chance)
    draw = world.random
    for _ in range(200):
        if draw.random() < 0.2:
            rows = draw.choice([1, 1, 2, draw.randint(1, limit + 2)])
            draw.choice(world.holders).queues[draw.choice([URGENT, BULK])].append(rows)
        world.tick()
    while any(holder.backlog() for holder in world.holders):
        world.tick()
        assert world.now < 20_000


def test_rows_go_by_weight_and_none_lie_idle():
    world = World(24, [2, 1])
    for _ in range(3000):
        for holder in world.holders:
            world.flood(holder, BULK)
        world.tick()
    two, one = (holder.served[BULK] for holder in world.holders)
    assert two / one == pytest.approx(2, rel=0.05)
    assert two + one > 0.97 * 24 * 3000 / 30


@pytest.mark.parametrize("own_urgent_every", [None, 10])
def test_bulk_work_gets_its_guaranteed_share_and_no_more_while_urgent_work_waits_elsewhere(own_urgent_every):
    world = World(8, [1, 1])
    busy, other = world.holders
    for now in range(12_000):
        world.flood(busy, URGENT)
        world.flood(other, BULK)
        if own_urgent_every and now % own_urgent_every == 0:
            other.queues[URGENT].append(1)
        world.tick()
    served = busy.served + other.served
    assert served[BULK] / served.total() == pytest.approx(GUARANTEED_SHARE, rel=0.3)


def test_bulk_work_takes_what_urgent_work_elsewhere_leaves():
    world = World(8, [1, 1])
    calm, other = world.holders
    for now in range(3000):
        if now % 30 == 0:
            calm.queues[URGENT].append(1)
        world.flood(other, BULK)
        world.tick()
    assert len(calm.queues[URGENT]) <= 1
    assert other.served[BULK] > 0.75 * 8 * 3000 / 30
