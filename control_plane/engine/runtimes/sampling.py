"""The choice of a token from its logits. `native/c/sampling.c` does the same for a whole step."""

import numpy as np
from numpy.typing import NDArray

from control_plane.engine.runtimes.protocol import Draw


def choose(logits: NDArray[np.float32], draw: Draw) -> int:
    temperature, top_k, top_p, uniform = draw
    if not temperature:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / np.float32(temperature))
    if 0 < top_k < len(weights):
        weights[weights < np.partition(weights, -top_k)[-top_k]] = 0
    if top_p < 1:
        total = weights.sum(dtype=np.float64)
        # Tokens under this floor together weigh less than what top_p cuts, so need no sorting.
        likely = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
        last = np.searchsorted(likely.cumsum(dtype=np.float64), top_p * total)
        weights[weights < likely[min(int(last), len(likely) - 1)]] = 0
    cumulative = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(cumulative, uniform * cumulative[-1], side="right"))
