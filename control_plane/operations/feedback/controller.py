"""Runs the feedback loop: the quick adjustments, and a new plan when the traffic has drifted."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from control_plane.errors import HeadwayError
from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.model import Model
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.telemetry.recent import RecentRequests
from control_plane.operations.feedback.designer import Designer
from control_plane.operations.feedback.engines import Engines
from control_plane.operations.rollout.releases import new_release
from control_plane.operations.rollout.rollouts import Rollouts
from control_plane.scheduling.control.feedback import WINDOW_S, Feedback, Setting
from control_plane.scheduling.control.observations import RequestRecord
from control_plane.scheduling.control.traffic import Drift
from control_plane.scheduling.sla import percentile
from control_plane.spec.mix import MAX_CLASSES, SlaMix
from control_plane.spec.workload import Lengths, Workload
from control_plane.triton.configs import parse_config
from control_plane.triton.history import Entry
from control_plane.triton.provenance import tuned_lengths

# A new plan must be predicted to carry this much more.
MIN_GAIN = 1.1
_DRIFT_WINDOW_S, _MAX_LOOKED_AT, _THOROUGHNESS = 60.0, 2000, 7


@dataclass
class _Loop:
    model: Model
    feedback: Feedback | None
    drift: Drift


class Controller:
    def __init__(
        self,
        settings: LiveSettings,
        catalog: Catalog,
        recent: RecentRequests,
        engines: Engines,
        rollouts: Rollouts,
        designer: Designer,
    ) -> None:
        self._settings, self._catalog, self._recent = settings, catalog, recent
        self._engines, self._rollouts, self._designer = engines, rollouts, designer
        self._history = rollouts.history
        self._loops: dict[str, _Loop] = {}
        self._drifted: asyncio.Queue[tuple[str, str, list[RequestRecord]]] = asyncio.Queue()
        self.is_allowed = True

    @property
    def is_on(self) -> bool:
        return self.is_allowed and self._settings.file.feedback.enabled

    def turn(self, now: float) -> None:
        for name, model in list(self._catalog.models.items()):
            rollout = self._rollouts.current
            if not self.is_on or (rollout and rollout.model == name):
                self._stop(model, "a rollout began" if self.is_on else "the loop was turned off")
                continue
            configured = self._configured(model)
            loop = self._loops.get(name)
            if (
                not loop
                or loop.model is not model
                or (loop.feedback and loop.feedback.configured) != configured
            ):
                self._stop(model, "its settings changed")
                drift = Drift(tuned_lengths(model.info.config))
                loop = self._loops[name] = _Loop(
                    model, Feedback(configured, now) if configured else None, drift
                )
            recent = self._recent.ended_since(name, now - _DRIFT_WINDOW_S, _MAX_LOOKED_AT)
            if loop.feedback:
                self._adjust(model, loop.feedback, now, [e for e in recent if e.ended_at > now - WINDOW_S])
            if how := loop.drift.observe(now, recent, self._settings.file.feedback.replan_after):
                self._drifted.put_nowait((name, how, recent))

    async def keep_replanning(self) -> None:
        while True:
            model, how, recent = await self._drifted.get()
            try:
                await self._replan(model, how, recent)
            except (HeadwayError, RequestError) as error:
                self._history.record(Entry(model, "replan", "failed", "a new plan", f"{how}, but {error}"))

    def _configured(self, model: Model) -> dict[Setting, int] | None:
        """A limit that the settings file states is the user's last word."""
        if model.info.adjustable:
            return dict(model.info.adjustable)
        if model.info.streams or self._settings.file.model(model.info.name).max_in_flight:
            return None
        return {"max_in_flight": model.info.limit_rows}

    def _adjust(self, model: Model, feedback: Feedback, now: float, recent: list[RequestRecord]) -> None:
        name = model.info.name
        if change := feedback.observe(now, recent, self._engines.reading(name)):
            model.adjusted = {key: n for key, n in feedback.values.items() if n != feedback.configured[key]}
            self._catalog.resize()
            summary = f"{change.setting} from {change.before} to {change.after}"
            self._history.record(Entry(name, "feedback", "adjusted", summary, change.reason))

    def _stop(self, model: Model, reason: str) -> None:
        self._loops.pop(model.info.name, None)
        if model.adjusted:
            summary, model.adjusted = f"{', '.join(model.adjusted)} as configured", {}
            self._catalog.resize()
            self._history.record(Entry(model.info.name, "feedback", "adjusted", summary, reason))

    async def _replan(self, name: str, how: str, recent: list[RequestRecord]) -> None:
        classes = self._settings.config.classes
        counts = Counter(record.sla.lower() for record in recent if record.sla.lower() in classes)
        shares = [
            (classes[sla], float(n)) for sla, n in counts.most_common(MAX_CLASSES) if n > len(recent) / 200
        ]
        design = await self._designer.design(name, SlaMix.weighted(shares), _workload(recent), _THOROUGHNESS)
        predicted = (
            f"predicted {design.goodput_rps:.3g} requests/s, against {design.present_rps:.3g} as it is"
        )
        if not design.goodput_rps or design.goodput_rps < MIN_GAIN * design.present_rps:
            self._history.record(
                Entry(name, "replan", "unchanged", "the config stays", f"{how}; {predicted}")
            )
            return
        summary = ", ".join(f"{key} {value}" for key, value in design.settings.items())
        configs = {model: parse_config(text, model) for model, text in design.configs.items()}
        info = (await self._catalog.get(name)).info
        release = self._history.recommended[name] = new_release(summary, info, configs, None)
        self._history.record(Entry(name, "replan", "recommended", summary, f"{how}; {predicted}"))
        if self._settings.file.feedback.apply:
            await self._rollouts.apply(name, release, None, lambda _: None)


def _workload(recent: list[RequestRecord]) -> Workload:
    lengths = {}
    for key in ("prompt_tokens", "output_tokens"):
        if seen := [
            tokens for record in recent if record.outcome == "ok" and (tokens := getattr(record, key))
        ]:
            lengths[key] = Lengths(median=round(percentile(seen, 0.5)), p95=round(percentile(seen, 0.95)))
    return Workload.model_validate(lengths)
