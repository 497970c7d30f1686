"""What a tuned config records of how it was measured, and whether that still holds."""

import contextlib
import hashlib

from control_plane.errors import HeadwayError
from control_plane.machine import describe_hardware
from control_plane.triton.configs import ModelConfig, copy_of, engine_of, parameter
from control_plane.triton.repository import Repository

FORMAT = 1
# Which `apply` a loaded config came by.
APPLIED_PARAMETER = "applied_as"
LENGTH_PARAMETERS = ("tuned_prompt_tokens", "tuned_output_tokens")
_REQUEST = ("tuned_sla", "tuned_workload", "tuned_together_with", *LENGTH_PARAMETERS)
ROUTE_PARAMETERS = ("tuned_route", "tuned_route_processes")
_FINDINGS = ("tuned_goodput_rps", "tuned_requests", "tuned_evidence", *ROUTE_PARAMETERS)
_MEANINGS = {
    "tuned_hardware": "the hardware",
    "tuned_triton_version": "Triton's version",
    "tuned_weights": "the weights' fingerprint",
    "tuned_base_config": "the fingerprint of config.pbtxt",
}


def fingerprint(config: ModelConfig) -> str:
    return hashlib.sha256(config.SerializeToString(deterministic=True)).hexdigest()[:16]


def provenance(repository: Repository | None, model: str, triton_version: str) -> dict[str, str]:
    facts = {
        "tuned_format": str(FORMAT),
        "tuned_hardware": describe_hardware(),
        "tuned_triton_version": triton_version,
    }
    if repository and model in repository.models():
        base = repository.config(model)
        facts["tuned_base_config"] = fingerprint(base)
        if engine_of(base) and not repository.needs_export(model):
            facts["tuned_weights"] = repository.manifest(model).fingerprint
    return facts


def without_provenance(config: ModelConfig) -> ModelConfig:
    plain = copy_of(config)
    for key in (*_MEANINGS, *_REQUEST, *_FINDINGS, "tuned_format", APPLIED_PARAMETER):
        plain.parameters.pop(key, None)
    return plain


def portable(config: ModelConfig) -> ModelConfig:
    """Without an earlier tune's record, or the name of the embedded server's stand-in for a backend."""
    plain = without_provenance(config)
    if plain.backend in ("onnxruntime", "tensorrt") and plain.runtime == "model.py":
        plain.ClearField("runtime")
    return plain


def tuned_goodput_rps(config: ModelConfig) -> float | None:
    return _number(config, "tuned_goodput_rps") or None


def tuned_lengths(config: ModelConfig) -> tuple[float, float] | None:
    """The mean prompt and output, in tokens."""
    prompt_tokens, output_tokens = (_number(config, key) for key in LENGTH_PARAMETERS)
    return (prompt_tokens, output_tokens) if prompt_tokens else None


def _number(config: ModelConfig, key: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-9 < (number := float(parameter(config, key))) < 1e12:
            return number
    return 0.0


def changes_since_tuning(
    repository: Repository, model: str, tuned: ModelConfig, triton_version: str
) -> list[str]:
    written = parameter(tuned, "tuned_format")
    if written.isdecimal() and int(written) > FORMAT:
        raise HeadwayError(
            f"the tuned config of '{model}' was written by a newer Headway: upgrade, or tune again"
        )
    now = provenance(repository, model, triton_version)
    return [
        f"{meaning} was '{then}' and is '{now[key]}'"
        for key, meaning in _MEANINGS.items()
        if key in now and (then := parameter(tuned, key)) and then != now[key]
    ]
