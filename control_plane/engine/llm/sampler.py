"""A request's own part in the choice of its tokens. The runtime makes the choices, a step's at once."""

import numpy as np

from control_plane.engine.runtimes.protocol import Draw
from control_plane.model_contract.sampling import Sampling


class Sampler:
    """Has a random generator of its own, so that a seed gives the same text in any batch."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        seed = None if sampling.seed is None else sampling.seed % 2**64
        self._random = None if sampling.greedy else np.random.default_rng(seed)

    def draw(self) -> Draw:
        if self._random is None:
            return Draw()
        return Draw(
            self._sampling.temperature, self._sampling.top_k, self._sampling.top_p, self._random.random()
        )
