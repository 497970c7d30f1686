"""A client's body on its way to a server that speaks the same protocol. The gateway reads little of it."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Self

from control_plane.model_contract.hints import PREFIX

# These say who goes first, which is the gateway's to say.
_REPLACED = ("model", "priority", "service_tier")
# What the gateway may add to or rename, with the type that it must have for that.
_OPTIONS = {"stream_options": dict, "vllm_xargs": dict, "max_tokens": int, "max_completion_tokens": int}
# In the order in which a chat template puts them.
_PROMPT_FIELDS = ("tools", "instructions", "messages", "prompt", "input", "query", "documents")
_MEDIA = re.compile(rb"[A-Za-z0-9+/=]{2000,}")
# An image or a sound is guessed at this many bytes of text, until the server has counted it.
_MEDIA_BYTES = 4000
MAX_PREFIX_BYTES = 32_768


def members(fields: dict[str, Any]) -> bytes:
    """JSON without its outer braces. A lone surrogate stays the escape that it came as."""
    written = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    return written[1:-1].encode(errors="backslashreplace")


@dataclass(frozen=True, slots=True)
class Forwarded:
    route: str  # under /v1
    fields: bytes  # as `members` writes them, so that a large body is written only once
    options: dict[str, Any] = field(default_factory=dict)
    streams: bool = False
    is_greedy: bool = False
    choices: int = 1
    max_tokens: int | None = None
    prompt_bytes: int = 0
    prefix: bytes = b""  # how its prompt begins

    @classmethod
    def of(cls, route: str, written: dict[str, Any]) -> Self:
        """Whatever is wrong with the body is left for the server to say."""
        rest = {key: value for key, value in written.items() if key not in _REPLACED}
        options = {key: rest.pop(key) for key, kind in _OPTIONS.items() if type(rest.get(key)) is kind}
        rest = {key: value for key, value in rest.items() if not (key in _OPTIONS and value is None)}
        if extras := options.get("vllm_xargs"):
            options["vllm_xargs"] = {
                key: value for key, value in extras.items() if not key.startswith(PREFIX)
            }
        prompt = members({key: rest.pop(key) for key in _PROMPT_FIELDS if key in rest})
        text_bytes, media = len(plain := _MEDIA.sub(b"", prompt)), len(_MEDIA.findall(prompt))
        limits = [written.get(key) for key in ("max_completion_tokens", "max_tokens", "max_output_tokens")]
        return cls(
            route,
            b",".join(filter(None, [prompt, members(rest)])),
            options,
            # vLLM reads 1 and "true" as true too.
            str(written.get("stream")).lower() in ("true", "1"),
            written.get("temperature") == 0,
            _choices(written),
            next(filter(_is_count, limits), None),
            text_bytes + _MEDIA_BYTES * media,
            plain[:MAX_PREFIX_BYTES],
        )

    @property
    def generates(self) -> bool:
        return self.route not in ("embeddings", "rerank")

    def body(self, more: dict[str, Any]) -> bytes:
        """Of two fields with one name, parsers keep the later, so the gateway's own come last."""
        return b"{%b}" % b",".join(filter(None, [self.fields, members(more)]))


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _choices(written: dict[str, Any]) -> int:
    prompt = written.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and prompt and type(prompt[0]) is not int else 1
    return int(prompts * (written["n"] if _is_count(written.get("n")) else 1))
