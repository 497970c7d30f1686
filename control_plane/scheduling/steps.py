"""What an LLM's step is made of, counted in requests and tokens only."""

import math
from dataclasses import dataclass, field

# What a step's time depends on: its decodes, its prompt tokens, the cached tokens that its decodes
# read, and the query-key pairs of its chunks.
StepShape = tuple[int, int, int, int]


@dataclass(frozen=True)
class Urgency:
    priority: int = 1  # 1 goes first
    ttft_s: float = math.inf
    tpot_s: float = math.inf
    # The longest that this request may make a step, so that a more urgent arrival never waits long.
    longest_step_s: float = math.inf


@dataclass(slots=True, eq=False)
class Request:
    prompt_tokens: int
    max_output_tokens: int
    urgency: Urgency = field(default=Urgency())
    computed: int = 0  # tokens whose keys and values are in the cache
    generated: int = 0
    first_token_at: float = 0.0
    level: int = 0  # the priority that it is scheduled at, which a promotion can raise
    promoted_until: int = 0  # generated tokens

    @property
    def uncomputed(self) -> int:
        return self.prompt_tokens + self.generated - self.computed

    @property
    def decoding(self) -> bool:
        """False also while an evicted request is computed again."""
        return self.generated > 0 and self.prompt_tokens + self.generated - self.computed == 1

    @property
    def kv_tokens(self) -> int:
        return self.prompt_tokens + self.max_output_tokens


@dataclass(frozen=True)
class StepLimits:
    max_running: int
    step_tokens: int
    kv_tokens: int
    max_chunks: int

    @property
    def slots(self) -> int:
        return slots_for(self.max_running)


def slots_for(max_running: int) -> int:
    """With spare slots, work that is paused for more urgent work keeps its cache."""
    return 2 * max_running


@dataclass(slots=True)
class Step:
    """One run of the model: a token of each decoding request, and chunks of prompts."""

    decodes: list[Request] = field(default_factory=list)
    chunks: list[tuple[Request, int]] = field(default_factory=list)
    evicted: list[Request] = field(default_factory=list)  # their slots are to be freed first

    def __len__(self) -> int:
        return len(self.decodes) + len(self.chunks)

    def shape(self) -> StepShape:
        """Valid until the step is completed."""
        prompt_tokens = chunk_attention = decode_context = 0
        for request, tokens in self.chunks:
            prompt_tokens += tokens
            chunk_attention += tokens * (request.computed + tokens)
        for request in self.decodes:
            decode_context += request.computed
        return len(self.decodes), prompt_tokens, decode_context, chunk_attention
