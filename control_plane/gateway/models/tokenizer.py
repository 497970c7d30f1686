"""A model's tokenizer, and the length of its context."""

import asyncio
import contextlib
import functools
import itertools
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from control_plane.errors import HeadwayError
from control_plane.files import user_path
from control_plane.gateway.errors import Invalid
from control_plane.gateway.models.chat_template import ChatTemplate, Conversation
from control_plane.gateway.upstreams.upstream import ModelInfo
from control_plane.model_contract.manifest import MANIFEST_FILE, TOKENIZER_FILE, Manifest
from control_plane.model_contract.metrics import LLM_METRIC_PREFIX
from control_plane.model_contract.parameters import truncates
from control_plane.spec.gateway import GatewayConfig
from control_plane.triton.configs import parameter, parameters
from control_plane.triton.metrics import model_metrics

Text = str | tuple[str, str]  # or a pair, as a cross-encoder reads it
BYTES_PER_TOKEN = 4
# Longer texts are tokenized off the event loop.
_INLINE_CHARACTERS = 2000
# And longer chats are put into their template there. A message costs what 200 characters do.
_INLINE_TEMPLATE_CHARACTERS = 20_000
# A noncharacter, which Unicode keeps for internal use. It breaks up a special token in a user's text.
_BREAK = "\ufdd0"


class TextCodec:
    checkpoint = ""  # where a client can get the same tokenizer

    def __init__(self, folder: Path) -> None:
        file = folder / TOKENIZER_FILE
        self._tokenizer = _read_tokenizer(file.resolve(), file.stat().st_mtime_ns)
        self.template = ChatTemplate(folder)
        added = self._tokenizer.get_added_tokens_decoder()
        self._special_ids = {token.content: index for index, token in added.items() if token.special}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # What the tokenizer puts before any text, such as a BOS token.
        self._start = "".join(
            itertools.takewhile(self._special_ids.__contains__, self._tokenizer.encode("a").tokens)
        )
        self._vocabulary: int = self._tokenizer.get_vocab_size()

    @classmethod
    def find(cls, name_or_folder: str, relative_to: Path) -> "TextCodec":
        """Blocks, and may download."""
        folder = relative_to / user_path(name_or_folder)
        try:
            if not folder.is_dir():
                import huggingface_hub

                files = [TOKENIZER_FILE, "tokenizer_config.json", "chat_template.jinja"]
                folder = Path(huggingface_hub.snapshot_download(name_or_folder, allow_patterns=files))
            return cls(folder)
        except Exception as error:
            raise HeadwayError(
                f"the tokenizer '{name_or_folder}' cannot be read ({type(error).__name__}): "
                f"give a hub name, or a folder with a {TOKENIZER_FILE}"
            ) from None

    async def count(self, texts: Sequence[Text]) -> list[int]:
        return [len(encoded) for encoded in await self._encode(self._tokenizer, texts, True)]

    async def shortened(self, texts: Sequence[Text], most_tokens: int) -> list[str]:
        """Each loses its end. Of a pair, only the second is cut, and returned."""
        wholes, kept = await asyncio.to_thread(self._tokenizer.encode_batch, list(texts)), []
        for text, whole in zip(texts, wholes, strict=True):
            own, part = (text, 0) if isinstance(text, str) else (text[1], 1)
            starts = [at for (at, _), of in zip(whole.offsets, whole.sequence_ids, strict=True) if of == part]
            excess = len(whole) - most_tokens
            kept.append(own[: starts[-excess]].rstrip() if 0 < excess < len(starts) else own)
        return kept

    def decode(self, tokens: list[int]) -> str:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise Invalid(f"token ids must be from 0 to {self._vocabulary - 1}")
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    async def chat_prompt(self, conversation: Conversation) -> tuple[str, list[int]]:
        """It, as text and as tokens. What users wrote cannot become a special token."""
        is_short = conversation.characters + 200 * len(conversation.messages) < _INLINE_TEMPLATE_CHARACTERS
        marked, was_defused = (
            self._render(conversation) if is_short else await asyncio.to_thread(self._render, conversation)
        )
        # A model that takes only text adds the start again.
        text = marked.removeprefix(self._start)
        if not was_defused:
            return text, (await self._encode(self._tokenizer, [marked], False))[0].ids
        # Split, the pieces alternate: plain text, a special token, plain text.
        pieces = [piece.replace(_BREAK, "") for piece in self._special.split(marked)]
        tokens: list[int] = []
        for encoded, special in zip(
            await self._encode(self._plain, pieces[::2], False), [*pieces[1::2], None], strict=True
        ):
            tokens += encoded.ids
            tokens += [self._special_ids[special]] if special else []
        # A model that takes only text gets it with the breaks left in.
        return text, tokens

    def _render(self, conversation: Conversation) -> tuple[str, bool]:
        """With whether a special token in it had to be broken up."""
        broken = 0

        def defuse(text: str) -> str:
            nonlocal broken
            text, count = self._special.subn(lambda match: _BREAK.join(match[0]), text)
            broken += count
            return text

        return self.template.render(conversation, defuse), bool(broken)

    @cached_property
    def _plain(self) -> Any:
        """It reads special tokens as text. It shares the vocabulary, which is what takes long to load."""
        whole, plain = self._tokenizer, Tokenizer(self._tokenizer.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(whole, stage):
                setattr(plain, stage, getattr(whole, stage))
        plain.add_tokens([token for _, token in sorted(whole.get_added_tokens_decoder().items())])
        plain.encode_special_tokens = True
        return plain

    @staticmethod
    async def _encode(tokenizer: Any, texts: Sequence[Text], add_special_tokens: bool) -> list[Any]:
        def encode() -> list[Any]:
            return list(tokenizer.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens))

        return (
            encode() if sum(map(characters, texts)) <= _INLINE_CHARACTERS else await asyncio.to_thread(encode)
        )


@functools.lru_cache(maxsize=16)
def _read_tokenizer(file: Path, modified_ns: int) -> Any:
    """Reading one holds the GIL, so a model that is loaded again keeps the one that it had."""
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def read_codec_and_context(
    info: ModelInfo, config: GatewayConfig, repository: Path | None, metrics_url: str | None
) -> tuple[TextCodec | None, int | None, str]:
    """The last is why the tokenizer could not be read, if it could not."""
    source = config.file.model(info.name).tokenizer
    if info.passes_through:
        return None, info.max_context_tokens, ""
    limits, checkpoint = [], parameter(info.config, "checkpoint")
    if repository:
        exported = repository / (parameter(info.config, "encoder") or info.name) / "1"
        if info.reads_text and (exported / MANIFEST_FILE).exists():
            source = source or str(exported)
            limits.append((manifest := Manifest.read(exported)).max_tokens)
            checkpoint = manifest.checkpoint
    if info.max_context_tokens:
        limits.append(info.max_context_tokens)
        with contextlib.suppress(OSError, KeyError, ValueError):
            # A small KV cache shortens the context, and only the engine knows by how much.
            limits.append(
                int(model_metrics(metrics_url or "", info.name)[f"{LLM_METRIC_PREFIX}context_tokens"])
            )
    codec, trouble = None, ""
    if source := source or (checkpoint if info.reads_text else ""):
        try:
            codec = TextCodec.find(source, config.folder)
            codec.checkpoint = checkpoint
        except HeadwayError as error:
            trouble = str(error)
    limited = info.generates or (info.reads_text and not truncates(parameters(info.config)))
    return codec, min(filter(None, limits), default=None) if limited else None, trouble


def characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else sum(map(len, text))
