"""Chooses a request's models, makes them ready and opens them: the one place that picks a model's kind."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from control_plane.errors import BadInput, brief, suggest
from control_plane.export.install import export_missing
from control_plane.export.plans import refresh_plans
from control_plane.load.schedule import LengthLimits
from control_plane.triton.configs import Engine, ModelConfig, engine_of, has_vllm_wrapper, parameter
from control_plane.triton.connection import Triton
from control_plane.triton.repository import DEFAULT_MODELS, Repository
from control_plane.triton.server.launch import require_startable
from control_plane.tuning.budget import Budget
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.batcher.live import LiveBatcher
from control_plane.tuning.kinds.batcher.performance import BatcherPerformance
from control_plane.tuning.kinds.external_llm.live import LiveExternalLlm
from control_plane.tuning.kinds.external_llm.performance import ExternalLlmPerformance
from control_plane.tuning.kinds.llm.live import LiveLlm
from control_plane.tuning.kinds.llm.performance import LlmPerformance
from control_plane.tuning.kinds.served_llm.deployment import ServedDeployment
from control_plane.tuning.kinds.served_llm.live import LiveServedLlm
from control_plane.tuning.kinds.served_llm.performance import ServedLlmPerformance
from control_plane.tuning.live.deployment import deployment_for
from control_plane.tuning.live.live_model import LiveModel, load_timeout_s
from control_plane.tuning.request import TuneRequest

AnyPerformance = BatcherPerformance | LlmPerformance | ExternalLlmPerformance | ServedLlmPerformance
_TEXT_ENGINES = (Engine.DECODER, Engine.EMBEDDER, Engine.RERANKER)


def choose_jobs(request: TuneRequest) -> list[Job]:
    if request.is_openai:
        (job := Job(request, request.models[0])).mix(streaming=True)
        return [job]
    configs = _running_models(request.triton) if request.triton else _repository_models(request)
    root = request.repository and request.repository.root
    where = f"the Triton at {request.triton}" if request.triton else root
    slas = request.sla_mix.slas
    named = list(dict.fromkeys(request.models or [model for sla in slas for model in sla.models or ()]))
    for model in named:
        if model not in configs:
            raise BadInput(f"{where} has no model {brief(model)}: {suggest(model, configs)}")
    for sla in slas:
        if unknown := sla.per_model.keys() - configs.keys() - set(DEFAULT_MODELS):
            fix = suggest(min(unknown), configs)
            raise BadInput(
                f"the SLA '{sla.name}': per_model: {where} has no model {brief(min(unknown))}: {fix}"
            )
    jobs, complaint = [], None
    for model in named or _default_models(configs, where, None if request.triton else request.repository):
        job, config = Job(request, model), configs[model]
        try:
            # Whether any other model streams is known only once Triton has completed its config.
            if config and engine_of(config):
                job.mix(streaming=engine_of(config) is Engine.DECODER)
            jobs.append(job)
        except BadInput as error:
            complaint = error
    # Of the default models, those that the SLA does not speak of are simply left out.
    if complaint and (named or not jobs):
        raise complaint
    return jobs


def _repository_models(request: TuneRequest) -> dict[str, ModelConfig | None]:
    assert request.repository
    configs = dict.fromkeys(request.repository.models())
    for model in configs:
        # Another model's broken config is not this one's trouble.
        with suppress(BadInput):
            configs[model] = request.repository.config(model)
    return configs


def _running_models(address: str) -> dict[str, ModelConfig | None]:
    triton = Triton(address)
    with triton.connect():
        return {name: triton.config(name) if ready else None for name, ready in triton.models().items()}


def _default_models(
    configs: dict[str, ModelConfig | None], where: object, repository: Repository | None
) -> list[str]:
    """The bundled ones; else the only model that no other calls."""
    if bundled := [model for model in DEFAULT_MODELS if model in configs]:
        return bundled
    known = [config for config in configs.values() if config]
    called = {step.model_name for config in known for step in config.ensemble_scheduling.step}
    called |= {parameter(config, "encoder") for config in known}
    called |= {callee for model in configs for callee in repository.callees(model)} if repository else set()
    outermost = [model for model in configs if model not in called]
    if len(outermost) != 1:
        choice = f"name one with --model: {', '.join(outermost[:20])}" if outermost else "check --repository"
        raise BadInput(f"{where} has {len(outermost) or 'no'} models: {choice}")
    return outermost


def make_ready(jobs: list[Job], progress: Callable[[str], None]) -> None:
    """Exports and builds what is missing, for a server that Headway starts."""
    request, repository = jobs[0].request, jobs[0].request.repository
    if request.triton or not repository:
        return
    require_startable(request.triton_binary)
    needed = repository.readable(repository.with_dependencies([job.model for job in jobs]), lambda _: None)
    export_missing(repository, map(repository.owner, needed), progress)
    refresh_plans(repository, needed, progress)
    # Now, so that the last model's limit does not end a long tune.
    for job in jobs:
        engine = engine_of(repository.config(job.model))
        if engine in _TEXT_ENGINES and not request.input_data:
            limits = LengthLimits(repository.manifest(job.model).max_tokens, engine is Engine.DECODER)
            limits.refuse_oversized(job.workload, job.model)


@contextmanager
def opened(
    job: Job,
    budget: Budget,
    progress: Callable[[str], None] = lambda _: None,
    *,
    bare: bool = False,
    is_verifying: bool = False,
) -> Iterator[LiveModel[Any]]:
    if job.request.is_openai:
        with closing(served := ServedDeployment(job, progress)):
            yield LiveServedLlm(served, served.inspect(job.model, 0), budget, is_verifying=is_verifying)
        return
    with closing(deployment_for(job)) as live:
        parts = live.inspect(job.model, load_timeout_s(job.request.load_timeout_s, budget))
        config = parts.served[job.model]
        is_decoder = engine_of(config) is Engine.DECODER
        # Without the wrapper, vLLM's settings are in model.json, where a tuned config cannot reach them.
        if has_vllm_wrapper(config) or (is_decoder and job.request.black_box):
            yield LiveExternalLlm(live, parts, bare=bare)
        else:
            yield (LiveLlm if is_decoder else LiveBatcher)(live, parts, bare=bare)
