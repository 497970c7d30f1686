import pytest

from control_plane.tuning.search.bracket import bracket


def search(highest, guess, **options):
    """On the rungs from 0 to 100."""
    tried = []
    found = bracket(
        lambda rung: tried.append(rung) or rung <= highest,
        guess,
        lambda rung, strides: None if (moved := min(max(rung + strides, 0), 100)) == rung else moved,
        lambda low, high: (low + high) // 2 if high - low > 1 else None,
        **options,
    )
    return found, tried


@pytest.mark.parametrize("guess", [0, 36, 37, 100])
@pytest.mark.parametrize(
    ("highest", "found"), [(36, (36, 37)), (0, (0, 1)), (-1, (None, 0)), (100, (100, None))]
)
def test_the_edge_is_found_from_any_guess(guess, highest, found):
    assert search(highest, guess)[0] == found


def test_strides_double_until_the_verdict_changes_and_runs_are_limited():
    assert search(20, 10) == ((20, 21), [10, 11, 13, 17, 25, 21, 19, 20])
    assert search(20, 10, max_runs=5) == ((17, 25), [10, 11, 13, 17, 25])
