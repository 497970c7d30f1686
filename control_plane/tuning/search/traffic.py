"""Draws the requests of trials and of simulations."""

from dataclasses import dataclass

import numpy as np

from control_plane.load.schedule import LengthLimits, Schedule, draw_schedule, sample_schedule
from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload


@dataclass(frozen=True)
class Traffic:
    workload: Workload
    limits: LengthLimits
    mix: Mix

    def fresh(self, count: int, rate_rps: float, seed: int) -> Schedule:
        """As it comes, for a trial. A trace's stretch has its bursts, at a mean of just this rate."""
        if (trace := self.workload.replay) and trace.rate_rps:
            return self.even(count, rate_rps, seed)
        return sample_schedule(self.workload, self.limits, count, rate_rps, seed, self._shares)

    def even(self, count: int, rate_rps: float, seed: int) -> Schedule:
        """With exactly this rate and the whole range of lengths, which makes a long simulation less noisy."""
        random = np.random.default_rng(seed)
        return draw_schedule(self.workload, self.limits, count, rate_rps, random, self._shares)

    @property
    def _shares(self) -> list[float]:
        return [own.share for own in self.mix.classes]
