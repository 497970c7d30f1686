"""Workloads: how requests arrive and how long they are, from a description or a trace."""

import hashlib
import json
import os
import re
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from control_plane.errors import BadInput, brief, suggest
from control_plane.spec.documents import MAX_FILE_BYTES, Settings, lower_case, not_a_flag, parse_mapping
from control_plane.spec.text import BINARY_FORMATS, decode_text, read_bytes
from control_plane.spec.trace import (
    MAX_TOKENS,
    MAX_TRACE_BYTES,
    NO_COLUMN,
    OPTION_KEYS,
    Count,
    TraceOptions,
    flag,
)
from control_plane.spec.trace.columns import names_a_time
from control_plane.spec.units import format_duration, parse_duration_s

if TYPE_CHECKING:
    from control_plane.spec.trace.replay import Trace


MAX_AUDIO_S = 3600
# What a description writes takes the place of the trace's column.
_COLUMN_OPTIONS = {
    "arrivals": "time_column",
    "prompt_tokens": "prompt_column",
    "output_tokens": "output_column",
}

Arrivals = Literal["poisson", "constant", "bursty"]


class Lengths(Settings):
    """A log-normal distribution of token counts; one fixed count when the two are equal."""

    median: Count
    p95: Count

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.p95 < self.median:
            raise ValueError(f"p95 ({self.p95}) is below the median ({self.median}); swap them or raise p95")
        return self

    def __str__(self) -> str:
        return f"{self.median:,} tokens" + (f" (p95 {self.p95:,})" if self.p95 > self.median else "")


class SharedPrefix(Settings):
    """System prompts. Each request begins with one of them, chosen at random."""

    tokens: Count
    groups: Count = 1

    def __str__(self) -> str:
        count = "a shared prefix" if self.groups == 1 else f"{self.groups:,} shared prefixes"
        return f"{count} of {self.tokens:,} tokens"


class Sampling(Settings):
    """What is None is not sent, so the server's default holds. The ranges are those of OpenAI's API."""

    temperature: Annotated[float, BeforeValidator(not_a_flag), Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, BeforeValidator(not_a_flag), Field(gt=0, le=1)] | None = None
    top_k: Count | None = None

    @property
    def given(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    def __str__(self) -> str:
        return ", ".join(f"{key} {value:g}" for key, value in self.given.items())


def _lengths(written: object) -> object:
    if isinstance(written, dict | Lengths):
        return written
    if isinstance(written, float) and written.is_integer():
        written = int(written)
    if not str(written).strip().isdecimal() or not 1 <= int(str(written)) <= MAX_TOKENS:
        raise ValueError(
            f"should be a whole number from 1 to {MAX_TOKENS:,}, or a spread such as {{median: 48, p95: 128}}"
        )
    return {"median": written, "p95": written}


def _dimensions(written: object) -> object:
    return written if isinstance(written, list | tuple) else [written]


def _audio_length_s(written: object) -> float:
    seconds = parse_duration_s(written)
    if not 0 < seconds <= MAX_AUDIO_S:
        raise ValueError("must be more than zero, and at most 1h")
    return seconds


TokenLengths = Annotated[Lengths, BeforeValidator(_lengths)]
Dimensions = Annotated[tuple[Count, ...], BeforeValidator(_dimensions)]


class Workload(Settings):
    """The defaults are short chat turns, which a two-core CPU can answer within the `chat` preset.

    Where a trace has lengths, `prompt_tokens` and `output_tokens` hold their median and p95.
    """

    arrivals: Annotated[Arrivals, BeforeValidator(lower_case)] = "poisson"
    prompt_tokens: TokenLengths = Lengths(median=32, p95=64)
    output_tokens: TokenLengths = Lengths(median=24, p95=64)
    shapes: dict[str, Dimensions] = Field(default_factory=dict)
    # In seconds.
    audio_length: Annotated[float, BeforeValidator(_audio_length_s)] = 10.0
    shared_prefix: SharedPrefix | None = None
    sampling: Sampling = Sampling()

    _trace: "Trace | None" = PrivateAttr(default=None)
    # The workload as it was written, before a trace's lengths replaced its own.
    _written: "Workload | None" = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _with_room_for_the_prefix(self) -> Self:
        if self.shared_prefix is None:
            return self
        tokens, lengths = self.shared_prefix.tokens, self.prompt_tokens
        if not self.states_lengths:
            median, p95 = (min(tokens + count, MAX_TOKENS) for count in (lengths.median, lengths.p95))
            # The class is frozen, and this is still a default.
            self.__dict__["prompt_tokens"] = Lengths(median=median, p95=p95)
        elif lengths.median <= tokens:
            raise ValueError(
                f"prompt_tokens counts the whole prompt, but its median ({lengths.median:,}) leaves nothing "
                f"after the shared_prefix ({tokens:,}); add the prefix's tokens to it"
            )
        return self

    @property
    def replay(self) -> "Trace | None":
        return self._trace

    def with_trace(self, trace: "Trace") -> "Workload":
        from control_plane.spec.trace.replay import median_and_p95

        if self.shared_prefix:
            trace = trace.without_blocks()
        lengths = {}
        for key, column in (("prompt_tokens", trace.prompt_tokens), ("output_tokens", trace.output_tokens)):
            if column is not None:
                median, p95 = median_and_p95(column)
                lengths[key] = Lengths(median=round(median), p95=round(p95))
        workload = self.model_copy(update=lengths)
        workload._trace, workload._written = trace, self
        return workload

    def for_model(self, name: str) -> "Workload":
        """With only that model's requests, if the trace has some that are marked as such."""
        if self._trace is None or self._written is None:
            return self
        if (trace := self._trace.for_model(name)) is self._trace:
            return self
        # Lengths from the whole trace must not stand in for those that this model's rows lack.
        traced = [key for key in ("prompt_tokens", "output_tokens") if getattr(self._trace, key) is not None]
        kept = {key: getattr(self, key) for key in self.model_fields_set.difference(traced)}
        return self._written.model_copy(update=kept).with_trace(trace)

    @property
    def states_lengths(self) -> bool:
        return "prompt_tokens" in self.model_fields_set

    @property
    def description(self) -> str:
        trace = self._trace
        parts = [] if trace is None else [f"{len(trace):,} requests from {PurePath(trace.source).name}"]
        if trace is not None and trace.duration_s is not None:
            parts[0] += f" over {format_duration(trace.duration_s)}"
        else:
            parts.append(f"{'Poisson' if self.arrivals == 'poisson' else self.arrivals} arrivals")
        stated = self.model_fields_set
        # The default lengths mean nothing to a model that takes tensors or audio.
        if stated & {"prompt_tokens", "output_tokens"} or not stated & {"shapes", "audio_length"}:
            parts += [f"prompts of {self.prompt_tokens}", f"outputs of {self.output_tokens}"]
        if self.shared_prefix or (trace and trace.blocks):
            parts.append(str(self.shared_prefix or "the trace's shared prefixes"))
        if self.sampling.given:
            parts.append(str(self.sampling))
        parts += [f"{name} of shape {list(shape)}" for name, shape in self.shapes.items()]
        if "audio_length" in stated:
            parts.append(f"{format_duration(self.audio_length)} of audio")
        return " ".join(", ".join(parts).split())

    @property
    def fingerprint(self) -> str:
        trace = None if self._trace is None else self._trace.fingerprint
        # Stored profiles have fingerprints from before these keys existed.
        unused = {
            key
            for key, used in (("shared_prefix", self.shared_prefix), ("sampling", self.sampling.given))
            if not used
        }
        everything = json.dumps([self.model_dump(exclude=unused), self.states_lengths, trace], sort_keys=True)
        return hashlib.sha256(everything.encode()).hexdigest()[:16]


_KEYS = (*Workload.model_fields, "trace", *OPTION_KEYS)
# The title of a trace may well say "from:" and "to:".
_DESCRIPTION_KEYS = [key for key in _KEYS if key not in ("where", "from", "to")]
_YAML = (".yaml", ".yml")


def load_workload(path: Path, options: TraceOptions | None = None) -> Workload:
    """`options` go before those that a description has."""
    return _workload(_small_or_path(path), str(path), options or TraceOptions(), path.parent)


def parse_workload(content: bytes, name: str, options: TraceOptions | None = None) -> Workload:
    """Opens no file, whatever the content says, so it may come from a remote caller."""
    return _workload(content, name, options or TraceOptions(), None)


def _small_or_path(path: Path) -> bytes | Path:
    """A file too large to be a description stays on disk. A pipe can be read only once."""
    content = read_bytes(path, MAX_FILE_BYTES if (is_file := os.path.isfile(path)) else MAX_TRACE_BYTES)  # noqa: PTH113
    return path if is_file and len(content) > MAX_FILE_BYTES and path.suffix.lower() not in _YAML else content


def _is_trace(content: bytes, name: str) -> bool:
    if (suffix := PurePath(name).suffix.lower()) in _YAML:
        return False
    if suffix in (".csv", ".tsv", ".jsonl", ".ndjson") or len(content) > MAX_FILE_BYTES:
        return True
    if content.startswith(tuple(BINARY_FORMATS)):
        return True
    lines = [line for line in decode_text(content).split("\n") if not re.match(r"\s*(#|```|$)", line)]
    text = "\n".join(lines).strip()
    if text.startswith(("[", "{")):
        return _holds_requests(text)
    if re.search(rf"""^[ \t]*["']?({"|".join(_DESCRIPTION_KEYS)})["']?[ \t]*:""", text, re.MULTILINE):
        return False
    # An access log's line may start with an IPv6 address, which looks like a key.
    return " HTTP/" in text or not all(re.match(r"\s*([a-zA-Z_][\w-]*\s*:|-)", line) for line in lines)


def _holds_requests(text: str) -> bool:
    try:
        first, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return text.startswith("[") or "}\n{" in text
    if isinstance(first, list) or "{" in text[end:]:
        return True
    return any(
        names_a_time(key) or (isinstance(value, list) and dict in map(type, value))
        for key, value in first.items()
    )


def _workload(content: bytes | Path, source: str, options: TraceOptions, folder: Path | None) -> Workload:
    if isinstance(content, Path) or _is_trace(content, source):
        return Workload().with_trace(_read_trace(content, source, options))
    written = parse_mapping(content, source)
    for key in written:
        if key not in _KEYS and ":" not in str(key):
            raise BadInput(f"{source}: unknown key {brief(key)}: {suggest(str(key), _KEYS)}")
    names_trace, trace_name = "trace" in written, written.pop("trace", None)
    written_options = {key: written.pop(key) for key in OPTION_KEYS if key in written}
    workload = Workload.from_mapping(written, source)
    if not names_trace:
        if stray := [*written_options, *map(flag, options.given)]:
            raise BadInput(f"{source}: {stray[0]} is for a trace, and this names none; remove it, or add one")
        return workload
    if folder is None:
        raise BadInput(f"{source}: trace: no file can be named here; send the trace itself as the workload")
    if not isinstance(trace_name, str) or not trace_name.strip() or "\0" in trace_name:
        raise BadInput(f"{source}: trace: should be a file's name, such as requests.csv")
    merged: dict[str, Any] = written_options | options.given
    for key, option in _COLUMN_OPTIONS.items():
        if key in written and merged.setdefault(option, NO_COLUMN) != NO_COLUMN:
            raise BadInput(f"{source}: {key} takes the place of the trace's {option}; give only one of them")
    options = TraceOptions.from_mapping(merged, source)
    path = folder / trace_name
    return workload.with_trace(_read_trace(_small_or_path(path), str(path), options))


def _read_trace(content: bytes | Path, source: str, options: TraceOptions) -> "Trace":
    # Imported here, so that a command with no trace need not wait for DuckDB and NumPy.
    from control_plane.spec.trace.reader import read_trace

    return read_trace(content, source, options)
