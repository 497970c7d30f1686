"""Reads a model's reply as OpenAI's choices: text, tool calls, logprobs and usage."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from control_plane.gateway.frontends.openai.bodies import Chat, GenerationBody
from control_plane.gateway.frontends.openai.messages import Json
from control_plane.gateway.frontends.openai.tool_calls import CallParser, CallPiece
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import TokenLogprob

# OpenAI's figure for a token that cannot come. JSON has no infinity.
_LEAST_LOGPROB = -9999.0


class Delta(NamedTuple):
    choice: int
    pieces: Sequence[str | CallPiece]
    logprobs: Sequence[TokenLogprob] = ()
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(piece for piece in self.pieces if isinstance(piece, str))

    @property
    def calls(self) -> list[CallPiece]:
        """With each call's pieces joined."""
        by_number: dict[int, list[CallPiece]] = {}
        for piece in self.pieces:
            if isinstance(piece, CallPiece):
                by_number.setdefault(piece.number, []).append(piece)
        return [
            own[0]._replace(arguments="".join(one.arguments for one in own)) for own in by_number.values()
        ]


class Choices:
    """Each sub-request is one choice."""

    def __init__(self, body: GenerationBody, reply: Reply) -> None:
        self._reply, self._each = reply, body.n
        self._count = len(reply.execution.source.prompt_tokens)
        self._cached_tokens = [0] * self._count
        self.output_tokens = 0
        self._parsers: list[CallParser] = []
        if isinstance(body, Chat) and (tools := body.callable_tools):
            self._parsers = [CallParser(tools, is_parallel=body.parallel_tool_calls) for _ in range(body.n)]

    # A prompt counts once, however many choices it has.

    @property
    def prompt_tokens(self) -> int:
        return sum(self._reply.execution.source.prompt_tokens[:: self._each])

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached_tokens[:: self._each])

    async def deltas(self) -> AsyncIterator[Delta]:
        """Each choice's last has a finish reason."""
        unfinished = set(range(self._count))
        async for index, chunk in self._reply:
            self.output_tokens += chunk.tokens
            self._cached_tokens[index] = chunk.cached_tokens
            if chunk.finish_reason:
                unfinished.discard(index)
            delta = self._delta(index, chunk.text or "", chunk.logprobs, chunk.finish_reason)
            if delta.pieces or delta.logprobs or delta.finish_reason:
                yield delta
        # Some models give no reason.
        for index in sorted(unfinished):
            yield self._delta(index, "", (), "stop")

    async def wholes(self) -> list[Delta]:
        by_choice: list[list[Delta]] = [[] for _ in range(self._count)]
        async for delta in self.deltas():
            by_choice[delta.choice].append(delta)
        return [
            own[-1]._replace(
                pieces=[piece for delta in own for piece in delta.pieces],
                logprobs=[token for delta in own for token in delta.logprobs],
            )
            for own in by_choice
        ]

    def _delta(self, index: int, text: str, logprobs: Sequence[TokenLogprob], reason: str | None) -> Delta:
        if not self._parsers:
            return Delta(index, [text] if text else (), logprobs, reason)
        pieces = self._parsers[index].push(text, is_last=bool(reason))
        return Delta(
            index,
            pieces,
            logprobs,
            "tool_calls" if reason == "stop" and self._parsers[index].calls else reason,
        )


def chat_logprobs(tokens: Sequence[TokenLogprob]) -> list[Json]:
    def written(token: TokenLogprob) -> Json:
        text = token.text.decode(errors="replace")
        return {"token": text, "logprob": max(token.logprob, _LEAST_LOGPROB), "bytes": list(token.text)}

    return [written(token) | {"top_logprobs": list(map(written, token.likeliest))} for token in tokens]
