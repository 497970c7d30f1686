"""Tunes models from start to finish: profile, simulate, verify, and write their configs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np

from control_plane.errors import BadInput, HeadwayError
from control_plane.tuning.budget import Budget
from control_plane.tuning.job import Job, plan_jobs
from control_plane.tuning.kinds.batcher.settings import BatchSettings
from control_plane.tuning.kinds.external_llm.performance import SequenceSettings
from control_plane.tuning.kinds.llm.performance import StepSettings
from control_plane.tuning.kinds.opening import notes_of, opened, setup_of
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.request import MIN_BUDGET_S, TuneRequest
from control_plane.tuning.result import Comparison, LiveTrial, TuneResult
from control_plane.tuning.search.attempts import Attempt, Attempts
from control_plane.tuning.search.candidates import Prediction, Search
from control_plane.tuning.search.verification import MARGIN, Verification
from control_plane.tuning.settings import Settings
from control_plane.tuning.storage.stored import (
    AnyPerformance,
    Profile,
    Stored,
    digest,
    journal_path,
    measurement_key,
    model_key,
    stored_profile,
)
from control_plane.tuning.storage.tuned_configs import config_texts, write_configs

Progress = Callable[[str], None]
_SEARCH_SHARE = 0.08
_REHEARSAL_SHARE = 0.06
# Triton's own priority levels are worth a burst test only if they gain this much.
_LEVELS_GAIN = 1.03
_CURVE_POINTS = 12


@dataclass
class _Journal:
    profile: Profile
    attempts: list[Attempt[BatchSettings]] | list[Attempt[StepSettings]] | list[Attempt[SequenceSettings]]


def tune_models(request: TuneRequest, budget_s: float, progress: Progress) -> Iterator[TuneResult]:
    """One model's trouble is in its result, and does not cost the others theirs."""
    if not MIN_BUDGET_S <= budget_s < math.inf:
        raise BadInput(
            f"--budget: it is too short to load and measure a model: give {MIN_BUDGET_S:g}s or more"
        )
    finished = []
    for job in plan_jobs(request, progress):
        result = _tune(job, budget_s, job.reporting(progress))
        finished += [] if result.error else [job]
        yield result
    # Only now, so that after an interruption the models that were done need no more trials.
    for job in finished:
        journal_path(job, "tune").unlink(missing_ok=True)


def _tune(job: Job, budget_s: float, progress: Progress) -> TuneResult:
    budget = Budget(job.model, budget_s)
    tuning: _Tuning[Any] | None = None
    progress(f"using the Triton at {job.request.triton}" if job.request.triton else "starting Triton")
    result = TuneResult(setup_of(job, None, job.request.name), 0)
    try:
        with opened(job, budget) as live_model:
            tuning = _Tuning(live_model, budget, progress)
            result = tuning.run()
    except HeadwayError as error:
        result = replace(tuning.so_far() if tuning and not result.feasible else result, error=error)
    return replace(result, seconds=budget.spent_s)


class _Tuning(Generic[Settings]):
    def __init__(self, live_model: LiveModel[Settings], budget: Budget, progress: Progress) -> None:
        self._live_model, self._budget, self._progress = live_model, budget, progress
        self._job, self._request, self._mix = live_model.job, live_model.job.request, live_model.mix
        self._setup = setup_of(self._job, live_model, self._request.name)
        self._key = measurement_key(live_model)
        run_key = digest(
            model_key(self._job), self._key, self._mix, self._request.seed, self._request.lower_max_batch_size
        )
        self._journal = Stored(journal_path(self._job, "tune"), _Journal, run_key)
        self._search: Search[Settings] | None = None
        self._made: list[Attempt[Settings]] = []

    def run(self) -> TuneResult:
        live_model, budget = self._live_model, self._budget
        profile = self._profile()
        twin: Any = profile.twin
        live_model.maker.limits = twin.limits
        seconds = min(_SEARCH_SHARE * budget.total_s, twin.search_s)
        search = self._search = Search(twin, self._job.workload, self._mix, self._request.seed, seconds)

        def keep() -> None:
            made: Any = self._made
            self._journal.write(_Journal(profile, made))
            stored_profile(self._job).write(profile)

        keep()
        may_lower = self._request.lower_max_batch_size and not live_model.parts.is_ensemble
        candidates = twin.candidates(live_model.previous, self._mix, may_lower=may_lower)
        self._progress(f"simulating {len(candidates)} candidate settings")
        finalists = search.finalists(candidates, budget)
        if not self._made:
            finalists = self._rehearsed(search, self._with_levels(search, finalists))
        self._progress(
            f"{search.simulations:,} simulations predict {finalists[0].goodput_rps:.3g} requests/s"
        )

        live = Attempts(live_model, search, budget, self._progress, keep)
        live.made = self._made
        live.first_predictions_rps = {each.settings: each.goodput_rps for each in finalists}
        live.first_predictions_rps |= {each.settings: each.predicted_rps for each in self._made}
        verification = Verification(live, search, finalists, budget)
        proof = verification.prove()
        if proof is None:
            return replace(
                self.so_far(),
                comparisons=self._comparisons(search, finalists[0].settings, 0),
                nearest_targets_s=verification.nearest_targets_s(),
                nearest_is_live=verification.tried_light_load,
            )
        texts = config_texts(live_model, proof.settings)
        return replace(
            self.so_far(),
            proof=proof.trial,
            settings=proof.settings.describe(),
            config=write_configs(live_model, proof.settings, proof.trial, self._setup.traffic),
            predicted_rps=proof.predicted_rps,
            comparisons=self._comparisons(search, proof.settings, proof.trial.rate_rps),
            config_texts=texts,
        )

    def so_far(self) -> TuneResult:
        search = self._search
        return TuneResult(
            self._setup,
            self._budget.spent_s,
            search.simulations if search else 0,
            [LiveTrial(each.settings.describe(), each.trial, each.predicted_ms) for each in self._made],
            notes_of(self._job, self._live_model),
            search.frontier if search else [],
            search.common_rate_rps if search else 0.0,
        )

    def _profile(self) -> Profile:
        live_model, profile = self._live_model, None
        if not self._request.fresh and (journal := self._journal.read()):
            attempts: Any = journal.attempts
            profile, self._made = journal.profile, attempts
            said = f"resumed an unfinished tune, with its profile and {len(self._made)} trials"
        # Without the model's files, nothing shows whether its weights have changed.
        elif not self._request.fresh and self._job.repository:
            profile = stored_profile(self._job).read()
            said = "reused its stored profile, since the model and the machine are unchanged"
        if profile and profile.measurement_key == self._key:
            self._progress(said)
            live_model.notes += [*profile.notes, f"{said}; --fresh measures again"]
            return profile
        self._progress(f"profiling, for {self._mix}")
        twin = live_model.profile(self._budget)
        assert isinstance(twin, AnyPerformance)
        for note in live_model.notes:
            self._progress(note)
        return Profile(twin, self._key, list(live_model.notes))

    def _with_levels(
        self, search: Search[Settings], finalists: list[Prediction[Settings]]
    ) -> list[Prediction[Settings]]:
        best = finalists[0]
        for variant in map(search.predict, search.twin.variants(best.settings, self._mix)):
            if variant.goodput_rps <= _LEVELS_GAIN * best.goodput_rps:
                continue
            self._progress("testing Triton's priority levels under bursts")
            if self._live_model.survives_bursts(variant.settings, self._budget):
                return [variant, *finalists]
            self._live_model.notes.append(
                "Triton's own priority levels are left out, since this server's batcher stalled with "
                "them in a burst test; the gateway orders the classes"
            )
        return finalists

    def _rehearsed(
        self, search: Search[Settings], finalists: list[Prediction[Settings]]
    ) -> list[Prediction[Settings]]:
        """Corrects the costs by a short run of the best settings, on the machine as it is now."""
        best = finalists[0]
        rate_rps = MARGIN * best.goodput_rps
        count = int(rate_rps * min(search.twin.rehearsal_s, _REHEARSAL_SHARE * self._budget.total_s))
        # A full trial comes first, where there is time for only one of the two.
        trial_s = self._mix.full_sample / rate_rps if rate_rps else math.inf
        if count < 8 or 0 < self._budget.left_s - trial_s < 2 * search.twin.rehearsal_s + best.answer_s:
            return finalists
        self._live_model.activate(best.settings, self._budget)
        schedule = search.typical(best.settings, count, rate_rps)
        search.twin.learn(
            best.settings, schedule, self._live_model.rehearse(schedule, self._budget), self._mix
        )
        return [search.predict(each.settings) for each in finalists]

    def _comparisons(
        self, search: Search[Settings], chosen: Settings, rate_rps: float
    ) -> dict[str, Comparison]:
        twin = search.twin
        previous = self._live_model.previous
        rivals = {
            "chosen": chosen,
            "previous": previous if twin.knows(previous) else twin.base,
            "no batching": twin.unbatched(chosen),
            "rule of thumb": twin.rule_of_thumb(self._mix),
        }
        comparisons: dict[Settings, Comparison] = {}
        for settings in dict.fromkeys(filter(None, rivals.values())):
            prediction = search.predict(settings)
            top_rps = max(prediction.capacity_rps, rate_rps if settings == chosen else 0)
            if prediction.goodput_rps:
                top_rps = min(top_rps, max(1.6 * prediction.goodput_rps, 1.1 * rate_rps))
            rates_rps = top_rps * np.sqrt(np.linspace(0.005, 1, _CURVE_POINTS))
            curve = [search.point(settings, each) for each in rates_rps.tolist()]
            comparisons[settings] = Comparison(settings.describe(), MARGIN * prediction.goodput_rps, curve)
        return {name: comparisons[settings] for name, settings in rivals.items() if settings}
