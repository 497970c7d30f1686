"""Finds the LLM profile that a user names: a bundled one, a tuned model's, or a file."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from control_plane.errors import BadInput, brief, suggest
from control_plane.triton.repository import DEFAULT_ROOT, PROFILE_PATH
from control_plane.tuning.kinds.llm.performance import LlmPerformance
from control_plane.tuning.storage.bundled_profiles import BUNDLED_PROFILES
from control_plane.tuning.storage.stored import FORMAT, AnyPerformance, Profile

MAX_BYTES = 16 * 2**20


@dataclass(frozen=True)
class NamedProfile:
    name: str
    model: str  # whose targets and workload apply
    twin: LlmPerformance
    is_estimate: bool


def find_profile(name: str, root: Path | None) -> NamedProfile:
    if bundled := BUNDLED_PROFILES.get(name.lower()):
        return NamedProfile(name.lower(), "chat", bundled(), is_estimate=True)
    tuned = {path.parents[1].name: path for path in (root or DEFAULT_ROOT).glob(f"*/{PROFILE_PATH}")}
    path = tuned.get(name) or Path(name)
    if not path.is_file():
        raise BadInput(
            f"--profile: {brief(name)} is no file, bundled profile or tuned model: "
            f"{suggest(name, [*BUNDLED_PROFILES, *tuned])}\n'headway tune' leaves a model's profile."
        )
    model = (
        path.resolve().parents[1].name
        if path.match(PROFILE_PATH) and path.resolve().parent.parent.name
        else "chat"
    )
    if not isinstance(twin := read_performance(path), LlmPerformance):
        raise BadInput(f"{path} is not an LLM's profile of steps, which policies need: give that of 'chat'")
    return NamedProfile(name, model, twin, is_estimate=False)


def read_performance(path: Path) -> AnyPerformance:
    """It may come from any machine."""
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is larger than a profile's limit of {MAX_BYTES // 2**20} MB")
    try:
        document = json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
        if document["format"] > FORMAT:
            raise BadInput(f"{path} was written by a newer Headway: upgrade")
        twin = TypeAdapter(Profile).validate_python(document["content"]).twin
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(
            f"{path} is not a profile: give a <model>/{PROFILE_PATH} that 'headway tune' wrote"
        ) from None
    if isinstance(twin, LlmPerformance) and not twin.is_sound:
        raise BadInput(f"{path} is damaged: its costs or limits make no sense; tune the model again")
    return twin


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
