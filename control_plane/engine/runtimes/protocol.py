"""The seam between an LLM's engine and whatever computes its steps."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from control_plane.model_contract.manifest import DecoderShape
from control_plane.scheduling.steps.step import StepLimits

# The keys and values of BLOCK_TOKENS tokens, in a form that only its runtime knows: a copy, or a claim
# on a shared page. Its memory is given up with the last reference to it.
KvBlock = Any


class SequenceChunk(NamedTuple):
    """The next tokens of one sequence."""

    owner: Hashable
    tokens: Sequence[int]
    position: int
    wants_logits: bool


class Draw(NamedTuple):
    """How one token is chosen."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    uniform: float = 0.0  # a random number from 0 up to 1


class Runtime(Protocol):
    """Holds the weights, and each owner's keys and values. Only the stepping thread calls it."""

    def run(self, decodes: Sequence[SequenceChunk], chunks: Sequence[SequenceChunk]) -> NDArray[np.float32]:
        """A row of logits for each that wants one, decodes first, valid until the next run."""

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        """A token from each row of the last run's logits, with any changes that were made to them."""

    def release(self, owner: Hashable) -> None:
        """Forgets an owner's keys and values, if it has any."""

    def save_block(self, owner: Hashable, index: int, recycled: KvBlock | None = None) -> KvBlock:
        """A block that outlasts its owner. `recycled` is one that is no longer needed."""

    def restore_blocks(self, owner: Hashable, blocks: Sequence[KvBlock]) -> None:
        """Begins a new owner's keys and values with these."""


class LoadedRuntime(NamedTuple):
    runtime: Runtime
    limits: StepLimits  # what it can serve, which the scheduler keeps within
    shape: DecoderShape  # with the precision that it keeps its KV in
