"""Runs a tuned config at its recorded goodput, and says whether that still holds. It writes nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from control_plane.errors import BadInput, HeadwayError, parse_option
from control_plane.spec.gateway import api_url
from control_plane.triton.configs import ModelConfig, parameter, read_config
from control_plane.triton.provenance import changes_since_tuning, tuned_goodput_rps, without_provenance
from control_plane.tuning.budget import Budget, BudgetLimit
from control_plane.tuning.commands.effort import affordable_simulator
from control_plane.tuning.commands.trials import Progress, TrialRunner, pooled
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.opening import choose_jobs, make_ready, opened
from control_plane.tuning.kinds.served_llm.deployment import BACKEND, ServedDeployment
from control_plane.tuning.live.endpoint import Endpoint, UrlModel, setup_of
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.request import TuneRequest, check_rate
from control_plane.tuning.result import LiveTrial, VerifyResult
from control_plane.tuning.route import Route
from control_plane.tuning.search.alternatives import Alternatives
from control_plane.tuning.search.forecaster import CalibratedForecaster, FixedForecaster
from control_plane.tuning.search.ledger import Ledger
from control_plane.tuning.search.observation import Traffic
from control_plane.tuning.search.planner import Verifier, vague_forecast
from control_plane.tuning.search.simulator import Simulator
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.overheads import Overheads
from control_plane.tuning.storage.stored import measurement_key, stored_profile


def verify_models(
    request: TuneRequest,
    limit: BudgetLimit,
    rate_rps: float | None,
    progress: Progress,
    *,
    url: str | None = None,
    key: str | None = None,
) -> Iterator[VerifyResult]:
    """One model's trouble is in its result, and does not cost the others theirs."""
    check_rate(rate_rps)
    if url and (as_tuned := _as_tuned_at(url, key, request)):
        request = as_tuned
    elif url:
        yield _verify_url(UrlModel(request, url, key), limit, rate_rps, progress)
        return
    jobs = choose_jobs(request)
    if not request.triton:
        # Of the default models, those that were never tuned are simply left out.
        tuned = [job for job in jobs if job.tuned_path(job.model).exists()]
        jobs = tuned if tuned and not request.models else jobs
        for job in jobs:
            _rate_to_verify(job, rate_rps, _tuned_config(job))
    make_ready(jobs, progress)
    for job in jobs:
        budget, said = Budget(job.model, limit), job.reporting(progress)
        said(request.server_words)
        try:
            with opened(job, budget, said, is_verifying=True) as live_model:
                result = _verify_model(live_model, rate_rps, budget, said)
        except HeadwayError as error:
            result = VerifyResult(setup_of(job, None, request.name), 0, rate_rps or 0, error=error)
        yield replace(result, seconds=budget.spent_s)


def _as_tuned_at(url: str, key: str | None, request: TuneRequest) -> TuneRequest | None:
    """A server that was tuned behind a gateway is verified behind one, unless the URL is a gateway's."""
    if len(request.models) != 1 or request.triton or request.input_data:
        return None
    job = Job(
        replace(request, url=parse_option("--url", api_url, url), key=key, repository=None), request.models[0]
    )
    if not (tuned := _tuned_config(job)) or tuned.backend != BACKEND:
        return None
    return None if ServedDeployment(job, lambda _: None).card().get("owned_by") == "headway" else job.request


def _verify_model(
    live_model: LiveModel[Settings], rate_rps: float | None, budget: Budget, progress: Progress
) -> VerifyResult:
    job, settings = live_model.job, live_model.previous
    tuned = running = live_model.live.triton.config(job.model) if job.request.triton else None
    if not (running and tuned_goodput_rps(running)):
        tuned = _tuned_config(job)
    rate_rps = _rate_to_verify(job, rate_rps, tuned)
    # The files themselves, since someone may have edited more in them than a tune would.
    earlier = {name: without_provenance(config) for name, config in live_model.earlier_configs().items()}
    live_model.take_route(Overheads(route=_route(live_model, tuned)))
    live_model.activate(settings, budget, live_model.parts.written | earlier)
    live_model.notes += _differences(live_model, tuned) if tuned else []
    simulator = _stored_simulator(live_model, budget)
    result = VerifyResult(
        setup_of(job, live_model, job.request.name),
        0,
        rate_rps,
        settings=settings.describe(),
        config=job.tuned_path(job.model) if earlier else None,
        notes=live_model.all_notes,
        route=live_model.overheads.route,
        workers=simulator.performance.overheads.workers_for(rate_rps) if simulator else None,
    )
    result = _judged(result, live_model, simulator, budget, progress)
    if simulator and result.limited_by == "model" and not result.error:
        return replace(result, limited_by=Alternatives(simulator, settings, rate_rps).limited_by())
    return result


def _route(live_model: LiveModel[Any], tuned: ModelConfig | None) -> Route:
    """The tune's own. Only a model that answers once and keeps no sequences has any but the usual one."""
    is_free = not (live_model.parts.streams or live_model.parts.stateful)
    return Route.recorded_in(tuned) if tuned and is_free else Route()


def _verify_url(
    model: UrlModel, limit: BudgetLimit, rate_rps: float | None, progress: Progress
) -> VerifyResult:
    job, budget = model.job, Budget(model.job.model, limit)
    rate_rps = _rate_to_verify(job, rate_rps, _tuned_config(job))
    result = VerifyResult(model.setup("verify"), 0, rate_rps, notes=model.all_notes)
    return replace(_judged(result, model, None, budget, job.reporting(progress)), seconds=budget.spent_s)


def _judged(
    result: VerifyResult,
    target: Endpoint[Settings],
    simulator: Simulator[Settings] | None,
    budget: Budget,
    progress: Progress,
) -> VerifyResult:
    job, settings, vague = target.job, target.previous, vague_forecast(result.rate_rps)
    forecaster = CalibratedForecaster(simulator) if simulator else FixedForecaster[Settings](vague)
    ledger, traffic = Ledger(forecaster, target.mix), Traffic(job.workload, target.maker.limits, target.mix)
    verifier = Verifier(
        ledger, settings, result.rate_rps, budget.total_s, job.request.seed_or_random(), budget.trials
    )
    runner: TrialRunner[Settings] = TrialRunner(target, budget, progress)
    trials: list[LiveTrial] = []
    try:
        while plan := verifier.next_trial(lambda: budget.left_s):
            runner.announce(plan)
            seen, run = runner.run(plan, traffic.fresh(plan.requests, plan.rate_rps, plan.seed))
            trials.append(LiveTrial(result.settings, seen.trial, {}))
            target.require_sound(run)
            ledger.add([seen])
        if not any(seen.at_s for seen in ledger.observations):
            raise budget.exhausted("had answered enough requests to judge")
    except HeadwayError as error:
        return replace(result, trials=trials, error=error)
    sample = ledger.sample(settings, result.rate_rps) or ledger.observations
    return replace(
        result,
        holds=verifier.holds,
        evidence="proven" if verifier.is_settled else "estimated",
        goodput_interval_rps=ledger.estimate(settings).central_interval_rps,
        proof_budget_s=verifier.proof_budget_s,
        limited_by="driver" if ledger.is_driver_bound(settings) else "model",
        sample=pooled(sample, target.mix, passed=verifier.holds, streaming=result.setup.traffic.generates),
        trials=trials,
    )


def _tuned_config(job: Job) -> ModelConfig | None:
    return read_config(path) if (path := job.tuned_path(job.model)).exists() else None


def _rate_to_verify(job: Job, given_rps: float | None, tuned: ModelConfig | None) -> float:
    if rate_rps := given_rps or (tuned and tuned_goodput_rps(tuned)):
        return rate_rps
    lacks = "records no goodput" if tuned else "does not exist"
    raise BadInput(
        f"{job.tuned_path(job.model)} {lacks}: "
        f"tune '{job.model}' for '{job.request.name}' first, or give --rate"
    )


def _differences(live_model: LiveModel[Any], tuned: ModelConfig) -> list[str]:
    """Between this run and the tune, any of which may explain the verdict."""
    job, notes = live_model.job, []
    if job.repository and not job.request.triton:
        changes = changes_since_tuning(job.repository, job.model, tuned, live_model.triton_version)
        notes += [f"since it was tuned, {change}" for change in changes]
    if parameter(tuned, "tuned_workload") not in ("", job.workload.fingerprint):
        notes.append("it was tuned for another workload than this one: give the same --workload")
    if others := parameter(tuned, "tuned_together_with"):
        notes.append(f"it was tuned beside {others}, and is verified with the machine to itself")
    return notes


def _stored_simulator(live_model: LiveModel[Settings], budget: Budget) -> Simulator[Settings] | None:
    """The tune's own, while its profile is still of this model and machine."""
    job = live_model.job
    profile = stored_profile(job).read() if job.repository else None
    if not (profile and profile.measurement_key == measurement_key(live_model)):
        return None
    performance: Any = profile.performance
    knows = (
        performance.knows(live_model.previous) and performance.overheads.route == live_model.overheads.route
    )
    return affordable_simulator(performance, job.workload, live_model.mix, budget)[0] if knows else None
