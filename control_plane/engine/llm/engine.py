"""Continuous batching: schedule a step, run it, and apply its logits."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from control_plane.engine.llm.bookkeeping import Stats, Steering
from control_plane.engine.llm.grammar import Grammar, Grammars
from control_plane.engine.llm.prefix_cache import PrefixCache
from control_plane.engine.llm.sequence import Listener, Sequence
from control_plane.engine.llm.twins import Twins
from control_plane.engine.runtimes.loading import load_runtime
from control_plane.engine.runtimes.protocol import KvBlock
from control_plane.errors import BadInput, HeadwayError, Overloaded
from control_plane.model_contract.error_tags import ErrorTag, tagged
from control_plane.model_contract.hints import SchedulingHints
from control_plane.model_contract.manifest import TOKENIZER_FILE, Manifest
from control_plane.model_contract.parameters import BLOCK_TOKENS, LlmSettings, thread_count
from control_plane.model_contract.sampling import Sampling
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.pool import held_tokens
from control_plane.scheduling.steps.scheduler import StepScheduler
from control_plane.scheduling.steps.step import Request, Step

# Asking Triton about a cancellation is a call to another process, so a long queue is asked in turns.
_WAITING_CHECKS_PER_STEP = 32
_MAX_PAUSE_S = 0.05


class LlmEngine:
    """`submit` may be called from another thread than `step`."""

    def __init__(
        self,
        folder: Path,
        parameters: dict[str, str],
        instances: int = 1,
        gpu: int | None = None,
        warn: Callable[[str], None] = lambda _: None,
        on_compiled: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_compiled` says that a request with a schema can now be stepped."""
        manifest = Manifest.read(folder)
        if manifest.decoder is None:
            raise HeadwayError(f"{folder} holds an encoder, not a language model: export one there")
        self._settings = settings = LlmSettings.read(parameters)
        self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self._longest_token_bytes = max(len(token.encode()) for token in self._tokenizer.get_vocab())
        self._wanted_context_tokens = settings.context_tokens(manifest)
        self._runtime, self.limits, self._shape = load_runtime(
            folder, manifest, settings, thread_count(parameters), instances, gpu, warn
        )
        if self.limits.kv_tokens < (
            wanted := settings.wanted_kv_tokens(self._shape, self._wanted_context_tokens)
        ):
            warn(
                f"the KV cache holds {self.limits.kv_tokens} tokens, not {wanted}, "
                "to leave 20% of the available memory free"
            )
        self.scheduler = StepScheduler(self.limits, POLICIES[settings.policy], self._reuse_prefix)
        # It lives in the part of the KV budget that no request holds.
        self.prefixes = PrefixCache(settings.prefix_cache_tokens(self._shape, self.limits.context_tokens))
        self._prefixes_found: dict[Request, list[KvBlock]] = {}
        self._arrivals: deque[Sequence] = deque()
        self._sequences: dict[Request, Sequence] = {}
        self._twins = Twins()
        self.grammars = Grammars(folder / TOKENIZER_FILE, self._shape.vocabulary, self._shape.eos_token_ids)
        self._compiling: set[Sequence] = set()
        self._on_compiled = on_compiled
        self._waiting_checked = 0
        self.steering, self.stats = Steering(self.scheduler, self._sequences), Stats()

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._arrivals

    def tokenize(self, text: str) -> list[int]:
        if len(text) > self.limits.context_tokens * self._longest_token_bytes:
            raise self._too_long("is far too long:")
        # The batch call, unlike the single one, lets the stepping thread run meanwhile.
        return list(self._tokenizer.encode_batch_fast([text])[0].ids) if text else []

    def detokenize(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def check_prompt(self, prompt: list[int]) -> None:
        if not prompt:
            raise BadInput("the prompt is empty: it needs at least 1 token")
        if len(prompt) >= self.limits.context_tokens:
            raise self._too_long(f"has {len(prompt)} tokens, but")
        if min(prompt) < 0 or max(prompt) >= self._shape.vocabulary:
            raise BadInput(f"input_ids must be from 0 to {self._shape.vocabulary - 1}")

    def submit(
        self, prompt: list[int], sampling: Sampling, hints: SchedulingHints, listener: Listener
    ) -> None:
        """Takes a prompt that passed `check_prompt`."""
        room = self.limits.context_tokens - len(prompt)
        if (max_tokens := sampling.max_tokens or room) > room:
            raise self._too_long(
                f"has {len(prompt)} tokens and max_tokens is {max_tokens}, but",
                f"shorten the prompt, or set max_tokens to at most {room}",
            )
        if any(token >= self._shape.vocabulary for token, _ in sampling.logit_bias):
            raise BadInput(f"logit_bias must name token ids from 0 to {self._shape.vocabulary - 1}")
        waiting = len(self._sequences) - self.scheduler.ledger.owners + len(self._arrivals) + self._twins.held
        if waiting + len(self._compiling) >= (limit := self._settings.max_waiting_requests):
            message = f"the queue is full at {limit} requests (max_waiting_requests)"
            raise Overloaded(tagged(message, ErrorTag.QUEUE_FULL))
        sequence = Sequence(
            prompt, max_tokens, sampling, hints, listener, self.detokenize, self._shape.eos_token_ids
        )
        if schema := sampling.structured_outputs:
            self._compiling.add(sequence)
            self.grammars.start(schema).add_done_callback(partial(self._compiled, sequence))
        else:
            self._arrivals.append(sequence)

    def step(self) -> float:
        """Returns how long to pause, unless a request comes."""
        started_at = time.perf_counter()
        if not (step := self._schedule(started_at)):
            return 0.0 if self.scheduler.idle else min(step.retry_at - started_at, _MAX_PAUSE_S)
        try:
            self._apply(step, self._run(step), started_at)
        except Exception as error:
            self._fail(step.requests, error)
        return 0.0

    def abort(self, error: Exception) -> None:
        self._take_arrivals()
        while self._sequences:
            self._fail(list(self._sequences), error)

    def metrics(self) -> dict[str, float]:
        """By their names in `LLM_METRICS`."""
        return self.stats.totals | {
            "step_token_budget": self.scheduler.token_budget,
            "running_requests": self.scheduler.ledger.owners,
            "waiting_requests": self.scheduler.waiting_count + self._twins.held,
            "kv_used_tokens": self.scheduler.ledger.used_tokens,
            "kv_capacity_tokens": self.limits.kv_tokens,
            "prefix_cache_tokens": self.prefixes.used_tokens,
            "max_step_prompts": self.limits.max_chunks,
            "context_tokens": self.limits.context_tokens,
        }

    def _compiled(self, sequence: Sequence, grammar: Future[Grammar]) -> None:
        try:
            sequence.sampler.grammar = grammar.result()
            self._arrivals.append(sequence)
        except BaseException as error:
            # A panic in the compiler is no Exception.
            sequence.listener.fail(error if isinstance(error, Exception) else RuntimeError(error))
        self._compiling.remove(sequence)
        self._on_compiled()

    def _schedule(self, now: float) -> Step:
        self._take_arrivals()
        self._drop_cancelled()
        if rest_s := self.steering.enforce(now):
            return Step(retry_at=now + rest_s)
        step = self.scheduler.plan(now)
        for request in step.evicted:
            self._runtime.release(request)
        self.stats.totals["evictions_total"] += len(step.evicted)
        return step

    def _run(self, step: Step) -> NDArray[np.float32]:
        while self._prefixes_found:
            self._runtime.restore_blocks(*self._prefixes_found.popitem())
        self.prefixes.shrink_to(self.scheduler.ledger.free_tokens - len(step.decodes))
        return self._runtime.run(
            [self._sequences[request].next_chunk(1) for request in step.decodes],
            [self._sequences[request].next_chunk(tokens) for request, tokens in step.chunks],
        )

    def _apply(self, step: Step, logits: NDArray[np.float32], started_at: float) -> None:
        now = time.perf_counter()
        self.stats.begin_step(step, [self._sequences[request].listener for request in step.requests])
        advanced = self.scheduler.complete(step, now, now - started_at)
        sequences = [self._sequences[request] for request in advanced]
        for sequence, own_logits in zip(sequences, logits, strict=True):
            try:
                sequence.sampler.adjust(own_logits)
            except BadInput as error:
                self._fail([sequence.request], error)
        tokens = self._runtime.sample([sequence.sampler.draw() for sequence in sequences])
        finished = [
            sequence.request
            for sequence, token in zip(sequences, tokens, strict=True)
            if sequence.request in self._sequences and self._send_next_token(sequence, token, started_at)
        ]
        # A prompt is kept as soon as it is computed, for others that begin as it does.
        for request in dict.fromkeys([*advanced[len(step.decodes) :], *finished]):
            if request in self._sequences:
                self._keep_prefix(request, ends=request in finished)
        seconds = time.perf_counter() - started_at
        self.scheduler.timer.observe(step.shape, seconds)
        self.stats.end_step(step, seconds, self.scheduler.token_budget)
        self.steering.stepped(started_at, seconds)

    def _send_next_token(self, sequence: Sequence, token: int, started_at: float) -> bool:
        """Returns whether that finished the sequence. A failure here spares its batch mates."""
        try:
            output = sequence.advance(token)
            if output.finish_reason:
                self.stats.time_step(time.perf_counter() - started_at)
            sequence.listener.output(output)
        except Exception as error:
            self._fail([sequence.request], error)
            return False
        return bool(output.finish_reason)

    def _take_arrivals(self) -> None:
        while self._arrivals:
            sequence = self._arrivals[0]
            keys = sequence.prefix_keys()
            cached = len(self.prefixes.find(keys))
            can_share = cached < len(keys) <= self.prefixes.capacity_tokens // BLOCK_TOKENS
            if not (can_share and self._twins.holds(sequence, keys[-1])):
                self._queue(sequence, cached)
            self._arrivals.popleft()

    def _queue(self, sequence: Sequence, cached_blocks: int) -> None:
        self._sequences[sequence.request] = sequence
        sequence.request.computed = BLOCK_TOKENS * cached_blocks
        self.scheduler.add(sequence.request)

    def _release_twins(self, request: Request) -> None:
        for twin in self._twins.release(request):
            self._queue(twin, len(self.prefixes.find(twin.prefix_keys())))

    def _drop_cancelled(self) -> None:
        waiting = self.scheduler.waiting
        first = self._waiting_checked if self._waiting_checked < self.scheduler.waiting_count else 0
        self._waiting_checked = first + _WAITING_CHECKS_PER_STEP
        for request in [*self.scheduler.running, *itertools.islice(waiting, first, self._waiting_checked)]:
            if self._sequences[request].listener.is_cancelled():
                self._remove(request).cancelled()

    def _reuse_prefix(self, request: Request) -> int:
        sequence = self._sequences[request]
        self._prefixes_found[request] = blocks = self.prefixes.find(sequence.prefix_keys())
        if not request.evictions:
            sequence.listener.cached_tokens = BLOCK_TOKENS * len(blocks)
            self.stats.totals["cached_tokens_total"] += sequence.listener.cached_tokens
        return BLOCK_TOKENS * len(blocks)

    def _keep_prefix(self, request: Request, *, ends: bool) -> None:
        room_tokens = self.scheduler.ledger.free_tokens + (held_tokens(request) if ends else 0)
        self.prefixes.store(self._sequences[request].prefix_keys(), self._runtime, request, room_tokens)
        self._release_twins(request)
        if ends:
            self._remove(request)

    def _fail(self, requests: list[Request], error: Exception) -> None:
        for request in requests:
            if request in self._sequences:
                self._remove(request).fail(error)

    def _remove(self, request: Request) -> Listener:
        listener = self._sequences.pop(request).listener
        self._prefixes_found.pop(request, None)
        self._release_twins(request)
        self.scheduler.remove(request)
        self._runtime.release(request)
        return listener

    def _too_long(self, problem: str, fix: str = "shorten it") -> BadInput:
        tokens = self.limits.context_tokens
        holder = "the KV cache (kv_cache_size)" if tokens < self._wanted_context_tokens else "the context"
        message = f"the prompt {problem} {holder} holds {tokens} tokens of prompt and answer together; {fix}"
        return BadInput(tagged(message, ErrorTag.TOO_LONG))
