"""Stock `tritonclient` calls, as a user would write them."""

import json
import queue
import time
from dataclasses import dataclass, field

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype


def tensor(name, array, protocol=grpcclient):
    result = protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    result.set_data_from_numpy(array)
    return result


def text_tensor(texts, protocol=grpcclient):
    return tensor(
        "text",
        np.array([[text if isinstance(text, bytes) else text.encode()] for text in texts], object),
        protocol,
    )


def chat_inputs(prompt, sampling=None, **flags):
    flags = {"stream": True, "return_finish_reason": True, "return_output_ids": True} | flags
    inputs = [tensor(name, np.array([value])) for name, value in flags.items()]
    if isinstance(prompt, list):
        inputs.append(tensor("input_ids", np.array(prompt, np.int32)))
    elif prompt is not None:
        inputs.append(tensor("text_input", np.array([prompt], object)))
    if sampling is not None:
        written = sampling if isinstance(sampling, str) else json.dumps(sampling)
        inputs.append(tensor("sampling_parameters", np.array([written], object)))
    return inputs


def greedy(count, **more):
    return {"max_tokens": count, "temperature": 0, "ignore_eos": True} | more


@dataclass
class Answer:
    pieces: list = field(default_factory=list)
    ids: list = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    last: object = None

    @property
    def text(self):
        return "".join(self.pieces)


class Stream:
    """One request on a stream of its own."""

    def __init__(self, address, inputs, model="chat", headers=None, **options):
        self.answer = Answer()
        self._events = queue.SimpleQueue()
        self._client = grpcclient.InferenceServerClient(address)
        self._client.start_stream(lambda result, error: self._events.put((result, error)), headers=headers)
        self._client.async_stream_infer(model, inputs, **options)

    def read(self):
        """Takes one response, and says whether more will come."""
        result, error = self._events.get(timeout=120)
        if error:
            self.answer.error = str(error)
            return False
        self.answer.last = result
        self.answer.pieces.append(result.as_numpy("text_output")[0].decode())
        self.answer.ids += result.as_numpy("output_ids").tolist()
        reason = result.as_numpy("finish_reason")[0].decode()
        self.answer.finish_reason = None if reason == "None" else reason
        return reason == "None"

    def finish(self):
        while self.read():
            pass
        self._client.close()
        return self.answer

    def cancel(self):
        self._client.stop_stream(cancel_requests=True)
        self._client.close()


def generate(address, prompt, sampling=None, model="chat", **flags):
    return Stream(address, chat_inputs(prompt, sampling, **flags), model).finish()


def generate_together(address, requests, model="chat", **flags):
    streams = [
        Stream(address, chat_inputs(prompt, sampling, **flags), model) for prompt, sampling in requests
    ]
    return [stream.finish() for stream in streams]


def eventually(condition, timeout_s=180):
    """Waits for a condition. The limit only ends a test that would hang."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
