"""`chat` as Triton sees it: a decoupled model whose requests are handed to a stepping thread."""

import json
import threading
from typing import Any
from weakref import WeakValueDictionary

import triton_python_backend_utils as pb_utils

from control_plane.engine.llm.engine import LlmEngine
from control_plane.engine.triton_models.backend import (
    LlmMetrics,
    LoadedModel,
    input_array,
    input_scalar,
    utf8_text,
)
from control_plane.engine.triton_models.bundles import BundledText, Bundles
from control_plane.engine.triton_models.chat_reply import ChatReply
from control_plane.errors import BadInput
from control_plane.gpus import has_cuda
from control_plane.model_contract.hints import BUNDLE, CANCEL, NAME, Adjustment, SchedulingHints
from control_plane.model_contract.manifest import Manifest
from control_plane.model_contract.sampling import parse_sampling, written_sampling


class ChatModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        model = LoadedModel(arguments)
        is_half = Manifest.read(model.folder).precision == "fp16"
        gpu = model.gpu_if(is_half and has_cuda(), "a GPU needs onnxruntime-gpu, and --precision fp16")
        self._wake = threading.Event()
        self._engine = engine = LlmEngine(
            model.folder,
            model.parameters,
            model.instances,
            gpu,
            lambda text: pb_utils.Logger.log_warn(f"{model.name}: {text}"),
            self._wake.set,
        )
        self._metrics = LlmMetrics(model, engine.metrics)
        self._named = WeakValueDictionary[object, ChatReply]()
        self._bundles = Bundles()
        self._closing = False
        self._thread = threading.Thread(target=self._step_until_closed, name="steps", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            reply = ChatReply(request)
            try:
                self._submit(request, reply)
            except Exception as error:
                reply.fail(error)
        self._wake.set()

    def finalize(self) -> None:
        """Answers that have begun are finished first."""
        self._engine.grammars.close()
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._metrics.close()

    def _submit(self, request: Any, reply: ChatReply) -> None:
        echo = not input_scalar(request, "exclude_input_in_output", default=reply.stream)
        if echo and reply.stream:
            raise BadInput("a stream cannot repeat the prompt: leave exclude_input_in_output out, or set it")
        parameters = json.loads(request.parameters() or "{}")
        if adjustment := Adjustment.read(parameters):
            self._engine.steering.adjust(adjustment)
            reply.acknowledge()
            return
        if CANCEL in parameters:
            if named := self._named.get(parameters[CANCEL]):
                named.is_withdrawn = True
            reply.acknowledge()
            return
        if NAME in parameters:
            self._named[parameters[NAME]], reply.is_named = reply, True
            if BUNDLE in parameters:
                reply.bundled = BundledText(self._bundles, parameters[BUNDLE], parameters[NAME])
        sampling = parse_sampling(written_sampling(input_scalar(request, "sampling_parameters"), parameters))
        text, ids = input_scalar(request, "text_input"), input_array(request, "input_ids")
        if (text is None) == (ids is None):
            raise BadInput("give the prompt as either text_input or input_ids")
        prompt_text = "" if text is None else utf8_text(text, "text_input")
        prompt = self._engine.tokenize(prompt_text) if ids is None else ids.ravel().tolist()
        self._engine.check_prompt(prompt)
        reply.begin(len(prompt), (prompt_text or self._engine.detokenize(prompt)) if echo else "")
        if sampling.logprobs is not None:
            reply.token_bytes = self._engine.grammars.tokenizer.decode_bytes
        self._engine.submit(prompt, sampling, SchedulingHints.read(parameters), reply)

    def _step_until_closed(self) -> None:
        while not (self._closing and self._engine.idle):
            pause_s = 0.0
            try:
                pause_s = self._engine.step()
                self._bundles.send()
                self._metrics.publish(at_once=self._engine.idle)
            except Exception as error:
                # Whatever went wrong, no caller may be left waiting.
                pb_utils.Logger.log_error(f"a step failed: {error!r}")
                self._engine.abort(error)
            if pause_s or (self._engine.idle and not self._closing):
                self._wake.wait(pause_s or None)
                self._wake.clear()
