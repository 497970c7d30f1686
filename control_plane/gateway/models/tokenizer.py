"""A model's tokenizer and chat template, and the length of its context."""

import asyncio
import contextlib
import functools
import itertools
import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
from tokenizers import Tokenizer

from control_plane.errors import HeadwayError
from control_plane.files import user_path
from control_plane.gateway.errors import Invalid
from control_plane.gateway.requests.request import Message
from control_plane.gateway.upstreams.upstream import ModelInfo, Task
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
    def __init__(self, folder: Path) -> None:
        file = folder / TOKENIZER_FILE
        self._tokenizer = _read_tokenizer(file.resolve(), file.stat().st_mtime_ns)
        settings_file, template_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        settings = json.loads(settings_file.read_text(encoding="utf-8")) if settings_file.exists() else {}
        template = (
            template_file.read_text(encoding="utf-8")
            if template_file.exists()
            else settings.get("chat_template")
        )
        if isinstance(template, list):
            template = next((named["template"] for named in template if named["name"] == "default"), None)
        self._template = _templates().from_string(template) if template else None
        self._template_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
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

    def decode(self, tokens: list[int]) -> str:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise Invalid(f"token ids must be from 0 to {self._vocabulary - 1}")
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    async def chat_prompt(self, messages: Sequence[Message]) -> tuple[str, list[int]]:
        """The conversation as text and as tokens. What users wrote cannot become a special token."""
        is_short = (
            sum(len(text) + 100 for message in messages for text in message.values())
            < _INLINE_TEMPLATE_CHARACTERS
        )
        marked, was_defused = (
            self._render(messages) if is_short else await asyncio.to_thread(self._render, messages)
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

    def _render(self, messages: Sequence[Message]) -> tuple[str, bool]:
        """With whether a special token in them had to be broken up."""
        if self._template is None:
            raise Invalid(
                "the model's checkpoint has no chat template: use /v1/completions", parameter="model"
            )
        defused = [
            {
                key: self._special.sub(lambda match: _BREAK.join(match[0]), text)
                for key, text in message.items()
            }
            for message in messages
        ]
        try:
            marked = self._template.render(
                messages=defused, add_generation_prompt=True, **self._template_tokens
            )
        except jinja2.TemplateError as error:
            raise Invalid(
                f"the model's chat template refused the messages: {error}", parameter="messages"
            ) from None
        return marked, defused != list(messages)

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
    limits = []
    if repository:
        exported = repository / (parameter(info.config, "encoder") or info.name) / "1"
        if info.reads_text and (exported / MANIFEST_FILE).exists():
            source = source or str(exported)
            limits.append(Manifest.read(exported).max_tokens)
    if info.max_context_tokens:
        limits.append(info.max_context_tokens)
        with contextlib.suppress(OSError, KeyError, ValueError):
            # A small KV cache shortens the context, and only the engine knows by how much.
            limits.append(
                int(model_metrics(metrics_url or "", info.name)[f"{LLM_METRIC_PREFIX}context_tokens"])
            )
    codec, trouble = None, ""
    if source := source or (parameter(info.config, "checkpoint") if info.reads_text else ""):
        try:
            codec = TextCodec.find(source, config.folder)
        except HeadwayError as error:
            trouble = str(error)
    limited = info.generates or (Task.RERANK in info.tasks and not truncates(parameters(info.config)))
    return codec, min(filter(None, limits), default=None) if limited else None, trouble


def characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else sum(map(len, text))


def _templates() -> jinja2.Environment:
    """A checkpoint's template is a stranger's code. The settings are those that `transformers` uses."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals.update(
        raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment
