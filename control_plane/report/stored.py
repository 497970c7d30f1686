"""Reads back what a stored result says of its cost."""

import json
from dataclasses import astuple, replace
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator

from control_plane.errors import BadInput
from control_plane.report.cost import Basis, Term
from control_plane.spec.prices import Pricing

SCHEMA = 1
MAX_RESULT_BYTES = 50_000_000
# Wide enough for any real rate or length, and narrow enough that no cost overflows.
_LEAST, _MOST = 1e-12, 1e12
_FIX = "give the .json file beside a report of 'headway tune' or 'headway sweep'"


class StoredCost(BaseModel):
    basis: Basis
    price_per_hour: Term
    daily_requests: Term
    peak_factor: Term

    @field_validator("basis")
    @classmethod
    def _in_range(cls, basis: Basis) -> Basis:
        if not basis.goodput_rps or not all(_LEAST < each < _MOST for each in astuple(basis) if each):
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


def read_results(path: Path) -> list[StoredResult]:
    """From one model's file, or from what `tune --json` printed."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_RESULT_BYTES + 1)
        if len(raw) > MAX_RESULT_BYTES:
            raise BadInput(f"{path}: is larger than the limit of 50 MB for a result; {_FIX}")
        document = json.loads(raw)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}); check the path") from None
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
