"""Judges a config on probation by its requests, against the targets and against the config before it."""

import math
from dataclasses import dataclass

from control_plane.scheduling.control.observations import Records

# How unlikely the misses must be by chance. The first is asked again and again, and so is stricter.
_EARLY_CHANCE, _FINAL_CHANCE = 1e-6, 1e-3
# Misses come in bunches, which chance alone does not explain, so a rate may be this much worse.
_TOLERATED_FACTOR = 1.5
_TOLERATED_SHARE = 0.02
_BEST_EFFORT_FAILURES = 0.01


@dataclass(frozen=True)
class MissCount:
    requests: int
    misses: int
    allowed: float  # misses, by the classes' targets

    @classmethod
    def of(cls, served: Records, overdue: int = 0) -> "MissCount":
        """A config can make good requests invalid, so those count. Best-effort work need only succeed."""
        counted = [record for record in served if record.met is not None or record.outcome in _INVALID]
        misses = sum(
            record.outcome != "ok" and not record.was_shed
            if record.allowed_misses is None
            else not record.met
            for record in counted
        )
        allowed = sum(record.allowed_misses or _BEST_EFFORT_FAILURES for record in counted)
        return cls(len(counted) + overdue, misses + overdue, allowed)

    @property
    def miss_share(self) -> float:
        return self.misses / self.requests if self.requests else 0.0

    def __str__(self) -> str:
        return f"{1 - self.miss_share:.1%} of {self.requests}"


_INVALID = ("invalid", "context_length_exceeded")


def has_failed(tried: MissCount, reference: MissCount, *, at_the_end: bool) -> bool:
    """A config is not blamed for an overload that the one before it met no better."""
    if not tried.misses:
        return False
    usual = max(tried.allowed / tried.requests, reference.miss_share)
    tolerated = min(_TOLERATED_FACTOR * usual + _TOLERATED_SHARE, (1 + usual) / 2)
    if tried.miss_share <= tolerated:
        return False
    # A stall of the machine can take a few seconds' requests with it, so only a rout ends it early.
    if not at_the_end and tried.miss_share < (1 + 3 * usual) / 4:
        return False
    return _chance(tried, tolerated) < (_FINAL_CHANCE if at_the_end else _EARLY_CHANCE)


def _chance(tally: MissCount, share: float) -> float:
    """Chernoff's bound on so many misses or more, if each request missed with this probability."""
    seen = tally.miss_share
    surprise = seen * math.log(seen / share)
    if seen < 1:
        surprise += (1 - seen) * math.log((1 - seen) / (1 - share))
    return math.exp(-tally.requests * surprise)
