"""Service-level agreements: the presets and users' files."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from control_plane.errors import BadInput, brief, suggest
from control_plane.files import user_path
from control_plane.scheduling.sla import is_met, slo_ratio
from control_plane.spec.documents import Settings, not_a_flag, one_or_many, read_mapping
from control_plane.spec.names import checked_name
from control_plane.spec.units import format_duration, parse_duration_s, parse_share

BEST_EFFORT_SAMPLE = 100


def _positive_duration_s(written: object) -> float:
    seconds = parse_duration_s(written)
    if seconds <= 0:
        raise ValueError("must be more than zero")
    return seconds


def _attainment(written: object) -> float | None:
    if isinstance(written, str) and re.fullmatch(r"best[ _-]?effort", written.strip().lower()):
        return None
    share = parse_share(written)
    if not 0 < share < 1:
        raise ValueError(
            f"{brief(written)} must be above 0% and below 100%, which no sample can prove: "
            "write 99.9%, say, or 'best effort'"
        )
    return share


Duration = Annotated[float, BeforeValidator(_positive_duration_s)]
Delay = Annotated[float, BeforeValidator(parse_duration_s)]
Attainment = Annotated[float | None, BeforeValidator(_attainment)]
Name = Annotated[str, BeforeValidator(checked_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(one_or_many), Field(min_length=1)]


@dataclass(frozen=True)
class Targets:
    """What one model must meet. A target of None is not checked; an attainment of None is best effort."""

    attainment: float | None
    ttft_s: float | None = None
    tpot_s: float | None = None
    latency_s: float | None = None
    max_batch_delay_s: float | None = None

    @property
    def limits_s(self) -> dict[str, float]:
        limits = {"ttft": self.ttft_s, "tpot": self.tpot_s, "latency": self.latency_s}
        return {name: limit for name, limit in limits.items() if limit is not None}

    @property
    def full_sample(self) -> int:
        """The fewest requests that prove a rate: enough for three misses to be allowed."""
        if self.attainment is None:
            return BEST_EFFORT_SAMPLE
        return math.ceil(round(3 / (1 - self.attainment), 6))

    def allowed_misses(self, requests: int) -> int:
        if self.attainment is None:
            return requests
        return math.floor(round(requests * (1 - self.attainment), 6))

    @property
    def first_output_s(self) -> float:
        return self.ttft_s or self.latency_s or math.inf

    def met_by(self, first_output_s: float, tpot_s: float) -> bool:
        return bool(is_met(slo_ratio(first_output_s, tpot_s, self.first_output_s, self.tpot_s or math.inf)))

    def __str__(self) -> str:
        limits = ", ".join(f"{name} {format_duration(limit)}" for name, limit in self.limits_s.items())
        share = "best effort" if self.attainment is None else f"{self.attainment * 100:g}% of requests"
        return f"{limits} for {share}" if limits else share


class _Terms(Settings):
    attainment: Attainment = 0.99
    ttft: Duration | None = None
    tpot: Duration | None = None
    latency: Duration | None = None
    max_batch_delay: Delay | None = None


class Sla(_Terms):
    """Durations are in seconds."""

    name: Name
    priority: Annotated[int, BeforeValidator(not_a_flag), Field(ge=1, le=100)] = 1
    models: Names | None = None
    per_model: dict[str, _Terms] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        every: list[_Terms] = [self, *self.per_model.values()]
        if not any(terms.ttft or terms.tpot or terms.latency for terms in every):
            raise ValueError("sets no target: add ttft, tpot or latency, such as 'latency: 500ms'")
        return self

    def targets(self, model: str, *, streaming: bool) -> Targets:
        terms: _Terms = self
        if override := self.per_model.get(model):
            terms = self.model_copy(update=override.model_dump(exclude_unset=True))
        if streaming:
            return Targets(terms.attainment, terms.ttft, terms.tpot, None, terms.max_batch_delay)
        return Targets(terms.attainment, None, None, terms.latency, terms.max_batch_delay)


_PRESET_KEYS = ("name", "priority", "attainment", "ttft", "tpot", "latency", "max_batch_delay")
PRESETS = {
    str(row[0]): Sla.model_validate(dict(zip(_PRESET_KEYS, row, strict=True)))
    for row in (
        ("chat", 1, "99%", "500ms", "100ms", "500ms", "100ms"),
        ("documents", 2, "95%", "2s", "500ms", "2s", "500ms"),
        ("analytics", 3, "best effort", "10s", "2s", "10s", "5s"),
    )
}


def load_sla(name_or_file: str | Path) -> Sla:
    written = str(name_or_file).strip()
    if written.lower() in PRESETS:
        return PRESETS[written.lower()]
    path = user_path(written)
    if not written or not (path.suffix or len(path.parts) > 1 or path.is_file()):
        raise BadInput(
            f"the SLA {brief(written)} is neither a preset nor a file: {suggest(written, PRESETS)}"
        )
    # A file's own name may hold anything, such as "chat (copy)".
    default_name = re.sub(r"[^\w.+ -]+", "_", path.stem)[:100].strip(" ._+-") or "sla"
    return Sla.from_mapping({"name": default_name, **read_mapping(path)}, path)
