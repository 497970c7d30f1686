"""`export.json`: what export tells the engine about the model beside it."""

import json
import math
import mmap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, get_args

from control_plane.errors import HeadwayError

FORMAT = 1
MANIFEST_FILE = "export.json"
ONNX_FILE = "model.onnx"
PLAN_FILE = "model.plan"
TOKENIZER_FILE = "tokenizer.json"
LABELS_FILE = "labels.txt"
# The inputs of a text encoder's graph, and the field of a tokenizer's `Encoding` that fills each.
TOKEN_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
# How many prompts can share a step of a decoder that is exported now. Each lane costs time when idle.
CHUNK_LANES = 3

Kind = Literal["decoder", "encoder", "reranker", "transcriber", "image_classifier"]
Precision = Literal["fp32", "fp16", "int8"]
PLAN_KINDS: tuple[Kind, ...] = ("encoder", "reranker", "image_classifier")
KINDS_BY_PRECISION: dict[Precision, tuple[Kind, ...]] = {
    "fp32": get_args(Kind),
    "fp16": ("decoder", *PLAN_KINDS),
    "int8": ("decoder", "encoder", "reranker"),
}


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    kv_heads: int
    head_size: int
    vocabulary: int
    chunk_lanes: int
    eos_token_ids: list[int]
    kv_item_bytes: int = 4

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * self.kv_item_bytes

    def slot_tokens(self, context_tokens: int) -> int:
        # Whole pages to a head, so that a slot can be handed back without touching its neighbours.
        # One token is spare, because an idle lane must have room for its padding.
        alignment = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, self.head_size * self.kv_item_bytes)
        return -(-(context_tokens + 1) // alignment) * alignment

    @property
    def rounding_bytes_per_slot(self) -> int:
        """What a slot can hold beyond its tokens: the rest of each head's last page."""
        return 2 * self.layers * self.kv_heads * mmap.PAGESIZE


@dataclass(frozen=True)
class WhisperShape:
    layers: int  # of the decoder
    heads: int
    head_size: int
    window_samples: int  # what the encoder hears at once
    # If there are languages, the token of one goes after the first.
    prompt_ids: list[int]
    language_ids: dict[str, int]  # empty for an English-only checkpoint
    default_language: str | None  # None means that it is detected
    eos_token_ids: list[int]
    suppressed_ids: list[int]
    suppressed_first_ids: list[int]

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_ids) + bool(self.language_ids)


@dataclass(frozen=True)
class ImageShape:
    channels: int
    height: int
    width: int
    labels: int

    @property
    def pixel_dims(self) -> list[int]:
        return [self.channels, self.height, self.width]


_SHAPES = {"decoder": DecoderShape, "whisper": WhisperShape, "image": ImageShape}


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    checkpoint: str
    precision: Precision
    max_tokens: int  # 0 for a model without text
    fingerprint: str  # of the weights, so that a tuned config can tell when they change
    decoder: DecoderShape | None = None
    whisper: WhisperShape | None = None
    image: ImageShape | None = None

    def write(self, folder: Path) -> None:
        # Every reader of format 1 needs `decoder`, and refuses a key that it does not know.
        fields = {key: value for key, value in asdict(self).items() if value is not None or key == "decoder"}
        if self.decoder and self.precision != "fp16":
            del fields["decoder"]["kv_item_bytes"]
        (folder / MANIFEST_FILE).write_text(json.dumps({"format": FORMAT, **fields}, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        try:
            fields = json.loads(path.read_text())
            if fields.pop("format") > FORMAT:
                raise HeadwayError(
                    f"{path} was written by a newer Headway: upgrade, or export the model again"
                )
            shapes = {key: shape(**fields[key]) for key, shape in _SHAPES.items() if fields.get(key)}
            return cls(**fields | shapes)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise HeadwayError(f"{path} is missing or damaged ({error}): run 'headway export'") from None
