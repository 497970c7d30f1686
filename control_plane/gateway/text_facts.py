"""A text model's tokenizer, and the length of its context."""

import contextlib
import logging
from pathlib import Path

from control_plane.errors import HeadwayError
from control_plane.gateway.models.tokenizer import TextCodec
from control_plane.gateway.upstreams.model_info import ModelInfo
from control_plane.model_contract.manifest import MANIFEST_FILE, Manifest
from control_plane.model_contract.parameters import LlmSettings, truncates
from control_plane.spec.gateway import GatewayConfig
from control_plane.triton.configs import parameter, parameters
from control_plane.triton.metrics import model_metrics

_log = logging.getLogger(__name__)


def read_text_facts(
    info: ModelInfo, config: GatewayConfig, repository: Path | None, metrics_url: str | None
) -> tuple[TextCodec | None, int | None]:
    source = config.file.model(info.name).tokenizer
    limits = []
    if repository:
        exported = repository / (parameter(info.config, "encoder") or info.name) / "1"
        if info.reads_text and (exported / MANIFEST_FILE).exists():
            source = source or str(exported)
            limits.append(Manifest.read(exported).max_tokens)
    if info.is_own_decoder:
        limits.append(LlmSettings.read(parameters(info.config)).max_context_tokens)
        with contextlib.suppress(OSError, KeyError, ValueError):
            # A small KV cache shortens the context, and only the engine knows by how much.
            limits.append(int(model_metrics(metrics_url or "", info.name)["headway_llm_context_tokens"]))
    codec = None
    if source := source or (parameter(info.config, "checkpoint") if info.reads_text else ""):
        try:
            codec = TextCodec.find(source, config.folder)
        except HeadwayError as error:
            _log.warning("%s: %s", info.name, error)
    limited = info.is_llm or (info.is_reranker and not truncates(parameters(info.config)))
    return codec, min(filter(None, limits), default=None) if limited else None
