"""Makes the requests of a schedule, for the models whose inputs Headway knows the meaning of."""

import io
import json
import struct
import wave
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
from tritonclient.grpc import service_pb2

from control_plane.load.calls import Call, Message, Metadata, call_for
from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.texts import TextMaker

# Past this, a run's requests repeat.
MAX_DISTINCT_BYTES = 256_000_000
_QUERY_TOKENS = 8
_SAMPLES_A_SECOND = 16_000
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

    def try_other_values(self) -> bool:
        """For after a refusal. False when there are no others to try."""
        return False

    def calls(
        self, schedule: Schedule, random: np.random.Generator, metadata: Sequence[Metadata] = ((),)
    ) -> list[Call]:
        """`metadata` has an entry for each class."""
        calls: list[Call] = []
        size_bytes = 0
        made: dict[int, list[Message]] = {}
        columns = (schedule.prompt_tokens, schedule.output_tokens, schedule.classes)
        for size, output_tokens, class_index in zip(*(each.tolist() for each in columns), strict=True):
            alike = made.setdefault(size, [])
            if size_bytes < MAX_DISTINCT_BYTES or not alike:
                alike.append(message := self.message(size, output_tokens, random))
                size_bytes += len(message.encoded)
            else:
                message = alike[len(calls) % len(alike)]
            calls.append(self.call(message, metadata[class_index], class_index))
        return calls


class GenerationMaker(RequestMaker):
    """For the tensors of Triton's vLLM backend."""

    streams = True

    def __init__(self, model: str, texts: TextMaker, context_tokens: int, flags: Iterable[str] = ()) -> None:
        self.limits = LengthLimits(context_tokens, generates=True)
        self._model, self._texts = model, texts
        self._flags = dict.fromkeys(("stream", "return_num_output_tokens", *flags), True)

    def message(self, size: int, output_tokens: int, random: np.random.Generator) -> Message:
        sampling = json.dumps({"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True})
        inputs = {"text_input": self._texts.make(size, random), "sampling_parameters": sampling}
        return Message(encode_request(self._model, {**inputs, **self._flags}, [1]), True, output_tokens)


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
        self._model, self._samples = model, max(1, round(clip_s * _SAMPLES_A_SECOND))

    def message(self, size: int, output_tokens: int, random: np.random.Generator) -> Message:
        file = io.BytesIO()
        with wave.open(file, "wb") as clip:
            clip.setparams((1, 2, _SAMPLES_A_SECOND, self._samples, "NONE", ""))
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
