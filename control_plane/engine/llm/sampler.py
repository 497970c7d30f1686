"""A request's own part in the choice of its tokens. The runtime makes the choices, a step's at once."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from control_plane.engine.llm.grammar import Grammar
from control_plane.engine.runtimes.protocol import Draw
from control_plane.model_contract.sampling import Sampling


class Logprob(NamedTuple):
    token: int
    logprob: float
    rank: int  # 1 is the likeliest


class Sampler:
    """Has a random generator of its own, so that a seed gives the same text in any batch."""

    grammar: Grammar | None = None

    def __init__(self, sampling: Sampling, prompt: Sequence[int] = ()) -> None:
        self._sampling = sampling
        seed = None if sampling.seed is None else sampling.seed % 2**64
        self._random = None if sampling.greedy else np.random.default_rng(seed)
        self._counts = Counter[int]()
        self._seen = np.unique(prompt) if sampling.repetition_penalty != 1 else None
        self._biased = np.array([token for token, _ in sampling.logit_bias], np.intp)
        self._biases = np.array([bias for _, bias in sampling.logit_bias], np.float32)
        self._logprobs: NDArray[np.float32] | None = None

    def adjust(self, logits: NDArray[np.float32]) -> None:
        """In place, and in vLLM's order. Logprobs are the model's own, from before any of this."""
        sampling = self._sampling
        if sampling.logprobs is not None:
            shifted = logits - logits.max()
            self._logprobs = shifted - np.float32(math.log(np.exp(shifted).sum(dtype=np.float64)))
        if self.grammar:
            self.grammar.restrict(logits)
        if sampling.logit_bias:
            logits[self._biased] += self._biases
        if self._seen is not None:
            own, penalty = logits[self._seen], sampling.repetition_penalty
            logits[self._seen] = np.where(own > 0, own / penalty, own * penalty)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        if sampling.min_p and self._random:
            logits[
                logits < logits.max() + np.float32(sampling.temperature * math.log(sampling.min_p))
            ] = -np.inf

    def draw(self) -> Draw:
        if self._random is None:
            return Draw()
        return Draw(
            self._sampling.temperature, self._sampling.top_k, self._sampling.top_p, self._random.random()
        )

    def accept(self, token: int) -> list[Logprob]:
        """Returns any logprobs that were asked for: this token's, and then the likeliest others'."""
        if self.grammar:
            self.grammar.advance(token)
        if self._sampling.frequency_penalty or self._sampling.presence_penalty:
            self._counts[token] += 1
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        if (logprobs := self._logprobs) is None:
            return []
        self._logprobs, count = None, min(self._sampling.logprobs or 0, len(logprobs))
        top = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        ranked = enumerate(sorted(top, key=lambda other: -logprobs[other]), 1)
        chosen = Logprob(token, float(logprobs[token]), 1 + int((logprobs > logprobs[token]).sum()))
        return [chosen, *(Logprob(one, float(logprobs[one]), rank) for rank, one in ranked if one != token)]
