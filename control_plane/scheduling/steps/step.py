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
    max_step_s: float = math.inf
    best_effort: bool = False  # its targets only guide it, and a miss costs nothing


@dataclass(slots=True, eq=False)
class Request:
    prompt_tokens: int
    max_output_tokens: int
    urgency: Urgency = field(default=Urgency())
    arrived_at: float = 0.0
    # Tokens whose keys and values are in the cache. While it waits, those that it is expected to reuse.
    computed: int = 0
    generated: int = 0
    reserved: int = 0  # KV set aside when it was admitted; 0 while it waits
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    evictions: int = 0
    missed: bool = False  # as judged by its policy
    number: int = 0  # in order of arrival
    rank: tuple[float, ...] = ()  # its place in the queue
    level: int = 0  # the priority that it is scheduled at, which a promotion can raise
    promoted_until: int = 0  # generated tokens

    @property
    def uncomputed(self) -> int:
        return self.prompt_tokens + self.generated - self.computed

    @property
    def max_total_tokens(self) -> int:
        return self.prompt_tokens + self.max_output_tokens

    @property
    def first_token_due_at(self) -> float:
        return self.arrived_at + self.urgency.ttft_s


@dataclass(frozen=True)
class StepLimits:
    max_running: int
    step_tokens: int
    kv_tokens: int
    max_chunks: int
    context_tokens: int
    # Whether a class takes time, slots and KV from less urgent ones, or is only admitted before them.
    preemption: bool = True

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
    prompt_tokens: int = 0
    decode_context: int = 0
    chunk_attention: int = 0
    # Of an empty step whose policy holds work back: when to plan again, unless a request comes sooner.
    retry_at: float = math.inf

    def __len__(self) -> int:
        return len(self.decodes) + len(self.chunks)

    @property
    def requests(self) -> list[Request]:
        return self.decodes + [request for request, _ in self.chunks]

    @property
    def tokens(self) -> int:
        return len(self.decodes) + self.prompt_tokens

    @property
    def shape(self) -> StepShape:
        return len(self.decodes), self.prompt_tokens, self.decode_context, self.chunk_attention
