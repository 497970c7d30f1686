"""One request's progress through the engine."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, Protocol

from control_plane.engine.llm.detokenizer import Detokenizer
from control_plane.engine.llm.prefix_cache import block_keys
from control_plane.engine.llm.sampler import Logprob, Sampler
from control_plane.engine.runtimes.protocol import SequenceChunk
from control_plane.model_contract.hints import SchedulingHints
from control_plane.model_contract.sampling import Sampling
from control_plane.scheduling.steps.step import Request

FinishReason = Literal["stop", "length"]
# A step's number and seconds, then its StepShape.
StepRecord = list[float]


@dataclass(frozen=True, slots=True)
class Output:
    token: int
    text: str
    finish_reason: FinishReason | None
    logprobs: list[Logprob]


class Listener(Protocol):
    """Where a request's answer goes. It hears one ending: a finish reason, a failure or a cancellation."""

    steps: list[StepRecord] | None  # filled in, unless None
    cached_tokens: int  # of the prompt; filled in before the first output

    def is_cancelled(self) -> bool: ...

    def output(self, output: Output) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def cancelled(self) -> None: ...


class Sequence:
    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        sampling: Sampling,
        hints: SchedulingHints,
        listener: Listener,
        decode: Callable[[list[int]], str],
        eos_token_ids: Collection[int],
    ) -> None:
        self.request = Request(len(prompt), max_tokens, hints.urgency, time.perf_counter() - hints.waited_s)
        self._tenant = hints.tenant
        self.tokens = list(prompt)
        self.listener = listener
        self.sampler = Sampler(sampling, prompt)
        self._text = Detokenizer(decode, prompt, sampling.stop)
        self._eos_token_ids = () if sampling.ignore_eos and not sampling.structured_outputs else eos_token_ids
        self._eos_at = len(prompt) + sampling.eos_after if sampling.eos_after else None

    def prefix_keys(self) -> list[bytes]:
        """Without the last token, which must be computed for its logits, or has not been yet."""
        return block_keys(self._tenant, self.tokens[:-1])

    def next_chunk(self, count: int) -> SequenceChunk:
        request, start = self.request, self.request.computed
        return SequenceChunk(request, self.tokens[start : start + count], start, count == request.uncomputed)

    def advance(self, token: int) -> Output:
        self.tokens.append(token)
        logprobs, grammar = self.sampler.accept(token), self.sampler.grammar
        at_eos = token in self._eos_token_ids or len(self.tokens) == self._eos_at
        text = "" if at_eos else self._text.push(token)
        is_whole = at_eos or self._text.stopped or (grammar and grammar.is_complete)
        if not (is_whole or len(self.tokens) == self.request.max_total_tokens):
            return Output(token, text, None, logprobs)
        return Output(token, text + self._text.finish(), "stop" if is_whole else "length", logprobs)
