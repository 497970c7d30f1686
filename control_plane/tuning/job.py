"""One model's part of a request, checked before anything is exported or started."""

import contextlib
import ipaddress
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from control_plane.errors import BadInput, brief, suggest
from control_plane.export.install import export_missing
from control_plane.export.plans import refresh_plans
from control_plane.load.schedule import LengthLimits
from control_plane.machine import describe_hardware, usable_cores
from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload
from control_plane.triton.configs import Engine, ModelConfig, engine_of, parameter
from control_plane.triton.connection import Address, Triton
from control_plane.triton.repository import DEFAULT_MODELS, DEFAULT_OUTPUT, Repository
from control_plane.triton.server.launch import require_startable
from control_plane.tuning.request import TuneRequest

_TEXT_ENGINES = (Engine.DECODER, Engine.EMBEDDER, Engine.RERANKER)


@dataclass(frozen=True)
class Job:
    request: TuneRequest
    model: str

    @cached_property
    def workload(self) -> Workload:
        return self.request.workload.for_model(self.model)

    @cached_property
    def repository(self) -> Repository | None:
        """If it has the model."""
        repository = self.request.repository
        return repository if repository and self.model in repository.models() else None

    @cached_property
    def cores(self) -> int | None:
        """None for a server on another machine."""
        return usable_cores() if self.request.triton is None or _is_here(self.request.triton) else None

    @property
    def hardware(self) -> str:
        return describe_hardware() if self.cores else f"the server at {self.request.triton}"

    @property
    def exported(self) -> Repository | None:
        """The repository, if it holds weights that Headway exported for the model."""
        repository = self.repository
        is_own = repository and engine_of(repository.config(self.model))
        return repository if is_own and repository and not repository.needs_export(self.model) else None

    def folder(self, model: str) -> Path:
        """Where a model's results go. A server names its models, and must not choose a path."""
        if model.startswith(".") or "/" in model or "\0" in model:
            raise BadInput(f"the model name {brief(model)} cannot be a folder's name")
        root = self.request.output or (self.repository.root if self.repository else DEFAULT_OUTPUT)
        return root.resolve() / model

    def tuned_path(self, model: str) -> Path:
        return self.folder(model) / "configs" / f"{self.request.name}.pbtxt"

    def reporting(self, progress: Callable[[str], None]) -> Callable[[str], None]:
        return lambda message: progress(f"{self.model}: {message}")

    def mix(self, *, streaming: bool) -> Mix:
        return self.request.sla_mix.checked_mix(self.model, streaming=streaming)


def choose_jobs(request: TuneRequest) -> list[Job]:
    configs = _running_models(request.triton) if request.triton else _repository_models(request)
    where = (
        f"the Triton at {request.triton}"
        if request.triton
        else request.repository and request.repository.root
    )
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
        with contextlib.suppress(BadInput):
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


def _is_here(address: str) -> bool:
    try:
        found = socket.getaddrinfo(Address.parse(address).host, None)
        hosts = [ipaddress.ip_address(each[4][0]) for each in found]
    except (OSError, ValueError):
        return False
    return all(host.is_loopback or host.is_unspecified for host in hosts)
