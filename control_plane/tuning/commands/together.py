"""Finds what tuned models carry when they share a machine: the same share of each one's goodput alone."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from control_plane.errors import HeadwayError
from control_plane.load.calls import Call
from control_plane.load.driver import Run
from control_plane.load.schedule import Schedule
from control_plane.spec.mix import Mix
from control_plane.spec.units import format_amount
from control_plane.tuning.budget import Budget, BudgetLimit
from control_plane.tuning.commands.model_tuning import ModelTuning
from control_plane.tuning.commands.trials import Progress, TrialRunner, observed, pooled
from control_plane.tuning.live.deployment import Deployment, deployment_for
from control_plane.tuning.live.live_model import LiveModel, load_timeout_s
from control_plane.tuning.live.trial import judge, run_trial
from control_plane.tuning.live.trial_gateway import class_metadata
from control_plane.tuning.result import LiveTrial, Trial, TuneResult
from control_plane.tuning.search.estimate import Forecast
from control_plane.tuning.search.forecaster import FixedForecaster
from control_plane.tuning.search.ledger import Ledger
from control_plane.tuning.search.observation import Observation, Plan, Traffic
from control_plane.tuning.search.planner import Planner, Promise, Standing
from control_plane.tuning.settings import AsItIs

Tuned = tuple[ModelTuning[Any] | None, TuneResult]
# Of each model's budget, the share that goes to the joint load.
JOINT_SHARE = 0.45
_WARM_UP_REQUESTS = 4


def measure_together(tuned: list[Tuned], limit: BudgetLimit, progress: Progress) -> list[Tuned]:
    """A model that cannot meet the SLA even alone is left out of the joint load."""
    members = [
        (tuning, result) for tuning, result in tuned if tuning and result.feasible and not result.error
    ]
    if len(members) < 2:
        return tuned
    names = " and ".join(result.setup.model for _, result in members)
    budget = Budget(names, limit)
    try:
        results = _measure(members, budget, lambda message: progress(f"{names}: {message}"))
    except HeadwayError as error:
        results = [replace(tuning.so_far(), error=error) for tuning, _ in members]
    seconds = budget.spent_s / len(members)
    joint = {result.setup.model: replace(result, seconds=result.seconds + seconds) for result in results}
    return [(tuning, joint.get(result.setup.model, result)) for tuning, result in tuned]


def _measure(
    members: list[tuple[ModelTuning[Any], TuneResult]], budget: Budget, progress: Progress
) -> list[TuneResult]:
    live_models = [tuning.live_model for tuning, _ in members]
    alone_rps = [result.proof.rate_rps for _, result in members if result.proof]
    request = live_models[0].job.request
    progress("starting them side by side")
    with closing(deployment_for(live_models[0].job)) as live:
        load = _JointLoad(live, live_models, [rate_rps / sum(alone_rps) for rate_rps in alone_rps])
        timeout_s = load_timeout_s(request.load_timeout_s, budget)
        for live_model in live_models:
            live.inspect(live_model.job.model, timeout_s)
        configs = {
            name: config
            for tuning, _ in members
            for name, config in tuning.live_model.configs(tuning.chosen).items()
        }
        live.deploy(configs, load.mix, timeout_s)
        for live_model in live_models:
            live_model.live = live
            live_model.probe(live_model.probe_calls(live_model.draw(_WARM_UP_REQUESTS)), 2, budget)
        # Between models that never meet, and models that take turns.
        count = len(members)
        prior = Forecast(sum(alone_rps) / math.sqrt(count), math.log(count) / 2, sum(alone_rps), 0.0)
        ledger: Ledger[AsItIs] = Ledger(FixedForecaster(prior), load.mix)
        planner = Planner(ledger, Standing(AsItIs()), budget.total_s, request.seed_or_random(), budget.trials)
        runner: TrialRunner[AsItIs] = TrialRunner(load, budget, progress)
        by_model: list[list[Observation[AsItIs]]] = []
        while plan := planner.next_trial(lambda: budget.left_s - 1, lambda _: 0.0):
            runner.announce(plan)
            seen, run = runner.run(plan, load.schedule(plan))
            live.require_sound(run, load.mix)
            planner.observe(seen)
            by_model.append(load.split(seen, run))
    if not (promise := planner.promise()):
        raise budget.exhausted("passed a live trial together")
    sample = ledger.sample(promise.settings, promise.rate_rps)
    results = []
    for index, (tuning, result) in enumerate(members):
        theirs = [parts[index] for parts in by_model]
        at_rate = [own for own, seen in zip(theirs, ledger.observations, strict=True) if seen in sample]
        proof = pooled(at_rate, tuning.live_model.mix, passed=True, streaming=tuning.live_model.maker.streams)
        others = tuple(other.job.model for other in live_models if other is not tuning.live_model)
        results.append(
            replace(
                _scaled(result, proof, promise),
                trials=[*result.trials, *(LiveTrial(result.settings, own.trial, {}) for own in theirs)],
                proof_budget_s=(seconds := planner.proof_budget_s(promise)) and seconds / count / JOINT_SHARE,
                together_with=others,
            )
        )
    return results


def _scaled(result: TuneResult, proof: Trial, promise: Promise[AsItIs]) -> TuneResult:
    """What was found of other settings is taken to shrink as the chosen ones did."""
    assert result.proof
    factor = proof.rate_rps / result.proof.rate_rps
    low_rps, high_rps = (proof.rate_rps * (rate_rps / promise.rate_rps) for rate_rps in promise.interval_rps)
    return replace(
        result,
        notes=[
            *result.notes,
            f"alone it carries {format_amount(result.proof.rate_rps)} requests/s. Its settings were chosen, "
            "and its curves simulated, with the machine to itself; other configs' goodputs are scaled as "
            "its own was",
        ],
        proof=proof,
        evidence="proven" if promise.is_proven else "estimated",
        goodput_interval_rps=(low_rps, high_rps),
        previous_rps=factor * result.previous_rps,
        candidates=[replace(rival, goodput_rps=factor * rival.goodput_rps) for rival in result.candidates],
        comparisons={
            name: replace(comparison, goodput_rps=factor * comparison.goodput_rps)
            for name, comparison in result.comparisons.items()
        },
    )


class _JointLoad:
    """Each model's classes are classes of one mix, so that every one of them must meet its SLA."""

    def __init__(self, live: Deployment, live_models: list[LiveModel[Any]], shares: list[float]) -> None:
        self._live, self._live_models, self._shares = live, live_models, shares
        self.mix = Mix(
            tuple(
                replace(own, name=f"{live_model.job.model} {own.name}", share=share * own.share)
                for live_model, share in zip(live_models, shares, strict=True)
                for own in live_model.mix.classes
            )
        )
        self._firsts = np.cumsum([0, *(len(live_model.mix.classes) for live_model in live_models)]).tolist()
        self._calls: list[Call] = []

    def schedule(self, plan: Plan[AsItIs]) -> Schedule:
        """Also makes the requests, which the next trial sends."""
        schedules, calls, metadata = [], [], class_metadata(self.mix)
        for index, (live_model, share) in enumerate(zip(self._live_models, self._shares, strict=True)):
            traffic = Traffic(live_model.job.workload, live_model.maker.limits, live_model.mix)
            own = traffic.fresh(
                math.ceil(share * plan.requests), share * plan.rate_rps, plan.seed + (index << 32)
            )
            schedules.append(own := replace(own, classes=own.classes + self._firsts[index]))
            calls += live_model.maker.calls(own, live_model.random, metadata)
        at_s, prompts, outputs, classes = (
            np.concatenate([getattr(own, column) for own in schedules])
            for column in ("at_s", "prompt_tokens", "output_tokens", "classes")
        )
        order = np.argsort(at_s, kind="stable")
        self._calls = [calls[index] for index in order.tolist()]
        return Schedule(plan.rate_rps, at_s[order], prompts[order], outputs[order], classes[order])

    def try_rate(
        self, schedule: Schedule, limit_s: Callable[[], float], max_misses: Sequence[float] = ()
    ) -> tuple[Trial, Run]:
        server = self._live.server(self.mix)
        return run_trial(
            server, schedule, self._calls, self.mix, limit_s(), streaming=False, max_misses=max_misses
        )

    def split(self, seen: Observation[AsItIs], run: Run) -> list[Observation[AsItIs]]:
        """By model."""
        parts = []
        for live_model, share, first in zip(self._live_models, self._shares, self._firsts, strict=False):
            outcomes = [
                replace(outcome, class_index=outcome.class_index - first)
                for outcome in run.outcomes[: len(seen.at_s)]
                if 0 <= outcome.class_index - first < len(live_model.mix.classes)
            ]
            own, rate_rps = replace(run, outcomes=outcomes), float(f"{share * seen.plan.rate_rps:.4g}")
            trial = judge(own, rate_rps, live_model.mix, streaming=live_model.maker.streams)
            parts.append(observed(seen.plan, trial, own, live_model.mix, is_out_of_time=False))
        return parts
