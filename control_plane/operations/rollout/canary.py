"""Watches a replica that has a config on probation."""

import asyncio
import time
from collections.abc import Callable

from control_plane.errors import HeadwayError
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.telemetry.recent import RecentRequests
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import Replica
from control_plane.scheduling.control.probation import MissCount, has_failed

_BEFORE_S, _LOOK_S = 60.0, 0.5
# A model's first runs are slow, and a backlog may be left from the load.
_WARM_UP_SHARE, _MAX_WARM_UP_S = 0.1, 2.0


class CalledOff(HeadwayError):
    pass


class Canary:
    def __init__(self, settings: LiveSettings, fleet: Fleet, recent: RecentRequests) -> None:
        self._settings, self._fleet, self._recent = settings, fleet, recent

    @property
    def default_s(self) -> float:
        return self._settings.file.limits.probation

    async def judge(
        self, model: str, replica: Replica, began_at: float, seconds: float, called_off: Callable[[], str]
    ) -> tuple[bool, str]:
        """Whether attainment held, and that in words. `began_at` is from before the load."""
        loaded_at, joins = time.monotonic(), replica.joins
        since = loaded_at + min(_WARM_UP_SHARE * seconds, _MAX_WARM_UP_S)
        before = MissCount.of(
            [
                record
                for record in self._recent.ended_since(model, began_at - _BEFORE_S, with_turned_away=True)
                if record.ended_at < began_at
            ]
        )
        moved_before = replica.moved_off[model]
        while True:
            await asyncio.sleep(min(_LOOK_S, seconds))
            now = time.monotonic()
            if reason := called_off():
                raise CalledOff(reason)
            if not replica.is_up or replica.joins != joins or replica not in self._fleet.replicas:
                raise HeadwayError(f"{replica.name} stopped answering")
            if not replica.serves(model):
                return False, f"'{model}' died or hung on {replica.name}"
            if now < since:
                moved_before = replica.moved_off[model]
            served = [
                record
                for record in self._recent.ended_since(model, since, with_turned_away=True)
                if record.arrived_at >= since
            ]
            reference, against = before, "before"
            if any(other.serves(model) for other in self._fleet.replicas if other is not replica):
                others = MissCount.of(
                    [record for record in served if record.replica not in ("", replica.name)]
                )
                if others.requests:
                    reference, against = others, "on the other replicas"
                served = [record for record in served if record.replica == replica.name]
            overdue = replica.overdue(model, now)
            # Another replica's answer would otherwise hide this one's failure.
            moved = replica.moved_off[model] - moved_before
            tried, at_the_end = MissCount.of(served, overdue + moved), now >= loaded_at + seconds
            words = f"{tried} requests met their targets"
            words += f", against {reference} {against}" if reference.requests else ""
            if has_failed(tried, reference, at_the_end=at_the_end):
                return False, words
            if at_the_end and replica.is_silent_since(model, since) and overdue:
                return False, f"it answered nothing in {seconds:g}s"
            if at_the_end:
                return True, words if tried.requests else "it loaded, and no request came to judge it by"
