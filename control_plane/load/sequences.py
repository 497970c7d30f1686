"""Requests for a model under Triton's sequence batcher."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tritonclient.grpc import model_config_pb2, service_pb2

from control_plane.load.calls import Call, Connection, Message, Metadata, Outcome, attempt, call_for
from control_plane.triton.configs import ModelConfig

END_TIMEOUT_S = 5.0
# A model may take its ids as INT32. The random start avoids those of a borrowed server's other clients.
_ids = itertools.count(2**29 + secrets.randbelow(2**29))


@dataclass(frozen=True)
class SequenceRules:
    string_ids: bool = False
    # The model runs a request for as many steps as it likes, and an end flag would stop it after one.
    iterative: bool = False

    @classmethod
    def of(cls, configs: Iterable[ModelConfig]) -> "SequenceRules":
        batchers = [config.sequence_batching for config in configs if config.HasField("sequence_batching")]
        string_ids = any(
            control.kind == control.CONTROL_SEQUENCE_CORRID
            and control.data_type == model_config_pb2.TYPE_STRING
            for batcher in batchers
            for tensor in batcher.control_input
            for control in tensor.control
        )
        return cls(string_ids, bool(batchers) and all(batcher.iterative_sequence for batcher in batchers))


@dataclass(frozen=True, slots=True)
class SequenceCall:
    """A call that sends one step of a sequence, and returns the call for the next."""

    steps: Sequence[Message]
    rules: SequenceRules
    metadata: Metadata = ()
    class_index: int = 0
    index: int = 0
    sequence_id: int = 0
    # Set when the gateway shed the first step. The others are then misses too, and are not sent.
    refusal: str | None = None

    async def __call__(self, channel: Connection, outcome: Outcome) -> Call | None:
        # Drawn at each send, since a closed loop sends one call many times, and several at once.
        sequence_id, refusal = self.sequence_id or next(_ids), self.refusal
        is_last = self.index == len(self.steps) - 1
        if refusal:
            outcome.class_index, outcome.error = self.class_index, refusal
        else:
            try:
                await attempt(self._step(sequence_id, starts=not self.index, ends=is_last), channel, outcome)
            except asyncio.CancelledError:
                if len(self.steps) > 1:
                    await self._end(sequence_id, channel)
                raise
            if not self.index and not outcome.failure:
                refusal = outcome.error
        if is_last:
            return None
        return replace(self, index=self.index + 1, sequence_id=sequence_id, refusal=refusal)

    async def _end(self, sequence_id: int, channel: Connection) -> None:
        """Or it would keep its slot until the model's idle timeout, and hold up the next run."""
        ending = attempt(self._step(sequence_id, starts=False, ends=True), channel, Outcome(0.0))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ending, END_TIMEOUT_S)

    def _step(self, sequence_id: int, *, starts: bool, ends: bool) -> Call:
        flags = service_pb2.ModelInferRequest()
        if self.rules.string_ids:
            flags.parameters["sequence_id"].string_param = str(sequence_id)
        else:
            flags.parameters["sequence_id"].int64_param = sequence_id
        flags.parameters["sequence_start"].bool_param = starts
        flags.parameters["sequence_end"].bool_param = ends and not self.rules.iterative
        step = self.steps[self.index]
        # Protobuf merges messages that are joined end to end.
        message = replace(step, encoded=step.encoded + flags.SerializeToString())
        return call_for(message, self.metadata, self.class_index)
