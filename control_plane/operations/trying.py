"""Watches a replica that has a config on probation."""

import asyncio
import time
from collections.abc import Callable

from control_plane.errors import HeadwayError
from control_plane.gateway.pipeline.pipeline import Pipeline
from control_plane.gateway.upstreams.replica import Replica
from control_plane.scheduling.control.probation import MissCount, has_failed

_BEFORE_S, _LOOK_S = 60.0, 0.5
# A model's first runs are slow, and a backlog may be left from the load.
_WARM_UP_SHARE, _MAX_WARM_UP_S = 0.1, 2.0


class CalledOff(HeadwayError):
    pass


async def try_out(
    pipeline: Pipeline,
    model: str,
    replica: Replica,
    began_at: float,
    seconds: float,
    called_off: Callable[[], str],
) -> tuple[bool, str]:
    """Whether attainment held, and that in words. `began_at` is from before the load."""
    observer, loaded_at, joins = pipeline.observer, time.monotonic(), replica.joins
    since = loaded_at + min(_WARM_UP_SHARE * seconds, _MAX_WARM_UP_S)
    before = MissCount.of(
        [each for each in observer.ended_since(model, began_at - _BEFORE_S) if each.ended_at < began_at]
    )
    moved_before = replica.moved_off[model]
    while True:
        await asyncio.sleep(min(_LOOK_S, seconds))
        now = time.monotonic()
        if reason := called_off():
            raise CalledOff(reason)
        if not replica.is_up or replica.joins != joins or replica not in pipeline.fleet.replicas:
            raise HeadwayError(f"{replica.name} stopped answering")
        if not replica.serves(model):
            return False, f"'{model}' died or hung on {replica.name}"
        if now < since:
            moved_before = replica.moved_off[model]
        served = [each for each in observer.ended_since(model, since) if each.arrived_at >= since]
        reference, against = before, "before"
        if any(each.serves(model) for each in pipeline.fleet.replicas if each is not replica):
            others = MissCount.of([each for each in served if each.replica not in ("", replica.name)])
            reference, against = (others, "on the other replicas") if others.requests else (before, against)
            served = [each for each in served if each.replica == replica.name]
        waiting = [each for each in replica.loads[model].unanswered if each.streams or not each.output_tokens]
        overdue = sum(now - each.sent_at > each.first_output_target_s for each in waiting)
        # Another replica's answer would otherwise hide this one's failure.
        moved = replica.moved_off[model] - moved_before
        tried, at_the_end = MissCount.of(served, overdue + moved), now >= loaded_at + seconds
        words = f"{tried} requests met their targets"
        words += f", against {reference} {against}" if reference.requests else ""
        if has_failed(tried, reference, at_the_end=at_the_end):
            return False, words
        if at_the_end and replica.loads[model].rows and replica.loads[model].heard_at < since and overdue:
            return False, f"it answered nothing in {seconds:g}s"
        if at_the_end:
            return True, words if tried.requests else "it loaded, and no request came to judge it by"
