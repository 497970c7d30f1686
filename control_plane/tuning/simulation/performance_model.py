"""A model's stand-in for the simulator: its measured costs, and the settings worth trying.

It is plain data, so it can be stored, and it needs no server.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import ClassVar, Generic

from control_plane.load.driver import Run
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings
from control_plane.spec.mix import Mix
from control_plane.tuning.settings import Settings

# The batch sizes that are commonly advised, by a class's priority.
_RULE_OF_THUMB_ROWS = ((4, 8, 16), (16, 32), (32, 64))


class PerformanceModel(ABC, Generic[Settings]):
    # Long enough for a backlog to show, and for a slow spell of the machine to be met.
    trial_s: ClassVar[float]
    rehearsal_s: ClassVar[float]
    search_s: ClassVar[float]

    limits: LengthLimits
    streams: bool
    base: Settings  # those of config.pbtxt

    @abstractmethod
    def candidates(self, previous: Settings, mix: Mix, *, may_lower: bool = False) -> list[Settings]:
        """The existing settings come first, and win ties."""

    @abstractmethod
    def rivals(self, settings: Settings, mix: Mix) -> list[Settings]:
        """The few that a quick search tries against these."""

    @abstractmethod
    def quick_requests(self, settings: Settings) -> int:
        """For one run of a quick search."""

    def variants(self, settings: Settings, mix: Mix) -> list[Settings]:
        """With Triton's own priority levels, for which a burst test must vouch."""
        return []

    def preference(self, settings: Settings, mix: Mix) -> float:
        """Below 1 for settings with a drawback, which must then be that much better to win."""
        return 1.0

    def knows(self, settings: Settings) -> bool:
        """Whether it has the costs to simulate them."""
        return True

    def least_requests(self, settings: Settings) -> int:
        """For a simulated run to reach a steady state."""
        return 12

    @abstractmethod
    def unbatched(self, settings: Settings) -> Settings: ...

    @abstractmethod
    def rule_of_thumb(self, mix: Mix) -> Settings | None: ...

    @abstractmethod
    def family(self, settings: Settings) -> Hashable:
        """Settings of one family behave much alike, so the search keeps only its best few."""

    @abstractmethod
    def shares_costs(self, one: Settings, other: Settings) -> bool:
        """Whether one cost model predicts both, so that a failure of one speaks against the other."""

    @abstractmethod
    def simulate(self, settings: Settings, schedule: Schedule, mix: Mix) -> Timings: ...

    @abstractmethod
    def learn(self, settings: Settings, schedule: Schedule, run: Run, mix: Mix) -> None:
        """Corrects the cost model by a live run."""

    def capacity_rps(self, settings: Settings, schedule: Schedule, mix: Mix) -> float:
        flood = schedule.at_rate(1e9)
        return len(flood) / float(self.simulate(settings, flood, mix).whole_s(flood.output_tokens).max())


def rule_of_thumb_rows(mix: Mix) -> tuple[int, ...]:
    return _RULE_OF_THUMB_ROWS[min(mix.priorities[0], len(_RULE_OF_THUMB_ROWS)) - 1]
