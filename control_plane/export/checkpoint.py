"""Finds a checkpoint, on the Hugging Face hub or in a folder, and saves what the engine needs of it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from control_plane.errors import BadInput, HeadwayError
from control_plane.files import user_path
from control_plane.model_contract.manifest import TOKENIZER_FILE

# Settings, tokenizer and weights; not the copies in other formats that many repositories carry.
_SETTINGS = ["*.json", "*.txt", "*.jinja", "*.model"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*", "runs/*"]


class Exported(NamedTuple):
    """What an exporter says of the model that it has written."""

    check: str  # how well it matched the original
    max_tokens: int
    shapes: Mapping[str, Any] = {}  # by their fields in the manifest


def resolve(checkpoint: str) -> str:
    """A folder's absolute path, or else a name on the hub."""
    if user_path(checkpoint).is_dir():
        return str(user_path(checkpoint).resolve())
    if checkpoint.startswith((".", "/", "~")) or checkpoint.count("/") > 1:
        raise BadInput(f"the checkpoint folder {checkpoint} does not exist; check the path")
    return checkpoint


def fetch(checkpoint: str, *, weights: bool) -> Path:
    if not (folder := Path(resolve(checkpoint))).is_absolute():
        folder = _download(checkpoint, [*_SETTINGS, "*.safetensors"] if weights else _SETTINGS)
        if weights and not any(folder.glob("*.safetensors")):
            folder = _download(checkpoint, ["pytorch_model*.bin"])
    if not (folder / "config.json").is_file():
        raise BadInput(
            f"{checkpoint} has no config.json: give a folder made by save_pretrained, or a hub name"
        )
    return folder


def _download(name: str, patterns: list[str]) -> Path:
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS)
        )
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, huggingface_hub.errors.HFValidationError):
            raise BadInput(
                f"'{name}' is neither a folder nor a model that the Hugging Face hub offers: "
                "check the name, or set HF_TOKEN if it is gated"
            ) from None
        raise HeadwayError(
            f"cannot download '{name}' ({type(error).__name__}): check the network, or give a local folder"
        ) from None


def read_json(path: Path, default: Any) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else default
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None


def load_weights(auto_class: Any, source: Path, **options: Any) -> Any:
    model, report = auto_class.from_pretrained(source, dtype="float32", output_loading_info=True, **options)
    # transformers fills what is missing with random numbers, and would then agree with the export.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise BadInput(f"the checkpoint lacks {len(missing)} of its model's weights, such as {missing[0]}")
    return model.eval()


def token_limit(model: Any, tokenizer: Any) -> int:
    # RoBERTa's positions begin after its padding index.
    padding_index = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    positions = model.config.max_position_embeddings - (0 if padding_index is None else padding_index + 1)
    return int(min(positions, tokenizer.model_max_length))


def save_tokenizer(source: Path, folder: Path) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BadInput(f"the checkpoint has no usable tokenizer: save one with a {TOKENIZER_FILE} beside it")
    # The engine pads and limits texts itself.
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.save_pretrained(folder)
    return tokenizer


def fingerprint(folder: Path) -> str:
    """Of every graph, with its weights."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.onnx*")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
