"""What a user asks to have tuned, verified, swept or simulated, by the command or over gRPC."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from control_plane.errors import BadInput
from control_plane.spec.input_data import InputData
from control_plane.spec.mix import SlaMix
from control_plane.spec.workload import Workload
from control_plane.triton.repository import Repository
from control_plane.tuning.launch import Launch

DEFAULT_DURATION_S = 30.0
DEFAULT_LOAD_TIMEOUT_S = 120.0
MAX_DURATION_S = 3600.0
MAX_RATE_RPS = 100_000
MAX_CONCURRENCY = 10_000
MAX_POINTS = 1000
MAX_REQUESTS = 1_000_000


@dataclass(frozen=True)
class TuneRequest:
    sla_mix: SlaMix
    workload: Workload = field(default_factory=Workload)
    models: tuple[str, ...] = ()
    # With `triton`, it may be None. It then only supplies tokenizers, and takes the results.
    repository: Repository | None = None
    # A running server's gRPC address. Without it, one is started.
    triton: str | None = None
    triton_metrics: str | None = None
    triton_binary: Path | None = None
    config_name: str | None = None
    input_data: InputData | None = None
    # Where results go, a folder for each model. Default: the repository, else `headway-results`.
    output: Path | None = None
    seed: int | None = None
    fresh: bool = False  # ignores stored profiles and interrupted runs
    lower_max_batch_size: bool = False
    together: bool = False  # the models share a machine, and are measured under their joint load
    black_box: bool = False  # measures one of Headway's own LLMs as it must measure vLLM
    load_timeout_s: float = DEFAULT_LOAD_TIMEOUT_S
    # In Triton's place, an OpenAI-compatible server: a running one, or how to start one. Never over gRPC.
    url: str | None = None
    launch: Launch | None = None
    key: str | None = field(default=None, repr=False)

    @property
    def is_openai(self) -> bool:
        return bool(self.url or self.launch)

    @property
    def server_words(self) -> str:
        """What is done first, to have a server."""
        if self.is_openai:
            return f"using the server at {self.url}" if self.url else "using the --launch command"
        return f"using the Triton at {self.triton}" if self.triton else "starting Triton"

    @property
    def name(self) -> str:
        return self.config_name or self.sla_mix.name

    def seed_or_random(self) -> int:
        return secrets.randbits(32) if self.seed is None else self.seed


def check_rate(rate_rps: float | None) -> None:
    if rate_rps is not None and not 0 < rate_rps <= MAX_RATE_RPS:
        raise BadInput(f"a rate must be above 0 and at most {MAX_RATE_RPS:,} requests a second")


@dataclass(frozen=True)
class Grid:
    """A sweep runs each combination of `settings` at each rate and each concurrency."""

    rates_rps: tuple[float, ...] = ()
    concurrencies: tuple[int, ...] = ()
    settings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    duration_s: float = DEFAULT_DURATION_S
    bare: bool = False  # straight to Triton, with no gateway

    def __post_init__(self) -> None:
        for rate_rps in self.rates_rps:
            check_rate(rate_rps)
        if not all(0 < callers <= MAX_CONCURRENCY for callers in self.concurrencies):
            raise BadInput(f"a concurrency must be from 1 to {MAX_CONCURRENCY:,}")
        if not 0 < self.duration_s <= MAX_DURATION_S:
            raise BadInput("a sweep's duration must be above 0 and at most 1h")
        if (count := max(self.rates_rps, default=0) * self.duration_s) > MAX_REQUESTS:
            raise BadInput(f"a point would send {count:,.0f} requests, and the limit is {MAX_REQUESTS:,}")
        points = max(1, len(self.rates_rps) + len(self.concurrencies))
        for values in self.settings.values():
            points *= len(values)
        if not 0 < points <= MAX_POINTS:
            raise BadInput(f"a sweep must have from 1 to {MAX_POINTS:,} points, not {points:,}")

    def loads(self, rates_rps: Iterable[float]) -> list[tuple[float | None, int | None]]:
        """Each is a rate, or else a number of callers."""
        return [
            *((rate_rps, None) for rate_rps in sorted(set(rates_rps))),
            *((None, callers) for callers in sorted(set(self.concurrencies))),
        ]
