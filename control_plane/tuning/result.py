"""What tuning found for one model."""

from dataclasses import dataclass, field
from pathlib import Path

from control_plane.spec.sla import Targets
from control_plane.tuning.trial import Trial


@dataclass(frozen=True)
class TuneResult:
    model: str
    sla: str
    targets: Targets
    seconds: float
    simulations: int
    trials: list[tuple[dict[str, object], Trial]]
    # When the SLA can be met:
    proof: Trial | None = None
    settings: dict[str, object] = field(default_factory=dict)
    config: Path | None = None
    predicted_rps: float = 0.0
    unbatched_rps: float = 0.0
    # When it cannot:
    nearest_targets_s: dict[str, float] = field(default_factory=dict)
    nearest_is_live: bool = False

    @property
    def feasible(self) -> bool:
        return self.proof is not None

    @property
    def small_sample(self) -> bool:
        return self.proof is not None and self.proof.requests < self.targets.full_sample
