"""Tunes a model from start to finish: profile, simulate, verify, and write its config."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from control_plane.errors import BadInput
from control_plane.files import write_atomically
from control_plane.load.schedule import LengthLimits
from control_plane.spec.sla import Sla
from control_plane.spec.workload import Workload
from control_plane.triton.configs import Engine, config_text, engine_of, set_parameters
from control_plane.triton.provenance import provenance
from control_plane.triton.repository import DEFAULT_MODELS, Repository
from control_plane.tuning.budget import Budget
from control_plane.tuning.decoder_subject import DecoderSubject
from control_plane.tuning.embedder_subject import EmbedderSubject
from control_plane.tuning.result import TuneResult
from control_plane.tuning.search import Search
from control_plane.tuning.subject import Job, Settings, Subject
from control_plane.tuning.verification import MARGIN, Attempt, Verification


def plan_jobs(
    repository: Repository,
    sla: Sla,
    workload: Workload,
    models: Sequence[str],
    config_name: str,
    binary: Path | None,
    seed: int | None,
) -> list[Job]:
    """Checks all that can be checked before anything is exported or started."""
    named = list(dict.fromkeys(models or sla.models or ()))
    repository.require(named)
    try:
        repository.require(sla.per_model.keys() - DEFAULT_MODELS)
    except BadInput as error:
        raise BadInput(f"the SLA '{sla.name}': per_model: {error}") from None
    chosen = named or [model for model in DEFAULT_MODELS if model in repository.models()]
    if not chosen:
        raise BadInput(f"{repository.root} has neither 'chat' nor 'embed': name the model with --model")
    jobs, complaint = [], ""
    for model in chosen:
        engine = engine_of(repository.config(model))
        if engine is None:
            owner = repository.owner(model)
            fix = f"it is tuned along with '{owner}'" if owner != model else "make one with 'headway export'"
            raise BadInput(f"'{model}' is not a chat or embedding model of Headway's: {fix}")
        targets = sla.targets(model, streaming=engine is Engine.DECODER)
        if targets.limits_s:
            jobs.append(Job(repository, model, targets, workload, config_name, binary, seed))
        else:
            keys = "ttft or tpot, since it streams" if engine is Engine.DECODER else "latency"
            complaint = f"the SLA '{sla.name}' sets no target for '{model}': add {keys}"
    # Of the default models, those that the SLA does not speak of are simply left out.
    if complaint and (named or not jobs):
        raise BadInput(complaint)
    return jobs


def refuse_oversized_workloads(jobs: list[Job]) -> None:
    """For use once the models are exported, so that the last one's limit does not end a long tune."""
    for job in jobs:
        manifest = job.repository.manifest(job.model)
        LengthLimits(manifest.max_tokens, manifest.kind == "decoder").refuse_oversized(
            job.workload, job.model
        )


def tune(job: Job, sla_name: str, budget_s: float, progress: Callable[[str], None]) -> TuneResult:
    budget = Budget(job.model, budget_s)
    is_decoder = engine_of(job.repository.config(job.model)) is Engine.DECODER
    subject: Subject[Any] = DecoderSubject(job) if is_decoder else EmbedderSubject(job)
    with closing(subject):
        return _tune(subject, sla_name, budget, lambda message: progress(f"{job.model}: {message}"))


def _tune(
    subject: Subject[Settings], sla_name: str, budget: Budget, progress: Callable[[str], None]
) -> TuneResult:
    job = subject.job
    progress(f"starting Triton and profiling, for {job.targets}")
    subject.profile(budget)

    progress(f"simulating {len(subject.candidates())} candidate settings")
    search = Search(subject, budget)
    finalists = search.finalists()
    progress(f"{search.simulations:,} simulations predict {finalists[0].goodput_rps:.3g} requests/s")

    verification = Verification(subject, search, finalists, budget, progress)
    proof = verification.prove()
    trials = [(subject.describe(each.settings), each.trial) for each in verification.attempts]
    result = TuneResult(job.model, sla_name, job.targets, budget.spent_s, search.simulations, trials)
    if proof is None:
        return replace(
            result,
            nearest_targets_s=verification.nearest_targets_s(),
            nearest_is_live=verification.tried_light_load,
        )
    _write_configs(subject, proof, sla_name)
    return replace(
        result,
        proof=proof.trial,
        settings=subject.describe(proof.settings),
        config=job.repository.tuned_path(job.model, job.config_name),
        predicted_rps=next(each.goodput_rps for each in finalists if each.settings == proof.settings),
        # By the corrected cost model and with a trial's margin, so that it compares with the goodput.
        unbatched_rps=MARGIN * search.predict(subject.unbatched(proof.settings)).goodput_rps,
    )


def _write_configs(subject: Subject[Settings], proof: Attempt[Settings], sla_name: str) -> None:
    job, trial = subject.job, proof.trial
    for model, config in subject.configs(proof.settings).items():
        set_parameters(
            config, tuned_sla=sla_name, **provenance(job.repository, model, subject.triton_version)
        )
        if model == job.model:
            set_parameters(config, tuned_goodput_rps=f"{trial.rate_rps:.4g}", tuned_requests=trial.requests)
        header = f"# Written by 'headway tune' from config.pbtxt, for {job.targets}.\n"
        write_atomically(job.repository.tuned_path(model, job.config_name), header + config_text(config))
