"""What a tune, a sweep or a simulation found.

Latencies are keyed `latency_p50`, `latency_p95` and `latency_p99`, or for a model that streams, `ttft_*`
and `tpot_*`. A live run adds `latency_mean` or `ttft_mean`, and for a stream `longest_gap`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from control_plane.errors import HeadwayError
from control_plane.load.statistics import attainment_interval
from control_plane.spec.mix import Mix
from control_plane.tuning.gpu_watch import GpuUse
from control_plane.tuning.route import Route

# Settings by the names that users know.
Described = dict[str, object]
Evidence = Literal["proven", "estimated"]
Bottleneck = Literal["model", "gateway", "driver"]


@dataclass(frozen=True)
class Workers:
    """How many of the gateway's workers a rate needs, by its clients' protocol."""

    grpc: int = 1
    http: int = 1


@dataclass(frozen=True)
class ClassResult:
    name: str
    requests: int
    met: int
    latencies_ms: dict[str, float]

    @property
    def attainment(self) -> float:
        return self.met / self.requests if self.requests else 0.0


@dataclass(frozen=True)
class Trial:
    """One live run."""

    rate_rps: float  # offered; for a closed loop, what it reached
    requests: int
    met: int
    passed: bool
    verdict: str
    latencies_ms: dict[str, float]
    driver_trouble: str | None
    throughput_rps: float = 0.0  # answers, in time or not
    classes: list[ClassResult] = field(default_factory=list)
    # How many batches, or steps of an LLM, had each size.
    batch_sizes: dict[int, int] = field(default_factory=dict)
    # The mean request's time by stage, in order.
    time_ms: dict[str, float] = field(default_factory=dict)
    gpu: GpuUse | None = None
    gateway_load: float | None = None  # the share of a core that each worker used

    @property
    def attainment(self) -> float:
        return self.met / self.requests if self.requests else 0.0

    @property
    def attainment_interval(self) -> tuple[float, float]:
        return attainment_interval(self.met, self.requests)


@dataclass(frozen=True)
class LiveTrial:
    settings: Described
    trial: Trial
    # What the simulator said of the same requests, before they were sent.
    predicted_ms: dict[str, float]


@dataclass(frozen=True)
class SimulatedPoint:
    rate_rps: float
    passed: bool
    classes: list[ClassResult]
    latencies_ms: dict[str, float]

    @property
    def attainment(self) -> float:
        return sum(result.met for result in self.classes) / sum(result.requests for result in self.classes)


@dataclass(frozen=True)
class Candidate:
    """One of the best few, simulated, with the same margin as the goodput."""

    settings: Described
    goodput_rps: float
    # The median latency or TTFT at `TuneResult.common_rate_rps`.
    typical_ms: float


@dataclass(frozen=True)
class Comparison:
    """By the calibrated simulator, with the same margin as the goodput. The chosen one has the goodput."""

    settings: Described
    goodput_rps: float  # 0 if it cannot meet the SLA
    curve: list[SimulatedPoint]


@dataclass(frozen=True)
class TrafficFacts:
    description: str
    generates: bool
    # Means. None where the model has no tokens, and the workload names none.
    prompt_tokens: float | None
    output_tokens: float | None
    # Of a trace with times: its mean rate, and its busiest stretch's rate over that.
    rate_rps: float | None
    peak_factor: float | None


@dataclass(frozen=True)
class Setup:
    """What was measured, and where."""

    model: str
    sla: str
    mix: Mix
    traffic: TrafficFacts
    hardware: str
    cores: int | None  # None for a server on another machine
    triton_version: str
    # The report's path without a suffix. A name may hold dots, so append to it.
    report_stem: Path


@dataclass(frozen=True)
class ServerSetup:
    """How to run an OpenAI-compatible server as it was tuned."""

    url: str
    gateway_file: Path
    command: str = ""  # if the tune started it
    starts: int = 0


@dataclass(frozen=True)
class TuneResult:
    setup: Setup
    seconds: float
    simulations: int = 0
    trials: list[LiveTrial] = field(default_factory=list)
    # What the user should know: an assumed shape, a model that cannot batch, a reused profile.
    notes: list[str] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    common_rate_rps: float = 0.0
    # When the SLA can be met:
    proof: Trial | None = None  # all the live requests at the goodput, which is its rate
    settings: Described = field(default_factory=dict)
    config: Path | None = None
    server: ServerSetup | None = None
    predicted_rps: float = 0.0  # before any trial
    evidence: Evidence = "estimated"
    # Where the true goodput of these settings lies, at 90%. It includes the promised one.
    goodput_interval_rps: tuple[float, float] = (0.0, 0.0)
    proof_budget_s: float | None = None  # that would prove an estimated goodput
    limited_by: Bottleneck = "model"
    route: Route | None = None  # that its trials took. None for a URL, or with nothing found
    workers: Workers | None = None
    # Of the config that was in force, with the same margin. 0 if it cannot meet the SLA.
    previous_rps: float = 0.0
    previous_is_live: bool = False
    last_tuned_rps: float | None = None  # what the tuned config before this one recorded
    # The other models that were under load meanwhile. Without any, the figure assumes a machine to itself.
    together_with: tuple[str, ...] = ()
    # By "chosen", "previous", "no batching" and, for a model that can batch, "rule of thumb".
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    # By model: its config's text before and after.
    config_texts: dict[str, tuple[str, str]] = field(default_factory=dict)
    # When it cannot. A mix's keys name the class too, as in "chat ttft".
    nearest_targets_s: dict[str, float] = field(default_factory=dict)
    nearest_is_live: bool = False
    # When it ended early. The fields above then hold the results so far.
    error: HeadwayError | None = None

    @property
    def feasible(self) -> bool:
        return self.proof is not None

    @property
    def small_sample(self) -> bool:
        return self.proof is not None and self.proof.requests < self.setup.mix.full_sample


@dataclass(frozen=True)
class VerifyResult:
    setup: Setup
    seconds: float
    rate_rps: float = 0.0
    holds: bool = False
    evidence: Evidence = "estimated"  # of the verdict, whichever it is
    goodput_interval_rps: tuple[float, float] = (0.0, 0.0)
    proof_budget_s: float | None = None  # that would settle an estimated verdict
    limited_by: Bottleneck = "model"
    route: Route | None = None  # that its trials took. None for a URL, or with nothing found
    workers: Workers | None = None
    sample: Trial | None = None  # all the live requests
    trials: list[LiveTrial] = field(default_factory=list)
    settings: Described = field(default_factory=dict)
    config: Path | None = None  # None for a running server's own
    notes: list[str] = field(default_factory=list)
    error: HeadwayError | None = None  # when it ended early, with no verdict


@dataclass(frozen=True)
class SweepPoint:
    """At an open-loop rate, or else with a fixed number of callers."""

    settings: Described
    rate_rps: float | None
    concurrency: int | None
    trial: Trial


@dataclass(frozen=True)
class SweepResult:
    setup: Setup
    seconds: float
    points: list[SweepPoint]
    existing: Described  # the settings that the model had
    notes: list[str] = field(default_factory=list)
    # Of the best point, by model: its config's text before and after.
    config_texts: dict[str, tuple[str, str]] = field(default_factory=dict)
    # When it ended early or left settings out. `points` then holds the results so far.
    error: HeadwayError | None = None

    @property
    def best(self) -> SweepPoint | None:
        """The highest open-loop rate that passed; of equals, the quickest."""
        return max(
            (point for point in self.points if point.rate_rps and point.trial.passed),
            key=lambda point: (point.rate_rps or 0, -max(point.trial.latencies_ms.values(), default=0)),
            default=None,
        )


@dataclass(frozen=True)
class Simulation:
    """A prediction from a stored profile: at the rate that was asked for, or else at the goodput."""

    model: str
    settings: Described
    goodput_rps: float
    point: SimulatedPoint
