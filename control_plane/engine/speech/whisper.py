"""Greedy decoding of a batch of Whisper's encoder states.

One graph turns the states into each layer's cross-attention keys and values. Another runs one token of
every row. Keys are kept as [rows, heads, head size, positions] and values as [rows, heads, positions,
head size], so that a step transposes nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.errors import BadInput, brief, suggest
from control_plane.model_contract.manifest import WhisperShape

CROSS_FILE = "cross.onnx"
STEP_FILE = "step.onnx"
MEL_FILTERS_FILE = "mel_filters.npy"
Cache = dict[str, NDArray[np.float32]]


def layer_names(role: str, layer: int) -> tuple[str, str]:
    return f"{role}.keys.{layer}", f"{role}.values.{layer}"


@dataclass(frozen=True)
class Options:
    max_tokens: int  # for each chunk
    language_id: int | None = None  # None means that it is detected
    ignore_eos: bool = False

    @classmethod
    def read(cls, parameters: dict[str, Any], shape: WhisperShape, context_tokens: int) -> "Options":
        """From a request's parameters, which may hold others too."""
        room = context_tokens - shape.prompt_tokens
        max_tokens, ignore_eos = parameters.get("max_tokens", room), parameters.get("ignore_eos", False)
        if type(max_tokens) is not int or not 1 <= max_tokens <= room:
            raise BadInput(f"max_tokens must be a whole number from 1 to {room}, not {brief(max_tokens)}")
        if not isinstance(ignore_eos, bool):
            raise BadInput(f"ignore_eos must be true or false, not {brief(ignore_eos)}")
        language = str(parameters.get("language", "")).strip().lower() or shape.default_language
        known = list(shape.language_ids) or ["en"]
        if language and language not in known:
            raise BadInput(
                f"the model has no language with the code {brief(language)}: {suggest(language, known)}"
            )
        return cls(max_tokens, shape.language_ids.get(language or ""), ignore_eos)


class WhisperDecoder:
    def __init__(self, folder: Path, shape: WhisperShape, threads: int = 0) -> None:
        self._shape = shape
        self._cross = open_session(folder / CROSS_FILE, threads)
        self._step = open_session(folder / STEP_FILE, threads)
        self._language_ids = np.array(sorted(shape.language_ids.values()), np.int64)

    def transcribe(self, states: NDArray[np.float32], options: Sequence[Options]) -> list[list[int]]:
        """Each row's tokens: its prompt, then its answer without the token that ended it."""
        shape, cache = self._shape, self.start(states)
        sequences = [shape.prompt_ids[:1] for _ in options]
        rows = list(range(len(options)))  # that are still in the batch, in the cache's order
        while rows:
            position = len(sequences[rows[0]]) - 1
            logits = self.step(cache, [sequences[row][-1] for row in rows], position)
            produced = position + 1 - shape.prompt_tokens
            if produced < 0:
                for row, scores in zip(rows, logits, strict=True):
                    sequences[row].append(self._prompt_token(position + 1, options[row], scores))
                continue
            logits[:, shape.suppressed_ids + ([] if produced else shape.suppressed_first_ids)] = -np.inf
            finished = []
            for place, (row, token) in enumerate(zip(rows, logits.argmax(axis=1).tolist(), strict=True)):
                ends = token in shape.eos_token_ids and not options[row].ignore_eos
                if not ends:
                    sequences[row].append(token)
                if ends or produced + 1 == options[row].max_tokens:
                    finished.append(place)
            for place in reversed(finished):
                _remove_row(cache, rows, place)
        return sequences

    def start(self, states: NDArray[np.float32]) -> Cache:
        shape = self._shape
        names = self._names("cross")
        cache = dict(zip(names, self._cross.run(names, {"hidden_states": states}), strict=True))
        for layer in range(shape.layers):
            keys, values = layer_names("past", layer)
            cache[keys] = np.empty((len(states), shape.heads, shape.head_size, 0), np.float32)
            cache[values] = np.empty((len(states), shape.heads, 0, shape.head_size), np.float32)
        return cache

    def step(self, cache: Cache, tokens: Sequence[int], position: int) -> NDArray[np.float32]:
        """Adds a token of each row to the cache, and returns the logits of the next."""
        inputs = {"input_ids": np.array(tokens, np.int64), "position": np.array([position], np.int64)}
        logits, *present = self._step.run(["logits", *self._names("present")], {**inputs, **cache})
        cache.update(zip(self._names("past"), present, strict=True))
        return np.asarray(logits)

    def _names(self, role: str) -> list[str]:
        return [name for layer in range(self._shape.layers) for name in layer_names(role, layer)]

    def _prompt_token(self, position: int, options: Options, logits: NDArray[np.float32]) -> int:
        if position > 1 or not self._shape.language_ids:
            return self._shape.prompt_ids[position - self._shape.prompt_tokens]
        if options.language_id is not None:
            return options.language_id
        return int(self._language_ids[logits[self._language_ids].argmax()])


def _remove_row(cache: Cache, rows: list[int], place: int) -> None:
    """The last row fills the gap, so that only one row's megabytes move."""
    for name, values in cache.items():
        if place < len(values) - 1:
            values[place] = values[-1]
        cache[name] = values[:-1]
    rows[place] = rows[-1]
    rows.pop()
