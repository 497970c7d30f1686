"""Several SLAs that share one model, each with its part of the traffic."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from control_plane.errors import BadInput, brief
from control_plane.spec.sla import Sla, Targets, load_sla

MIXED_NAME = "mixed"
MAX_CLASSES = 16
_MIN_SHARE = 0.001
_WITH_SHARE = re.compile(r"(.+):\s*([-+]?[\d.]+)\s*%?")


@dataclass(frozen=True)
class TrafficClass:
    name: str
    priority: int
    share: float
    targets: Targets


@dataclass(frozen=True)
class Mix:
    """What one model must meet: every class its own attainment."""

    classes: tuple[TrafficClass, ...]

    @classmethod
    def single(cls, targets: Targets, name: str = "tuned") -> "Mix":
        return cls((TrafficClass(name, 1, 1.0, targets),))

    @property
    def full_sample(self) -> int:
        """The fewest requests in which each class has a full sample of its own."""
        return max(math.ceil(round(part.targets.full_sample / part.share, 6)) for part in self.classes)

    @property
    def priorities(self) -> list[int]:
        return sorted({part.priority for part in self.classes})

    @property
    def first_output_s(self) -> float:
        return min(part.targets.first_output_s for part in self.classes)

    @property
    def max_batch_delay_s(self) -> float:
        """A batch mixes classes, so the least patient one decides."""
        return min(
            part.targets.first_output_s if (delay_s := part.targets.max_batch_delay_s) is None else delay_s
            for part in self.classes
        )

    def __str__(self) -> str:
        if len(self.classes) == 1:
            return str(self.classes[0].targets)
        return "; ".join(f"{part.share * 100:.3g}% {part.name}: {part.targets}" for part in self.classes)


@dataclass(frozen=True)
class SlaMix:
    """SLAs with their shares of the traffic, which sum to 1."""

    shares: tuple[tuple[Sla, float], ...]

    @classmethod
    def weighted(cls, weights: Sequence[tuple[Sla, float | None]]) -> "SlaMix":
        """With no weights at all, the shares are equal."""
        if not 0 < len(weights) <= MAX_CLASSES:
            raise BadInput(f"give from 1 to {MAX_CLASSES} SLAs, not {len(weights)}")
        names = [sla.name.lower() for sla, _ in weights]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise BadInput(f"the SLA '{twice}' is given twice: give it once, or rename one of them")
        if len({weight is None for _, weight in weights}) > 1:
            raise BadInput("give every SLA a share, such as chat:30 and documents:70, or give none")
        numbers = [1.0 if weight is None else weight for _, weight in weights]
        for name, number in zip(names, numbers, strict=True):
            if not 0 < number < math.inf or number < _MIN_SHARE * sum(numbers):
                raise BadInput(f"the share of '{name}' must be at least {_MIN_SHARE:.1%} of the traffic")
        return cls(tuple((sla, n / sum(numbers)) for (sla, _), n in zip(weights, numbers, strict=True)))

    @property
    def slas(self) -> list[Sla]:
        return [sla for sla, _ in self.shares]

    @property
    def name(self) -> str:
        return self.slas[0].name if len(self.shares) == 1 else MIXED_NAME

    def mix(self, model: str, *, streaming: bool) -> Mix:
        return Mix(
            tuple(
                TrafficClass(sla.name, sla.priority, share, sla.targets(model, streaming=streaming))
                for sla, share in self.shares
            )
        )

    def checked_mix(self, model: str, *, streaming: bool) -> Mix:
        mix = self.mix(model, streaming=streaming)
        for part in mix.classes:
            if not part.targets.limits_s:
                keys = "ttft or tpot, since it streams" if streaming else "latency"
                raise BadInput(f"the SLA '{part.name}' sets no target for '{model}': add {keys}")
        return mix


def load_sla_mix(options: Sequence[str]) -> SlaMix:
    """Each is a preset or a file, with or without `:SHARE`."""
    weights: list[tuple[Sla, float | None]] = []
    for written in options:
        if not (match := _WITH_SHARE.fullmatch(written.strip())):
            weights.append((load_sla(written), None))
            continue
        try:
            weight = float(match[2])
        except ValueError:
            raise BadInput(f"--sla: {brief(match[2])} is not a share: write it like chat:30") from None
        weights.append((load_sla(match[1]), weight))
    return SlaMix.weighted(weights)
