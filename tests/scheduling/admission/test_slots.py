import pytest

from control_plane.scheduling.admission.queue import llm_in_flight
from control_plane.scheduling.admission.slots import ServerLoad, SlotFinder


def flooded(finder, cap, kv_used=0.5, readings=8):
    """The gateway sends all that its limit allows."""
    for _ in range(readings):
        sent = llm_in_flight(finder.slots)
        finder.observe(ServerLoad(min(sent, cap), max(sent - cap, 0), kv_used))
    return finder.slots


@pytest.mark.parametrize("cap", [1, 16, 256, 1024])
def test_a_flood_shows_the_servers_cap(cap):
    assert flooded(SlotFinder(), cap) == cap


def test_a_wait_for_prefill_is_no_cap_and_a_wrong_one_is_unlearnt():
    finder = SlotFinder()
    for running in (5, 9, 14):
        finder.observe(ServerLoad(running, 40, 0.1))
    assert finder.slots == 256
    finder.observe(ServerLoad(14, 40, 0.1))
    assert (finder.slots, flooded(finder, 64)) == (14, 64)


def test_a_full_cache_caps_it_only_while_it_is_full():
    finder = SlotFinder()
    assert [flooded(finder, cap, kv_used) for cap, kv_used in ((128, 0.5), (20, 0.99), (128, 0.6))] == [
        128,
        20,
        128,
    ]
