"""Writes the configs that a tune has chosen, with a record of how they were measured."""

from dataclasses import astuple
from pathlib import Path

from control_plane.files import write_atomically
from control_plane.triton.configs import ModelConfig, config_text, set_parameters
from control_plane.triton.provenance import (
    LENGTH_PARAMETERS,
    ROUTE_PARAMETERS,
    provenance,
    without_provenance,
)
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.result import TuneResult
from control_plane.tuning.route import Route
from control_plane.tuning.settings import Settings


def write_configs(live_model: LiveModel[Settings], settings: Settings, result: TuneResult) -> Path:
    job, proof, traffic = live_model.job, result.proof, result.setup.traffic
    assert proof
    source = "the running server's config" if job.request.triton else "config.pbtxt"
    source = "an OpenAI-compatible server" if job.request.is_openai else source
    for model, config in live_model.configs(settings).items():
        facts = provenance(job.repository, model, live_model.triton_version) | {
            "tuned_hardware": job.hardware
        }
        set_parameters(config, tuned_sla=job.request.sla_mix.name, **facts)
        if model == job.model:
            set_parameters(config, tuned_goodput_rps=f"{proof.rate_rps:.4g}", tuned_requests=proof.requests)
            set_parameters(config, tuned_evidence=result.evidence, tuned_workload=job.workload.fingerprint)
            if (route := result.route) and route != Route():
                set_parameters(config, **dict(zip(ROUTE_PARAMETERS, astuple(route), strict=True)))
            if result.together_with:
                set_parameters(config, tuned_together_with=", ".join(result.together_with))
            # An embedder's tokens are only estimated by the gateway, which could not compare them.
            if traffic.generates:
                lengths = f"{traffic.prompt_tokens or 0:.1f}", f"{traffic.output_tokens or 0:.1f}"
                set_parameters(config, **dict(zip(LENGTH_PARAMETERS, lengths, strict=True)))
        header = f"# Written by 'headway tune' from {source}, for {live_model.mix}.\n"
        write_atomically(job.tuned_path(model), header + config_text(config))
    return job.tuned_path(job.model)


def config_texts(live_model: LiveModel[Settings], settings: Settings) -> dict[str, tuple[str, str]]:
    """By model, before and after. For use before the earlier configs are replaced."""

    def text(config: ModelConfig) -> str:
        return config_text(without_provenance(config))

    before = live_model.parts.written | live_model.earlier_configs()
    return {
        model: (text(before[model]), text(config)) for model, config in live_model.configs(settings).items()
    }
