"""A device that splits its speed evenly between the models that have work, in simulated time."""

import random

import pytest

from control_plane.scheduling.admission.device import Device
from control_plane.scheduling.admission.request import QueuedRequest

TICK_S, TARGET_S = 0.002, 0.2


def run(urgent_rps, *, shaped, seconds=30):
    """Urgent requests take 50 ms alone, and bulk ones 4 ms. Sharing wastes half of the device."""
    device, draw = Device(), random.Random(1)
    work = {"urgent": {}, "bulk": {}}
    latencies_s, bulk_done = [], 0

    def send(model, request, now, seconds):
        request.sent_at, work[model][request] = now, seconds
        device.sent(model, request, now)

    for tick in range(round(seconds / TICK_S)):
        now = tick * TICK_S
        if draw.random() < urgent_rps * TICK_S:
            send("urgent", QueuedRequest("a", 1, 1, now, 1, first_output_target_s=TARGET_S), now, 0.05)
        while len(work["bulk"]) < 32:
            if shaped and not device.admits("bulk", QueuedRequest("a", 1, 3, now, 1), now):
                break
            send("bulk", QueuedRequest("a", 1, 3, now, 1), now, 0.004)
        speed = 0.25 if all(work.values()) else 1
        for model, queue in work.items():
            if request := next(iter(queue), None):
                queue[request] -= speed * TICK_S
                if queue[request] < 1e-9:
                    del queue[request]
                    device.ended(model, request, now + TICK_S, succeeded=True)
                    latencies_s += [now - request.arrived_at] * (model == "urgent")
                    bulk_done += model == "bulk"
    met = sum(seconds <= TARGET_S for seconds in latencies_s) / max(len(latencies_s), 1)
    return met, bulk_done * 0.004 / seconds


def test_a_flood_on_another_model_yields_to_urgent_requests_and_gets_most_of_the_rest():
    assert run(3, shaped=False)[0] < 0.6
    met, bulk_share = run(3, shaped=True)
    assert met >= 0.97
    assert bulk_share > 0.7


def test_alone_it_has_the_whole_device_and_under_overload_it_does_not_starve():
    assert run(0, shaped=True, seconds=3)[1] == pytest.approx(1, abs=0.01)
    assert run(30, shaped=True, seconds=10)[1] > 0.005


def test_an_engine_is_paced_only_while_more_urgent_work_is_about():
    device = Device()
    device.sent("chat", QueuedRequest("a", 1, 3, 0, 100), 0)
    assert device.pace("chat", 0) is None
    device.sent("embed", urgent := QueuedRequest("a", 1, 1, 0, 1, first_output_target_s=0.5), 0)
    assert device.pace("chat", 0) == (3, 0.25)
    assert device.pace("embed", 0) is None
    device.ended("embed", urgent, 0.45, succeeded=True)
    assert device.pace("chat", 1) == (3, 0.125)
    assert device.pace("chat", 10) is None
