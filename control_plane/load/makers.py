"""Makes the requests of a schedule, for the models whose inputs Headway knows the meaning of."""

import io
import json
import struct
import wave
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from tritonclient.grpc import service_pb2

from control_plane.load.calls import Call, Message, Metadata, call_for
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.texts import Beginning, TextMaker

# Past either, a run's requests repeat. The count spares streams, since an LLM's cache would know a prompt.
MAX_DISTINCT_BYTES, MAX_DISTINCT_REQUESTS = 256_000_000, 10_000
_QUERY_TOKENS = 8
_SAMPLES_PER_SECOND = 16_000
_WHISPER_OUTPUT_TOKENS = 440


class RequestMaker(ABC):
    limits: LengthLimits
    streams = False
    has_tokens = True
    # Whether requests of different sizes can share one of Triton's batches.
    sizes_mix = True

    @abstractmethod
    def message(self, size: int, output_tokens: int, random: np.random.Generator) -> Message: ...

    def call(self, message: Message, metadata: Metadata, class_index: int) -> Call:
        return call_for(message, metadata, class_index)

    def sizes_mix_in(self, member: str) -> bool:
        return self.sizes_mix

    def try_other_values(self) -> bool:
        """For after a refusal. False when there are no others to try."""
        return False

    def messages(self, schedule: Schedule, random: np.random.Generator) -> Callable[[int], Message]:
        """Makes the request at an index."""
        sizes, outputs = schedule.prompt_tokens.tolist(), schedule.output_tokens.tolist()
        return lambda index: self.message(sizes[index], outputs[index], random)

    def calls(
        self, schedule: Schedule, random: np.random.Generator, metadata: Sequence[Metadata] = ((),)
    ) -> list[Call]:
        """`metadata` has an entry for each class."""
        calls: list[Call] = []
        size_bytes = 0
        made: dict[tuple[int, int], list[Call]] = {}
        message_at = self.messages(schedule, random)
        for size, class_index in zip(schedule.prompt_tokens.tolist(), schedule.classes.tolist(), strict=True):
            alike = made.setdefault((size, class_index), [])
            has_room = size_bytes < MAX_DISTINCT_BYTES and (
                self.streams or len(calls) < MAX_DISTINCT_REQUESTS
            )
            if has_room or not alike:
                size_bytes += len((message := message_at(len(calls))).encoded)
                alike.append(call := self.call(message, metadata[class_index], class_index))
            else:
                call = alike[len(calls) % len(alike)]
            calls.append(call)
        return calls


class LlmMaker(RequestMaker):
    """Prompts share their prefixes within one schedule's calls, and nothing with any others."""

    streams = True

    def __init__(self, model: str, texts: TextMaker, context_tokens: int) -> None:
        self.limits = LengthLimits(context_tokens, generates=True)
        self._model, self._texts = model, texts

    @abstractmethod
    def encode(self, prompt: str, output_tokens: int, max_tokens: int, sampling: dict[str, float]) -> bytes:
        """The answer must have `output_tokens`. A server that has no other way is given that as its limit."""

    def message(self, size: int, output_tokens: int, random: np.random.Generator) -> Message:
        encoded = self.encode(self._texts.make(size, random), output_tokens, output_tokens, {})
        return Message(encoded, True, output_tokens)

    def messages(self, schedule: Schedule, random: np.random.Generator) -> Callable[[int], Message]:
        sizes, outputs = schedule.prompt_tokens.tolist(), schedule.output_tokens.tolist()
        max_tokens, sampling = schedule.max_tokens(self.limits).tolist(), schedule.sampling.given
        root = Beginning()

        def message_at(index: int) -> Message:
            prompt = self._texts.make_sharing(sizes[index], schedule.prefix(index), root, random)
            return Message(
                self.encode(prompt, outputs[index], max_tokens[index], sampling), True, outputs[index]
            )

        return message_at


class GenerationMaker(LlmMaker):
    """For the tensors of Triton's vLLM backend. `hides_lengths` needs Headway's own engine."""

    def __init__(
        self,
        model: str,
        texts: TextMaker,
        context_tokens: int,
        flags: Iterable[str] = (),
        *,
        hides_lengths: bool = False,
    ) -> None:
        super().__init__(model, texts, context_tokens)
        self._hides_lengths = hides_lengths
        self._flags = dict.fromkeys(("stream", "return_num_output_tokens", *flags), True)

    def encode(self, prompt: str, output_tokens: int, max_tokens: int, sampling: dict[str, float]) -> bytes:
        parameters = sampling | {"max_tokens": output_tokens, "ignore_eos": True}
        if self._hides_lengths:
            parameters |= {"max_tokens": max_tokens, "eos_after": output_tokens}
        inputs = {"text_input": prompt, "sampling_parameters": json.dumps(parameters)}
        return encode_request(self._model, {**inputs, **self._flags}, [1])


class EmbeddingMaker(RequestMaker):
    def __init__(self, model: str, texts: TextMaker, max_tokens: int) -> None:
        self.limits = LengthLimits(max_tokens, generates=False)
        self._model, self._texts = model, texts

    def message(self, size: int, output_tokens: int, random: np.random.Generator) -> Message:
        return Message(encode_request(self._model, {"text": self._texts.make(size, random)}, [1, 1]))


class RerankingMaker(EmbeddingMaker):
    """A length is that of the query and the document together."""

    def message(self, size: int, output_tokens: int, random: np.random.Generator) -> Message:
        query_tokens = min(_QUERY_TOKENS, size // 2)
        lengths = {"query": query_tokens, "document": size - query_tokens}
        inputs: dict[str, str | bytes | bool] = {
            name: self._texts.make(tokens, random) for name, tokens in lengths.items()
        }
        return Message(encode_request(self._model, inputs, [1, 1]))


class SpeechMaker(RequestMaker):
    """Noise costs as much to encode as speech, and the transcript is forced to the workload's length."""

    has_tokens = False
    limits = LengthLimits(_WHISPER_OUTPUT_TOKENS, generates=True, sizes=(1,))

    def __init__(self, model: str, clip_s: float) -> None:
        self._model, self._samples = model, max(1, round(clip_s * _SAMPLES_PER_SECOND))

    def message(self, size: int, output_tokens: int, random: np.random.Generator) -> Message:
        file = io.BytesIO()
        with wave.open(file, "wb") as clip:
            clip.setparams((1, 2, _SAMPLES_PER_SECOND, self._samples, "NONE", ""))
            clip.writeframes(random.integers(-3000, 3000, self._samples, np.int16).tobytes())
        options = service_pb2.ModelInferRequest()
        options.parameters["max_tokens"].int64_param = output_tokens
        options.parameters["ignore_eos"].bool_param = True
        # Protobuf merges messages that are joined end to end.
        return Message(
            encode_request(self._model, {"audio": file.getvalue()}, [1, 1]) + options.SerializeToString()
        )


def packed_string(value: bytes) -> bytes:
    return struct.pack("<I", len(value)) + value


def encode_request(model: str, inputs: dict[str, str | bytes | bool], shape: Sequence[int]) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, value in inputs.items():
        request.inputs.add(name=name, datatype="BOOL" if isinstance(value, bool) else "BYTES", shape=shape)
        if isinstance(value, bool):
            request.raw_input_contents.append(bytes([value]))
        else:
            request.raw_input_contents.append(
                packed_string(value.encode() if isinstance(value, str) else value)
            )
    return bytes(request.SerializeToString())
