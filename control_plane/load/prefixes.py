"""Which prompts begin alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import overload

import numpy as np
from numpy.typing import NDArray

from control_plane.spec.trace.replay import Blocks

# A prompt's leading blocks, each as (id, tokens). Prompts share just their common leading blocks.
Prefix = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class TracedPrefixes(Sequence[Prefix]):
    """Each is made when it is asked for, since a long prompt has thousands of blocks.

    An id stands for its block and all before it, which a trace's own ids need not.
    """

    blocks: Blocks
    # Rows of the trace, which count on past its end when a draw goes round.
    places: NDArray[np.int64]
    prompt_tokens: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.places)

    @overload
    def __getitem__(self, index: int) -> Prefix: ...

    @overload
    def __getitem__(self, index: slice) -> "TracedPrefixes": ...

    def __getitem__(self, index: int | slice) -> "Prefix | TracedPrefixes":
        if isinstance(index, slice):
            return replace(self, places=self.places[index], prompt_tokens=self.prompt_tokens[index])
        lap, row = divmod(int(self.places[index]), len(self.blocks.counts))
        # Each lap has blocks of its own, or a short trace would be answered from the cache.
        chained, start, length = lap, 0, int(self.prompt_tokens[index])
        prefix = []
        for number, written in enumerate(self.blocks.ids_of(row), 1):
            if start == length:
                break
            end = min(round(number * self.blocks.tokens), length)
            # The hash of whole numbers is the same in every process.
            chained = hash((chained, written, end))
            # Scaling may leave a block no tokens.
            if end > start:
                prefix.append((chained, end - start))
            start = end
        return tuple(prefix)
