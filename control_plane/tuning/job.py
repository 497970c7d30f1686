"""One model's part of a request: its workload, its SLA, and where its results go."""

import ipaddress
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from control_plane.errors import BadInput, brief
from control_plane.machine import describe_hardware, usable_cores
from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload
from control_plane.triton.configs import engine_of
from control_plane.triton.connection import Address
from control_plane.triton.repository import DEFAULT_OUTPUT, Repository
from control_plane.tuning.request import TuneRequest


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
        triton, url = self.request.triton, self.request.url
        host = Address.parse(triton).host if triton else urlsplit(url).hostname if url else None
        return usable_cores() if host is None or _is_here(host) else None

    @property
    def hardware(self) -> str:
        return (
            describe_hardware() if self.cores else f"the server at {self.request.triton or self.request.url}"
        )

    @property
    def exported(self) -> Repository | None:
        """The repository, if it holds weights that Headway exported for the model."""
        repository = self.repository
        is_own = repository and engine_of(repository.config(self.model))
        return repository if is_own and repository and not repository.needs_export(self.model) else None

    def folder(self, model: str) -> Path:
        """Where a model's results go. A server names its models, and must not choose a path."""
        if self.request.is_openai:
            # There, a model is usually named by its place on the hub or on a disk.
            model = model.replace("/", "--").lstrip(".-") or "model"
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


def _is_here(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
        addresses = [ipaddress.ip_address(info[4][0]) for info in found]
    except (OSError, ValueError):
        return False
    return all(address.is_loopback or address.is_unspecified for address in addresses)
