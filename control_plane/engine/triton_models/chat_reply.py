"""Sends one request's answer, in the tensors of Triton's vLLM backend."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from control_plane.engine.llm.sampler import Logprob
from control_plane.engine.llm.sequence import Output, StepRecord
from control_plane.engine.triton_models.backend import error_response, input_scalar
from control_plane.engine.triton_models.bundles import BundledText

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# Asking Triton is a call to its process. Of a named request, it tells only that the caller has died.
_NAMED_CHECK_S = 0.5
_EXTRAS = (
    "finish_reason",
    "num_input_tokens",
    "num_output_tokens",
    "num_cached_tokens",
    "output_ids",
    "logprobs",
)


class ChatReply:
    # Set where logprobs are asked for.
    token_bytes: Callable[[list[int]], bytes]

    def __init__(self, request: Any) -> None:
        self.bundled: BundledText | None = None
        self.stream = bool(input_scalar(request, "stream"))
        self.steps: list[StepRecord] | None = [] if input_scalar(request, "return_steps") else None
        self._sender = request.get_response_sender()
        self._extras = [name for name in _EXTRAS if input_scalar(request, f"return_{name}")]
        self._prompt_tokens = self.cached_tokens = 0
        self.is_named = self.is_withdrawn = False
        self._checked_at = time.monotonic()
        self._unsent_text: list[str] = []
        self._unsent_tokens: list[int] = []
        self._unsent_logprobs: list[list[Logprob]] = []

    def begin(self, prompt_tokens: int, echo: str) -> None:
        self._prompt_tokens = prompt_tokens
        self._unsent_text.append(echo)

    def is_cancelled(self) -> bool:
        if self.is_withdrawn or (self.is_named and time.monotonic() < self._checked_at + _NAMED_CHECK_S):
            return self.is_withdrawn
        self._checked_at = time.monotonic()
        return bool(self._sender.is_cancelled())

    def output(self, output: Output) -> None:
        if self.bundled and not output.finish_reason:
            self.bundled.add(self, output.text)
            return
        self._unsent_text.append(output.text)
        self._unsent_tokens.append(output.token)
        self._unsent_logprobs += [output.logprobs] if output.logprobs else []
        if not (self.stream or output.finish_reason):
            return
        text = "".join(self._unsent_text)
        tensors = [_text_output(text, self.bundled.whole()) if self.bundled else _text_output(text)]
        tensors += (pb_utils.Tensor(name, self._extra(name, output)) for name in self._extras)
        self._unsent_text, self._unsent_tokens, self._unsent_logprobs = [], [], []
        if output.finish_reason and self.steps:
            tensors.append(pb_utils.Tensor("steps", np.array(self.steps, np.float64)))
        self._sender.send(pb_utils.InferenceResponse(tensors), flags=_FINAL if output.finish_reason else 0)

    def carry(self, bundle: str) -> None:
        # Each answer's last response makes up for a bundle that was lost.
        with contextlib.suppress(pb_utils.TritonModelException):
            self._sender.send(pb_utils.InferenceResponse([_text_output("", bundle)]))

    def acknowledge(self) -> None:
        self._sender.send(flags=_FINAL)

    def fail(self, error: Exception) -> None:
        self._end_with(error_response(error, on_stream=True))

    def cancelled(self) -> None:
        error = pb_utils.TritonError("the request was cancelled", pb_utils.TritonError.CANCELLED)
        self._end_with(pb_utils.InferenceResponse(error=error))

    def _extra(self, name: str, output: Output) -> Any:
        if name == "finish_reason":
            # vLLM's backend also sends "None" until the end.
            return np.array([str(output.finish_reason).encode()], object)
        if name == "output_ids":
            return np.array(self._unsent_tokens, np.int32)
        if name == "logprobs":
            tokens = [{one.token: self._described(one) for one in own} for own in self._unsent_logprobs]
            return np.array([json.dumps(tokens or None).encode()], object)
        counts = {"num_input_tokens": self._prompt_tokens, "num_cached_tokens": self.cached_tokens}
        return np.array([counts.get(name, len(self._unsent_tokens))], np.uint32)

    def _described(self, one: Logprob) -> dict[str, object]:
        raw = self.token_bytes([one.token])
        text = raw.decode(errors="replace")
        return {"logprob": one.logprob, "rank": one.rank, "decoded_token": text, "bytes": list(raw)}

    def _end_with(self, response: Any) -> None:
        # If even this cannot be sent there is nobody left to tell, and the other requests must go on.
        with contextlib.suppress(pb_utils.TritonModelException):
            self._sender.send(response, flags=_FINAL)


def _text_output(*texts: str) -> Any:
    return pb_utils.Tensor("text_output", np.array([text.encode() for text in texts], object))
