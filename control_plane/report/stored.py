"""Reads back what a stored result says of its cost."""

import json
from dataclasses import astuple, replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator, model_validator

from control_plane.errors import BadInput
from control_plane.report.cost import Basis, Term
from control_plane.spec.prices import Pricing
from control_plane.spec.text import read_bytes

SCHEMA = 1
MAX_RESULT_BYTES = 50_000_000
# Wide enough for any real rate or length, and narrow enough that no cost overflows.
_MIN, _MAX = 1e-12, 1e12
# A baseline is all but idle if it carries so little of the goodput, and has so few requests open on average.
_MAX_IDLE_SHARE, _MAX_IDLE_REQUESTS = 0.1, 0.25
_FIX = "give the .json file beside a report of 'headway tune' or 'headway sweep'"


class StoredCost(BaseModel):
    basis: Basis
    price_per_hour: Term
    daily_requests: Term
    peak_factor: Term

    @field_validator("basis")
    @classmethod
    def _in_range(cls, basis: Basis) -> Basis:
        if not basis.goodput_rps or not all(_MIN < number < _MAX for number in astuple(basis) if number):
            raise ValueError("holds a number that is out of range")
        return basis

    def completing(self, pricing: Pricing) -> Pricing:
        """What was given then still holds, unless it is given again."""

        def latest(now: float | None, then: Term) -> float | None:
            return then.value if now is None and then.source == "given" else now

        return replace(
            pricing,
            price_per_hour=latest(pricing.price_per_hour, self.price_per_hour),
            daily_requests=latest(pricing.daily_requests, self.daily_requests),
            peak_factor=latest(pricing.peak_factor, self.peak_factor),
        )


class StoredResult(BaseModel):
    model: str
    cost: StoredCost | None
    evidence: str | None = None
    latencies_ms: dict[str, float | None] = {}

    @model_validator(mode="after")
    def _without_an_idle_baseline(self) -> Self:
        """Results without `evidence` gave a rate near zero, and not 0, to what cannot meet the SLA."""
        if self.cost and self.evidence is None and self._baseline_is_idle(self.cost.basis):
            self.cost.basis = replace(self.cost.basis, unbatched_rps=0.0)
        return self

    def _baseline_is_idle(self, basis: Basis) -> bool:
        if not basis.unbatched_rps or basis.unbatched_rps > _MAX_IDLE_SHARE * basis.goodput_rps:
            return False
        # The share alone would also catch a model that batching truly speeds up many times.
        latency, ttft, tpot = (
            self.latencies_ms.get(f"{key}_p50") or 0 for key in ("latency", "ttft", "tpot")
        )
        request_s = (latency + ttft + tpot * (basis.output_tokens or 0)) / 1e3
        return basis.unbatched_rps * request_s < _MAX_IDLE_REQUESTS


def read_results(path: Path) -> list[StoredResult]:
    """From one model's file, or from what `tune --json` printed."""
    if len(raw := read_bytes(path, MAX_RESULT_BYTES)) > MAX_RESULT_BYTES:
        raise BadInput(f"{path}: is larger than the limit of 50 MB for a result; {_FIX}")
    try:
        document = json.loads(raw)
    except (ValueError, RecursionError):
        raise BadInput(f"{path}: is not JSON; {_FIX}") from None
    schema = document.get("schema") if isinstance(document, dict) else None
    if isinstance(schema, int) and schema > SCHEMA:
        raise BadInput(f"{path}: was written by a newer Headway; upgrade, or tune again")
    if schema != SCHEMA:
        raise BadInput(f"{path}: is not a result of Headway's; {_FIX}")
    try:
        return TypeAdapter(list[StoredResult]).validate_python(document.get("models", [document]))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][1:])) or "models"
        problem = "is missing" if first["type"] == "missing" else "is not valid"
        raise BadInput(f"{path}: '{key}' {problem}; {_FIX}") from None
