"""A client's request and its answer, as the gateway carries them between a front end and an upstream."""

import hashlib
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from control_plane.gateway.errors import TooLong
from control_plane.gateway.requests.forwarded import MAX_PREFIX_BYTES, Forwarded
from control_plane.gateway.requests.tensors import Tensor, TensorRequest

# As OpenAI's chat has it, with its content as one text.
Message = dict[str, Any]
_PREFIX_BLOCK_BYTES = 128
# These decide when a request runs, never what it answers.
_SCHEDULING_PARAMETERS = ("priority", "timeout")


@dataclass(slots=True)
class Generation:
    """What an LLM is asked for. A chat's prompt is there as messages, as text and as tokens."""

    text: bytes | None
    token_ids: bytes | None  # INT32
    # Under vLLM's names, and only those that were set, since servers refuse options that they do not know.
    options: dict[str, Any]
    messages: list[Message] | None = None
    streams: bool = True
    echoes: bool = False
    # For a server that speaks OpenAI's protocol: tools and formats, which the text and options stand for.
    chat_fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def prompt(self) -> bytes:
        return self.token_ids or self.text or b""


class SequenceStep(NamedTuple):
    identity: float | str
    starts: bool
    ends: bool


@dataclass(slots=True)
class SubRequest:
    """One call to a model. A generation that came as tensors has both forms, so that Triton gets them all."""

    tensors: TensorRequest | None
    generation: Generation | None
    rows: int
    prompt_tokens: int  # or rows, for a model without text
    output_tokens: int = 0  # expected
    streams: bool = False
    deterministic: bool = True
    sequence: SequenceStep | None = None
    # Not raised at once, because a fallback may have a longer context.
    too_long: TooLong | None = None
    # Those with equal keys may be sent as one request.
    merge_key: Hashable | None = None
    size_bytes: int = 0
    forwarded: Forwarded | None = None

    def prefix_keys(self, tenant: str) -> tuple[int, ...]:
        """Only for routing, so a collision costs nothing but a cache hit."""
        prompt = (
            self.generation.prompt if self.generation else self.forwarded.prefix if self.forwarded else b""
        )
        key, keys = zlib.crc32(tenant.encode()), []
        for end in range(_PREFIX_BLOCK_BYTES, min(len(prompt), MAX_PREFIX_BYTES) + 1, _PREFIX_BLOCK_BYTES):
            keys.append(key := zlib.crc32(prompt[end - _PREFIX_BLOCK_BYTES : end], key))
        return tuple(keys)

    def digest(self) -> bytes:
        """Of everything that can affect its answer."""
        if tensors := self.tensors:
            contents = [tensor.data or b"" for tensor in tensors.inputs]
            parameters = [
                item for item in tensors.parameters.items() if item[0] not in _SCHEDULING_PARAMETERS
            ]
            heads = [tensor._replace(data=None) for tensor in tensors.inputs]
            facts: list[object] = [tensors.version, sorted(parameters), tensors.outputs, heads]
        elif self.forwarded:
            contents, facts = [self.forwarded.fields], [self.forwarded.route, self.forwarded.options]
        else:
            assert self.generation
            contents = [self.generation.text or b"", self.generation.token_ids or b""]
            facts = [self.generation.options]
        digest = hashlib.sha256(repr([*facts, *map(len, contents)]).encode())
        for content in contents:
            digest.update(content)
        return digest.digest()


@dataclass(slots=True)
class Source:
    """Where an answer came from."""

    model: str
    prompt_tokens: list[int] = field(default_factory=list)  # of each sub-request
    dropped_messages: int = 0


@dataclass(slots=True)
class InferenceRequest:
    sub_requests: list[SubRequest]
    dropped_messages: int = 0
    # These are of all its sub-requests.
    prompt_tokens: list[int] = field(init=False)
    expected_tokens: int = field(init=False, default=0)
    rows: int = field(init=False, default=0)
    too_long: TooLong | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.prompt_tokens = []
        for sub in self.sub_requests:
            self.prompt_tokens.append(sub.prompt_tokens)
            self.expected_tokens += sub.prompt_tokens + sub.output_tokens
            self.rows += sub.rows
            self.too_long = self.too_long or sub.too_long

    def source(self, model: str) -> Source:
        return Source(model, self.prompt_tokens.copy(), self.dropped_messages)

    def digest(self) -> bytes:
        digests = b"".join(sub.digest() for sub in self.sub_requests)
        return hashlib.sha256(digests + b"%d" % self.dropped_messages).digest()


class TokenLogprob(NamedTuple):
    text: bytes  # which may be part of a character
    logprob: float
    likeliest: Sequence["TokenLogprob"] = ()


class ResponseChunk(NamedTuple):
    """A piece of the answer to a sub-request. Several callers may share it, so none may change it."""

    model: str
    size_bytes: int
    version: str = ""
    # Empty for a generation, unless it was asked for in tensors and answered in them.
    outputs: Sequence[Tensor] = ()
    parameters: Mapping[str, bool | int | float | str] = {}
    tokens: int = 0
    # The rest is only for a generation.
    text: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    logprobs: Sequence[TokenLogprob] = ()
    # For a forwarded request, the server's own bytes: its whole answer, or whole events of its stream.
    verbatim: bytes | None = None

    def output(self, name: str) -> Tensor:
        return next(tensor for tensor in self.outputs if tensor.name == name)


# With the index of the sub-request that it answers.
IndexedChunk = tuple[int, ResponseChunk]
