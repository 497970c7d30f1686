"""A model as the simulator knows it: its measured costs, and the settings worth trying.

It is plain data, so it can be stored, and it needs no server.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import ClassVar, Generic

from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings
from control_plane.spec.mix import Mix
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.costs import Speed
from control_plane.tuning.simulation.overheads import Overheads

# The batch sizes that are commonly advised, by a class's priority.
_RULE_OF_THUMB_ROWS = ((4, 8, 16), (16, 32), (32, 64))


class PerformanceModel(ABC, Generic[Settings]):
    # A run of so many requests takes about half a second to simulate.
    long_run_requests: ClassVar[int]
    # The most of a tune's budget that such a run may take. A tune makes about fifty.
    long_run_share: ClassVar[float] = 1 / 300
    # The standard error of a goodput that is left after calibration, from all that is not simulated.
    structural_error: ClassVar[float]

    limits: LengthLimits
    streams: bool
    base: Settings  # those of config.pbtxt
    overheads: Overheads

    @property
    def is_sound(self) -> bool:
        """Whether the numbers of one that was read from a file make sense."""
        return True

    @abstractmethod
    def settings_in(self, parts: Parts) -> Settings: ...

    @abstractmethod
    def configs_with(self, parts: Parts, settings: Settings, mix: Mix) -> Configs: ...

    @abstractmethod
    def candidates(self, previous: Settings, mix: Mix, *, may_lower: bool = False) -> list[Settings]:
        """First come the previous settings, or the nearest to them that the SLA and the probes allow."""

    def refinements(self, settings: Settings, in_force: Settings, mix: Mix) -> list[Settings]:
        """Those that are worth trying only around the best candidate."""
        return []

    @abstractmethod
    def rivals(self, settings: Settings, mix: Mix) -> list[Settings]:
        """The few that a quick search tries against these."""

    def variants(self, settings: Settings, mix: Mix) -> list[Settings]:
        """With Triton's own priority levels, for which a burst test must vouch."""
        return []

    def preference(self, settings: Settings) -> float:
        """Below 1 for settings with a drawback, which must then be that much better to win."""
        return 1.0

    def knows(self, settings: Settings) -> bool:
        """Whether it has the costs to simulate them."""
        return True

    @abstractmethod
    def min_requests(self, settings: Settings) -> int:
        """For a simulated run to reach a steady state."""

    @abstractmethod
    def unbatched(self, settings: Settings) -> Settings: ...

    @abstractmethod
    def rule_of_thumb(self, mix: Mix) -> Settings | None: ...

    def family(self, settings: Settings) -> Hashable:
        """The settings of one family share their costs, so a run of one calibrates the others."""
        return None

    @abstractmethod
    def stored_slowdowns(self, settings: Settings) -> list[float]:
        """What the last tune's calibration left for their family. It is the stored list itself."""

    @abstractmethod
    def simulate(
        self, settings: Settings, schedule: Schedule, mix: Mix, speed: Speed, overheads: Overheads
    ) -> Timings:
        """With `overheads` in place of its own."""

    @abstractmethod
    def capacity_rps(self, settings: Settings, schedule: Schedule, mix: Mix) -> float:
        """What the model gets through when it is never short of work, at the measured costs."""


def rule_of_thumb_rows(mix: Mix) -> tuple[int, ...]:
    return _RULE_OF_THUMB_ROWS[min(mix.priorities[0], len(_RULE_OF_THUMB_ROWS)) - 1]
