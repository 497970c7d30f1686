"""What a live trial was to be, the requests that it draws, and what came of it."""

import base64
import math
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Generic

import numpy as np
from pydantic import BeforeValidator, PlainSerializer

from control_plane.load.schedule import LengthLimits, Schedule, draw_schedule, sample_schedule
from control_plane.load.statistics import Timings
from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload
from control_plane.tuning.result import Trial
from control_plane.tuning.settings import Settings


def _packed(column: list[float]) -> str:
    return base64.b64encode(zlib.compress(np.array(column, "<f8").tobytes(), 1)).decode()


def _unpacked(stored: Any) -> Any:
    if not isinstance(stored, str):
        return stored
    try:
        return np.frombuffer(zlib.decompress(base64.b64decode(stored)), "<f8").tolist()
    except zlib.error as error:
        raise ValueError(error) from None


# A journal is written after every trial, and a fast model's has millions of numbers: too many for JSON.
_Floats = Annotated[list[float], BeforeValidator(_unpacked), PlainSerializer(_packed)]
_Integers = Annotated[list[int], BeforeValidator(_unpacked), PlainSerializer(_packed)]


@dataclass(frozen=True)
class Plan(Generic[Settings]):
    settings: Settings
    rate_rps: float
    requests: int
    seed: int  # the two runs of a comparison share theirs
    # A comparison picks its winner by these arrivals, so they prove nothing of it.
    compares: bool = False
    # By class: past so many misses the verdict is clear, and the trial may end.
    max_misses: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Observation(Generic[Settings]):
    """Of the first requests of a plan, as far as their fate is known. A refused one has infinite times."""

    plan: Plan[Settings]
    trial: Trial
    at_s: _Floats
    first_output_s: _Floats
    tpot_s: _Floats
    classes: _Integers
    answer_s: float  # what nearly every answer took, start to end
    # By the budget, the load driver or a stall, so that its misses may not be the model's.
    disturbed: bool = False
    predicted_ms: dict[str, float] = field(default_factory=dict)

    @cached_property
    def timings(self) -> Timings:
        columns = (np.array(column, np.float64) for column in (self.at_s, self.first_output_s, self.tpot_s))
        at_s, first_output_s, tpot_s = columns
        return Timings(at_s, first_output_s, tpot_s, np.array(self.classes, np.int64))

    def is_of(self, settings: Settings, rate_rps: float) -> bool:
        return self.plan.settings == settings and math.isclose(self.plan.rate_rps, rate_rps)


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
