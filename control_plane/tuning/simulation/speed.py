"""How fast the machine runs, against the measured costs."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self


@dataclass(frozen=True)
class Speed:
    """Each slowdown lasts for one spell, in the order measured, and then they repeat."""

    slowdowns: tuple[float, ...] = (1.0,)
    spell_s: float = 3.0

    @property
    def mean_slowdown(self) -> float:
        return fmean(self.slowdowns)

    def slowdown_at(self, now: float) -> float:
        return self.slowdowns[int(now / self.spell_s) % len(self.slowdowns)]

    def slowed(self, factor: float) -> Self:
        return replace(self, slowdowns=tuple(factor * slowdown for slowdown in self.slowdowns))

    def within(self, seconds: float) -> Self:
        """With spells short enough that a run of this length meets them all."""
        return replace(self, spell_s=min(self.spell_s, seconds / len(self.slowdowns)))
