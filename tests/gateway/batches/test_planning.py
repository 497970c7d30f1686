import pytest

from control_plane.gateway.batches.planning import batch_class, expected_ends, is_late, lanes
from control_plane.gateway.batches.store import Batch
from control_plane.spec.sla import PRESETS, Sla


def running(name, tenant="us", expires_at=1000, **more):
    return Batch(
        name, tenant, 0, expires_at, 0, "", "", "", None, "in_progress", model="m", total=100, **more
    )


@pytest.mark.parametrize(
    ("own", "priorities"),
    [
        ({"attainment": "best effort", "priority": 7}, (8, 3)),
        ({"attainment": "90%", "priority": 7}, (8, 8)),
        ({"attainment": "best effort", "priority": 7, "per_model": {"m": {"attainment": "90%"}}}, (8, 8)),
        ({"attainment": "90%", "priority": 100}, (100, 100)),
    ],
)
def test_a_batch_is_never_above_a_class_with_a_target(own, priorities):
    classes = [*PRESETS.values(), Sla.model_validate({"name": "own", "latency": "1s"} | own)]
    made = [batch_class(classes, "m", is_raised=is_raised) for is_raised in (False, True)]
    assert tuple(sla.priority for sla in made) == priorities and not any(sla.attainment for sla in made)


def test_a_batch_ends_after_those_before_it_and_makes_them_late_with_it():
    first = running("first", expires_at=500, completed=50, lines_per_s=0.25, saved_at=95)
    second, other = running("second", expires_at=750), running("other", "them")
    assert lanes([second, other, first]) == [[first, second], [other]]
    assert expected_ends([second, other, first], 100) == {"first": 300, "second": 700}
    assert [is_late(lane, 100) for lane in ([first], [first, second], [other])] == [False, True, False]
    assert expected_ends([first], 200) == {}
