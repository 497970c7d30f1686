"""The search for a goodput: stride away from a guess until one rate passes and one fails, then close in."""

import itertools
import math
from collections.abc import Callable
from typing import TypeVar

Rate = TypeVar("Rate", int, float)  # requests a second, or a rung on a ladder of them


def bracket(
    passes: Callable[[Rate], bool],
    guess: Rate,
    beyond: Callable[[Rate, int], Rate | None],
    between: Callable[[Rate, Rate], Rate | None],
    max_runs: float = math.inf,
) -> tuple[Rate | None, Rate | None]:
    """The last rate that passed and the last that failed, where there was one.

    `beyond` takes a rate and the strides to move it by: 1, 2, 4 and so on, or below zero for a lower
    rate. `between` takes the rates that passed and failed. Either ends the search by giving None.
    """
    passing = failing = None
    rate: Rate | None = guess
    for runs in itertools.count():
        if rate is None or runs >= max_runs:
            break
        passing, failing = (rate, failing) if passes(rate) else (passing, rate)
        if passing is None or failing is None:
            rate = beyond(rate, 2**runs if failing is None else -(2**runs))
        else:
            rate = between(passing, failing)
    return passing, failing
