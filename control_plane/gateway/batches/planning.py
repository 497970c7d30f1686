"""Which batches run, in which class, and when each is expected to end."""

from collections import defaultdict
from collections.abc import Iterable

from control_plane.gateway.batches.store import Batch
from control_plane.spec.sla import PRESETS, Sla

_LEAST_URGENT = 100
# A batch is raised once it is expected to need more than this share of the time that it has left.
_SAFE_SHARE = 0.8
# A runner saves every few seconds, so an older pace is that of one that has stopped.
_STALE_S = 30.0
_MAX_FORECAST_S = 365 * 86_400.0


def batch_class(classes: Iterable[Sla], model: str, *, is_raised: bool) -> Sla:
    """Below every class, or if raised, just below every class that has an attainment target."""
    above = [
        sla.priority
        for sla in classes
        if not is_raised or sla.attainment or sla.targets(model, streaming=True).attainment
    ]
    priority = min(max(above, default=0) + 1, _LEAST_URGENT)
    return PRESETS["analytics"].model_copy(
        update={"name": "batch raised" if is_raised else "batch", "priority": priority}
    )


def lanes(batches: Iterable[Batch]) -> list[list[Batch]]:
    """A tenant's batches for one model run one after the other, by when they expire."""
    by_owner = defaultdict[tuple[str, str], list[Batch]](list)
    for batch in batches:
        if batch.status == "in_progress":
            by_owner[batch.tenant, batch.model].append(batch)
    return [sorted(lane, key=lambda batch: batch.expires_at) for lane in by_owner.values()]


def expected_ends(batches: Iterable[Batch], now: float) -> dict[str, float]:
    """By id, for those whose lane's pace is known."""
    ends_at = {}
    for lane in lanes(batches):
        lines_per_s, lines = sum(one.lines_per_s for one in lane if now - one.saved_at < _STALE_S), 0
        for batch in lane if lines_per_s else ():
            lines += batch.remaining
            ends_at[batch.id] = now + min(lines / lines_per_s, _MAX_FORECAST_S)
    return ends_at


def is_late(lane: list[Batch], now: float) -> bool:
    """Whether any of it may miss its window."""
    ends_at = expected_ends(lane, now)
    return any(ends_at.get(one.id, now) - now > _SAFE_SHARE * max(one.expires_at - now, 0) for one in lane)
