"""The choice of a token from its logits."""

import numpy as np
from numpy.typing import NDArray

from control_plane.model_contract.sampling import Sampling


class Sampler:
    """Has a random generator of its own, so that a seed gives the same text in any batch."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        seed = None if sampling.seed is None else sampling.seed % 2**64
        self._random = None if sampling.greedy else np.random.default_rng(seed)

    def choose(self, logits: NDArray[np.float32]) -> int:
        if self._random is None:
            return int(logits.argmax())
        top_k, top_p = self._sampling.top_k, self._sampling.top_p
        weights = np.exp((logits - logits.max()) / np.float32(self._sampling.temperature))
        if 0 < top_k < len(weights):
            weights[weights < np.partition(weights, -top_k)[-top_k]] = 0
        if top_p < 1:
            total = weights.sum(dtype=np.float64)
            # Tokens under this floor together weigh less than what top_p cuts, so need no sorting.
            likely = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
            last = np.searchsorted(likely.cumsum(dtype=np.float64), top_p * total)
            weights[weights < likely[min(int(last), len(likely) - 1)]] = 0
        cumulative = weights.cumsum(dtype=np.float64)
        return int(np.searchsorted(cumulative, self._random.random() * cumulative[-1], side="right"))
