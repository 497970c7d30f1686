"""Splits a batch of texts into groups of like length, so that few tokens are padding."""

from collections.abc import Sequence

# One more call to the encoder costs about as much as this many tokens.
CALL_COST_TOKENS = 20
# Larger calls are no faster a token, and their activations fall out of the CPU's cache.
MAX_GROUP_TOKENS = 2048


def group_by_length(lengths: Sequence[int], max_rows: int) -> list[list[int]]:
    """The cheapest split, as indices into `lengths`. Each group ends with its longest text."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    # best[end]: the least cost of the `end` shortest texts, and where its last group starts.
    best = [(0, 0)]
    for end, index in enumerate(order, 1):
        width = lengths[index]
        rows = min(max_rows, max(1, MAX_GROUP_TOKENS // max(width, 1)))
        best.append(
            min(
                (best[start][0] + CALL_COST_TOKENS + (end - start) * width, start)
                for start in range(max(0, end - rows), end)
            )
        )
    groups = []
    end = len(order)
    while end:
        start = best[end][1]
        groups.append(order[start:end])
        end = start
    return groups[::-1]
