"""What an LLM's step is made of, counted in requests and tokens only."""

from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Request:
    prompt_tokens: int
    max_output_tokens: int
    computed: int = 0  # tokens whose keys and values are in the cache
    generated: int = 0

    @property
    def uncomputed(self) -> int:
        return self.prompt_tokens + self.generated - self.computed

    @property
    def kv_tokens(self) -> int:
        return self.prompt_tokens + self.max_output_tokens


@dataclass(frozen=True)
class StepLimits:
    max_running: int
    step_tokens: int
    kv_tokens: int
    max_chunks: int


@dataclass(slots=True)
class Step:
    """One run of the model: a token of each decoding request, and chunks of prompts."""

    decodes: list[Request] = field(default_factory=list)
    chunks: list[tuple[Request, int]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)

    def shape(self) -> "StepShape":
        """Valid until the step is completed."""
        prompt_tokens = chunk_attention = decode_context = 0
        for request, tokens in self.chunks:
            prompt_tokens += tokens
            chunk_attention += tokens * (request.computed + tokens)
        for request in self.decodes:
            decode_context += request.computed
        return len(self.decodes), prompt_tokens, decode_context, chunk_attention


# What a step's time depends on: its decodes, its prompt tokens, the cached tokens that its decodes
# read, and the query-key pairs of its chunks.
StepShape = tuple[int, int, int, int]
