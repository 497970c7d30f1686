"""Tunes one model: profiles it, simulates its candidates, and runs the trials that the planner asks for."""

import contextlib
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from control_plane.errors import HeadwayError
from control_plane.spec.units import format_amount
from control_plane.triton.connection import LoadFailed
from control_plane.triton.provenance import tuned_goodput_rps
from control_plane.tuning.budget import Budget, OutOfTime
from control_plane.tuning.commands.effort import affordable_simulator
from control_plane.tuning.commands.trials import Progress, TrialRunner, pooled
from control_plane.tuning.live.deployment import Rejected
from control_plane.tuning.live.endpoint import setup_of
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.result import LiveTrial, TuneResult
from control_plane.tuning.route import Route
from control_plane.tuning.search.alternatives import COST_IN_LONG_RUNS, Alternatives
from control_plane.tuning.search.candidates import finalists
from control_plane.tuning.search.forecaster import REDRAWS, CalibratedForecaster
from control_plane.tuning.search.ledger import Ledger
from control_plane.tuning.search.observation import Plan
from control_plane.tuning.search.planner import PRECISION, Planner, Promise, Standing
from control_plane.tuning.search.simulator import Simulator
from control_plane.tuning.settings import Settings, in_words
from control_plane.tuning.storage.stored import (
    Journal,
    Profile,
    measurement_key,
    stored_journal,
    stored_profile,
)
from control_plane.tuning.storage.tuned_configs import config_texts, write_configs

# The long runs that one trial's calibration and forecast take.
_LEARNING_IN_LONG_RUNS = 5 + REDRAWS
_MAX_STORED_SPELLS = 200


class ModelTuning(Generic[Settings]):
    def __init__(self, live_model: LiveModel[Settings], budget: Budget, progress: Progress) -> None:
        self.live_model, self._budget, self._progress = live_model, budget, progress
        self._job, self._request, self._mix = live_model.job, live_model.job.request, live_model.mix
        self._setup = setup_of(self._job, live_model, self._request.name)
        self._stored = stored_journal(live_model)
        self._runner: TrialRunner[Settings] = TrialRunner(live_model, budget, progress)
        self._journal: Journal[Settings] | None = None
        self._simulator: Simulator[Settings] | None = None
        self.chosen = live_model.previous

    def run(self) -> TuneResult:
        journal = self._journal = self._resumed() or self._begun()
        performance: Any = journal.profile.performance
        self.live_model.adopt(performance)
        simulator, long_run_s = affordable_simulator(performance, self._job.workload, self._mix, self._budget)
        self._simulator = simulator
        self._keep(journal)
        forecaster = CalibratedForecaster(simulator)
        if not journal.standing:
            journal.standing = self._shortlist(journal, forecaster, simulator)
            self._keep(journal)
        forecaster.finalists = journal.finalists
        ledger = Ledger(forecaster, self._mix)
        ledger.add(journal.observations)
        planner = Planner(ledger, journal.standing, self._budget.total_s, journal.seed, self._budget.trials)

        def left_s() -> float:
            """Time is kept for the simulations that follow the last trial."""
            return self._budget.left_s - (COST_IN_LONG_RUNS + _LEARNING_IN_LONG_RUNS) * long_run_s

        with contextlib.suppress(OutOfTime):
            while not journal.is_finished and (
                plan := planner.next_trial(left_s, self.live_model.activation_s)
            ):
                self._try(plan, planner, simulator, journal)
        self.chosen = journal.standing.champion
        if not (promise := planner.promise()) and not planner.is_hopeless:
            raise self._budget.exhausted("passed a live trial")
        slowdowns = forecaster.speed_of(self.chosen).slowdowns
        performance.stored_slowdowns(self.chosen)[:] = slowdowns[-_MAX_STORED_SPELLS:]
        journal.is_finished = True
        self._keep(journal)
        if promise:
            return self._result(promise, planner, simulator, journal)
        alternatives = Alternatives(simulator, self.chosen, 0.0)
        light = [seen.timings for seen in ledger.lightest(self.chosen)]
        return replace(
            self.so_far(),
            comparisons=alternatives.comparisons(journal.previous),
            nearest_targets_s=alternatives.nearest_targets_s(light),
            nearest_is_live=bool(light),
        )

    def written(self, result: TuneResult) -> TuneResult:
        texts = config_texts(self.live_model, self.chosen)
        config = write_configs(self.live_model, self.chosen, result)
        return replace(
            result, config=config, config_texts=texts, server=self.live_model.hand_over(self.chosen)
        )

    def so_far(self) -> TuneResult:
        observations = self._journal.observations if self._journal else []
        return TuneResult(
            self._setup,
            self._budget.spent_s,
            self._simulator.simulations if self._simulator else 0,
            [
                LiveTrial(seen.plan.settings.describe(), seen.trial, seen.predicted_ms)
                for seen in observations
            ],
            self.live_model.all_notes,
        )

    def _resumed(self) -> Journal[Settings] | None:
        if self._request.fresh or not (journal := self._stored.read()):
            return None
        said = f"resumed an unfinished tune, with its profile and {len(journal.observations)} trials"
        self._reuse(journal.profile, said)
        return journal

    def _begun(self) -> Journal[Settings]:
        live_model, key = self.live_model, measurement_key(self.live_model)
        # Without the model's files, nothing shows whether its weights have changed.
        is_reusable = self._job.repository and not self._request.fresh
        profile = stored_profile(self._job).read() if is_reusable else None
        stored: Any = profile and profile.performance
        if profile and profile.measurement_key == key and stored.knows(live_model.previous):
            self._reuse(profile, "reused its stored profile, since the model and the machine are unchanged")
        else:
            self._progress(f"profiling, for {self._mix}")
            performance: Any = live_model.profile(self._budget)
            performance.overheads = live_model.overheads
            for note in live_model.notes:
                self._progress(note)
            profile = Profile(performance, key, list(live_model.notes))
        self._find_route(profile.performance)
        seed = self._request.seed_or_random()
        tuned = live_model.earlier_configs().get(self._job.model)
        return Journal(profile, seed, live_model.previous, tuned_goodput_rps(tuned) if tuned else None)

    def _find_route(self, performance: Any) -> None:
        """Also for a stored profile, since the routes that are open depend on the request."""
        live_model, known = self.live_model, len(self.live_model.notes)
        live_model.adopt(performance)
        performance.overheads = live_model.find_route(performance, self._budget)
        for note in live_model.notes[known:]:
            self._progress(note)
        if (route := performance.overheads.route) != Route():
            self._progress(f"its trials run {route}")

    def _reuse(self, profile: Profile, said: str) -> None:
        self._progress(said)
        self.live_model.notes += [*profile.notes, f"{said}; --fresh measures again"]

    def _keep(self, journal: Journal[Settings]) -> None:
        self._stored.write(journal)
        stored_profile(self._job).write(journal.profile)

    def _shortlist(
        self,
        journal: Journal[Settings],
        forecaster: CalibratedForecaster[Settings],
        simulator: Simulator[Settings],
    ) -> Standing[Settings]:
        may_lower = self._request.lower_max_batch_size and not self.live_model.parts.is_ensemble
        candidates = simulator.performance.candidates(journal.previous, self._mix, may_lower=may_lower)
        self._progress(f"simulating {len(candidates)} candidate settings")
        found = finalists(simulator, candidates)
        journal.finalists = list(
            dict.fromkeys([*self._with_levels(simulator, found[0]), *found, candidates[0]])
        )
        best, in_force = journal.finalists[0], candidates[0]
        forecasts = {settings: forecaster.forecast(settings) for settings in (best, in_force)}
        journal.predicted_rps = [
            (settings, own.margin * own.goodput_rps) for settings, own in forecasts.items()
        ]
        predicted_rps = max(rate_rps for _, rate_rps in journal.predicted_rps)
        self._progress(
            f"{simulator.simulations:,} simulations predict {format_amount(predicted_rps)} requests/s"
        )
        # When nothing can meet the SLA, the settings that come nearest are the ones to try.
        return Standing(in_force if predicted_rps else best)

    def _with_levels(self, simulator: Simulator[Settings], best: Settings) -> list[Settings]:
        count = simulator.long_run_requests // 2
        for variant in simulator.performance.variants(best, self._mix):
            plain = simulator.forecast(best, count)
            if simulator.forecast(variant, count, plain).goodput_rps <= (1 + PRECISION) * plain.goodput_rps:
                continue
            self._progress("testing Triton's priority levels under bursts")
            if self.live_model.survives_bursts(variant, self._budget):
                return [variant]
            self.live_model.notes.append(
                "Triton's own priority levels are left out, since this server's batcher stalled with "
                "them in a burst test; the gateway orders the classes"
            )
        return []

    def _try(
        self,
        plan: Plan[Settings],
        planner: Planner[Settings],
        simulator: Simulator[Settings],
        journal: Journal[Settings],
    ) -> None:
        live_model, performance = self.live_model, simulator.performance
        self._runner.announce(plan)
        schedule = simulator.traffic.fresh(plan.requests, plan.rate_rps, plan.seed)
        predicted = simulator.simulate(plan.settings, schedule.first(simulator.long_run_requests))
        try:
            live_model.activate(plan.settings, self._budget)
            live_model.random = np.random.default_rng([journal.seed, len(journal.observations)])
            refit = live_model.watch_costs(performance, plan.settings)
            seen, run = self._runner.run(plan, schedule)
            seen = replace(seen, predicted_ms=predicted.percentiles_ms(streaming=performance.streams))
            try:
                live_model.require_sound(run)
            except HeadwayError:
                # It is shown in the report, and left out of what a resumed tune would build on.
                self._journal = replace(journal, observations=[*journal.observations, seen])
                raise
        except (LoadFailed, Rejected) as error:
            if plan.settings == planner.standing.champion:
                raise
            self._journal = journal
            live_model.forget_activation()
            live_model.notes.append(f"a challenger was given up ({in_words(plan.settings)}), since {error}")
            planner.give_up_on_challenger()
            return
        refit(run)
        performance.overheads = live_model.overheads
        journal.observations.append(seen)
        planner.observe(seen)
        self._keep(journal)

    def _result(
        self,
        promise: Promise[Settings],
        planner: Planner[Settings],
        simulator: Simulator[Settings],
        journal: Journal[Settings],
    ) -> TuneResult:
        ledger, chosen, rate_rps = planner.ledger, promise.settings, promise.rate_rps
        alternatives = Alternatives(simulator, chosen, rate_rps, planner.standing.shares)
        comparisons = alternatives.comparisons(journal.previous)
        candidates = alternatives.candidates(journal.finalists)
        if not planner.standing.shares and max(rival.goodput_rps for rival in candidates) > 1.1 * rate_rps:
            note = "there was no time to try settings that may carry more: raise --budget"
            self.live_model.notes.append(note)
            self._progress(note)
        overheads, estimate = simulator.performance.overheads, promise.estimate
        limited_by = "gateway" if estimate.promise_rps == estimate.max_rps else alternatives.limited_by()
        predicted_rps, sample = dict(journal.predicted_rps), ledger.sample(chosen, rate_rps)
        return replace(
            self.so_far(),
            candidates=candidates,
            common_rate_rps=alternatives.common_rate_rps,
            proof=pooled(sample, self._mix, passed=True, streaming=self.live_model.maker.streams),
            settings=chosen.describe(),
            predicted_rps=predicted_rps.get(chosen) or max(predicted_rps.values()),
            evidence="proven" if promise.is_proven else "estimated",
            goodput_interval_rps=promise.interval_rps,
            proof_budget_s=planner.proof_budget_s(promise),
            limited_by="driver" if ledger.is_driver_bound(chosen) else limited_by,
            route=overheads.route,
            workers=overheads.workers_for(rate_rps),
            previous_rps=comparisons["previous"].goodput_rps,
            previous_is_live=bool(ledger.rates_rps(journal.previous)),
            last_tuned_rps=journal.last_tuned_rps,
            comparisons=comparisons,
        )
