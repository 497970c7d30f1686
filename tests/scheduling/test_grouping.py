from hypothesis import given
from hypothesis import strategies as st

from control_plane.scheduling.grouping import CALL_COST_TOKENS, group_by_length


def test_one_long_text_does_not_pad_the_short_ones():
    assert group_by_length([9, 400, 8, 10], max_rows=64) == [[2, 0, 3], [1]]


@given(st.lists(st.integers(1, 512), max_size=64), st.integers(1, 64))
def test_groups_cover_every_text_and_never_cost_more_than_no_batching(lengths, max_rows):
    groups = group_by_length(lengths, max_rows)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert all(
        len(group) <= max_rows and lengths[group[-1]] == max(lengths[i] for i in group) for group in groups
    )
    cost = sum(CALL_COST_TOKENS + len(group) * lengths[group[-1]] for group in groups)
    assert cost <= sum(lengths) + CALL_COST_TOKENS * len(lengths)
