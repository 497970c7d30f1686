"""What passes between the gateway and a worker: one task in, and then events out.

They travel as pickles. A caller's bytes are only ever a field inside one.
"""

from dataclasses import dataclass
from pathlib import Path

from control_plane.spec.mix import SlaMix

# A line of progress, or an encoded response.
Event = str | bytes


@dataclass(frozen=True)
class Task:
    """The names in it have been checked. The rest of `request` is left for the worker to read."""

    method: str
    request: bytes
    models: tuple[str, ...]
    sla_mix: SlaMix
    config_name: str
    repository: Path | None
    triton: str
    triton_metrics: str | None


@dataclass(frozen=True)
class Failure:
    code: str  # the name of a gRPC status
    message: str


INTERRUPTED = Failure("ABORTED", "the worker was stopped by a signal")
