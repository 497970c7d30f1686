"""The search for a goodput: stride away from a guess until one rate passes and one fails, then close in."""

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
    runs = 0
    while rate is not None and runs < max_runs:
        passing, failing = (rate, failing) if passes(rate) else (passing, rate)
        if passing is None or failing is None:
            rate = beyond(rate, 2**runs if failing is None else -(2**runs))
        else:
            rate = between(passing, failing)
        runs += 1
    return passing, failing
