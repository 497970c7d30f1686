"""Notices when requests have, for a long while, not been of the size that a config was chosen for."""

from collections.abc import Sequence

from control_plane.scheduling.control.observations import Served, mean

_FACTOR = 1.5
# Once it has drifted, it must come back this near before the wait begins anew.
_BACK_FACTOR = 1.3
_MIN_REQUESTS = 20
Lengths = tuple[float, float]  # the mean prompt and output, in tokens


class Drift:
    def __init__(self, planned: Lengths | None) -> None:
        """Without `planned`, the first traffic that it sees stands in."""
        self._planned = planned
        self._since: float | None = None

    def observe(self, now: float, recent: Sequence[Served], timeout_s: float) -> str | None:
        """Says how the traffic has changed, once for each lasting change."""
        answered = [each for each in recent if each.outcome == "ok"]
        if len(answered) < _MIN_REQUESTS:
            return None
        seen = mean([e.prompt_tokens for e in answered]), mean([e.output_tokens for e in answered])
        planned = self._planned = self._planned or seen
        factor = _FACTOR if self._since is None else _BACK_FACTOR
        changes = [
            f"{name} average {new:.0f} tokens, not {old:.0f}"
            for name, old, new in zip(("prompts", "answers"), planned, seen, strict=True)
            if old and new and not 1 / factor < new / old < factor
        ]
        if not changes:
            self._since = None
            return None
        self._since = now if self._since is None else self._since
        if now - self._since < timeout_s:
            return None
        self._planned, self._since = seen, None
        return ", and ".join(changes)
