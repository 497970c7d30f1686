"""Where to cut a run of compatible requests into merged calls.

Triton's batcher joins calls in order and never splits one. So with batches of 8, calls of 5, 5 and 6 rows
run as three batches, and under a backlog each is replaced by another of its size, for ever. Calls are
therefore cut where Triton's batches end, and the batches are those that the requests would have made alone.
"""

from collections.abc import Iterable, Sequence


def open_batch_rows(calls_in_flight: Iterable[int], batch_rows: int) -> int:
    """The rows in the last batch that these calls make, given in the order sent."""
    rows = 0
    for call_rows in calls_in_flight:
        rows = call_rows if rows + call_rows > batch_rows else rows + call_rows
    return rows


def cut_into_calls(requests: Sequence[int], open_rows: int, batch_rows: int, max_rows: int) -> list[slice]:
    """`requests` are their rows. No call has over `max_rows`, unless it is one request."""
    calls, start, call_rows = [], 0, 0
    for index, rows in enumerate(requests):
        starts_batch = open_rows + rows > batch_rows
        if index and (starts_batch or call_rows + rows > max_rows):
            calls.append(slice(start, index))
            start, call_rows = index, 0
        call_rows += rows
        open_rows = rows if starts_batch else open_rows + rows
    return [*calls, slice(start, len(requests))]
