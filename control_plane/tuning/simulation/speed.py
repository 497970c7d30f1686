"""How fast the machine runs, against the measured costs."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np

_DEVIATIONS = np.random.default_rng(0).standard_normal(4099)


@dataclass(frozen=True)
class Speed:
    """Each slowdown lasts for one spell, in the order measured, and then they repeat."""

    slowdowns: tuple[float, ...] = (1.0,)
    spell_s: float = 3.0
    jitter: float = 0.0  # the standard deviation of the logarithm of one batch's time

    @property
    def mean_slowdown(self) -> float:
        return fmean(self.slowdowns)

    def slowdown_at(self, now: float) -> float:
        return self.slowdowns[int(now / self.spell_s) % len(self.slowdowns)]

    def jitters(self) -> list[float]:
        """Factors on one batch after another, with a mean of 1."""
        factors = np.exp(self.jitter * _DEVIATIONS)
        return list((factors / factors.mean()).tolist())

    def slowed(self, factor: float) -> Self:
        return replace(self, slowdowns=tuple(factor * slowdown for slowdown in self.slowdowns))

    def within(self, seconds: float) -> Self:
        """With spells short enough that a run of this length meets them all."""
        return replace(self, spell_s=min(self.spell_s, seconds / len(self.slowdowns)))
