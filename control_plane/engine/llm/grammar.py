"""Structured output: which tokens keep an answer within its JSON schema."""

import functools
import json
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from control_plane.errors import BadInput, brief

# With free whitespace, a model can write it until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)
_COMPILERS, _SCHEMAS_KEPT = 2, 64
# For each byte of a mask, what its eight tokens' logits gain.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class Grammar:
    """One answer's place in its schema."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def restrict(self, logits: NDArray[np.float32]) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.check()
        logits += _BIASES.take(mask, axis=0).ravel()[: len(logits)]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.check()

    def check(self) -> None:
        if self._matcher.is_error():
            raise BadInput(f"the JSON schema cannot be followed: {brief(self._matcher.get_error(), 300)}")


class Grammars:
    """Compiles schemas in threads, which hold neither the GIL nor a step."""

    def __init__(self, tokenizer_file: Path, vocabulary: int, eos_token_ids: Sequence[int]) -> None:
        self._compilers = ThreadPoolExecutor(_COMPILERS, "grammars")
        self._compiled = functools.lru_cache(_SCHEMAS_KEPT)(self._compile)
        self._tokenizer: LLTokenizer | str
        try:
            written = tokenizer_file.read_text(encoding="utf-8")
            self._tokenizer = LLTokenizer(written, vocabulary, list(eos_token_ids) or None)
        except ValueError as error:
            self._tokenizer = f"this model's tokenizer allows no structured output or logprobs: {error}"

    @property
    def tokenizer(self) -> LLTokenizer:
        if isinstance(self._tokenizer, str):
            raise BadInput(self._tokenizer)
        return self._tokenizer

    def start(self, schema: str) -> Future[Grammar]:
        return self._compilers.submit(lambda: Grammar(self._compiled(schema).deep_copy()))

    def close(self) -> None:
        """Waits for those that were started."""
        self._compilers.shutdown()

    def _compile(self, schema: str) -> LLMatcher:
        written = json.dumps({"grammars": [{"json_schema": json.loads(schema) | {"x-guidance": _SPACING}}]})
        matcher = LLMatcher(self.tokenizer, written, log_level=0, limits=_LIMITS)
        # The first mask is the dearest, and copies keep what it has worked out.
        matcher.compute_bitmask()
        Grammar(matcher).check()
        return matcher
