from hypothesis import given
from hypothesis import strategies as st

from control_plane.scheduling.admission.merging import cut_into_calls, open_batch_rows

ROWS = st.lists(st.integers(1, 8), max_size=30)


def batches_of(calls, batch_rows):
    """As Triton makes them from a backlog."""
    batches = []
    for rows in calls:
        if batches and batches[-1] + rows <= batch_rows:
            batches[-1] += rows
        else:
            batches.append(rows)
    return batches


@given(ROWS, ROWS.filter(bool), st.integers(8, 20), st.integers(1, 20))
def test_merged_calls_make_the_batches_that_the_requests_would_have(
    in_flight, requests, batch_rows, max_rows
):
    cuts = cut_into_calls(requests, open_batch_rows(in_flight, batch_rows), batch_rows, max_rows)
    calls = [requests[cut] for cut in cuts]
    assert [rows for call in calls for rows in call] == requests
    assert all(len(call) == 1 or 0 < sum(call) <= max_rows for call in calls)
    merged = [*in_flight, *map(sum, calls)]
    assert batches_of(merged, batch_rows) == batches_of([*in_flight, *requests], batch_rows)


def test_requests_that_fit_one_batch_are_one_call():
    assert cut_into_calls([1] * 11, 5, 8, 8) == [slice(0, 3), slice(3, 11)]
