"""`export.json`: what export tells the engine about the model beside it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from control_plane.errors import HeadwayError

FORMAT = 1
MANIFEST_FILE = "export.json"
ONNX_FILE = "model.onnx"
TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    kv_heads: int
    head_size: int
    vocabulary: int
    chunk_lanes: int
    eos_token_ids: list[int]

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * 4


@dataclass(frozen=True)
class Manifest:
    kind: Literal["decoder", "encoder"]
    checkpoint: str
    precision: str
    max_tokens: int
    fingerprint: str  # of the weights, so that a tuned config can tell when they change
    decoder: DecoderShape | None = None

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        try:
            fields = json.loads(path.read_text())
            if fields.pop("format") > FORMAT:
                raise HeadwayError(
                    f"{path} was written by a newer Headway: upgrade, or export the model again"
                )
            decoder = fields.pop("decoder")
            return cls(**fields, decoder=decoder and DecoderShape(**decoder))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise HeadwayError(f"{path} is missing or damaged ({error}): run 'headway export'") from None
