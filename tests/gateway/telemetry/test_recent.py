from control_plane.gateway.telemetry.recent import MAX_KEPT, RecentRequests
from control_plane.scheduling.control.observations import RequestRecord


def ended(at, outcome):
    return RequestRecord(at, at, "chat", outcome, None)


def test_a_flood_that_is_turned_away_crowds_out_no_other_request():
    worker, primary = RecentRequests(), RecentRequests()
    worker.note("m", first := ended(1, "ok"))
    for _ in range(MAX_KEPT + 1):
        worker.note("m", refused := ended(2, "queue_full"), was_turned_away=True)
    worker.note("m", last := ended(3, "would_miss"))
    for log, records in worker.take().items():
        primary.extend(log, list(records))
    assert primary.ended_since("m", 0, 10) == [last, first]
    assert primary.ended_since("m", 0, 3, with_turned_away=True) == [last, refused, refused]
    assert primary.ended_since("m", 2.5, with_turned_away=True) == [last]
