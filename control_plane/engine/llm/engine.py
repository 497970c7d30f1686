"""Continuous batching: schedule a step, run it, hand out its tokens."""

import itertools
import time
from collections import deque
from pathlib import Path

from tokenizers import Tokenizer

from control_plane.engine.llm.prefix_cache import BLOCK_TOKENS, Block, PrefixCache, restore
from control_plane.engine.llm.sequence import Generation, Listener, StepRecord
from control_plane.engine.runtimes.onnx import OnnxRuntime, SequenceChunk
from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.errors import BadInput, HeadwayError, Overloaded
from control_plane.gpus import affordable_gpu_bytes
from control_plane.machine import available_memory_bytes
from control_plane.model_contract.error_tags import ErrorTag, tagged
from control_plane.model_contract.hints import LEASE_S, Adjustment, SchedulingHints
from control_plane.model_contract.manifest import ONNX_FILE, TOKENIZER_FILE, Manifest
from control_plane.model_contract.parameters import MEMORY_HEADROOM, LlmSettings, thread_count
from control_plane.model_contract.sampling import Sampling
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.pool import held_tokens
from control_plane.scheduling.steps.scheduler import StepScheduler
from control_plane.scheduling.steps.step import Request, Step, StepLimits

# Asking Triton about a cancellation is a call to another process, so a long queue is asked in turns.
_WAITING_CHECKS_PER_STEP = 32
_MAX_PAUSE_S = 0.05
# Faulting pages in again costs a short request a tenth of its time. So where no size was set and memory is
# to spare, a slot that held no more than this keeps its pages.
_MAX_WARM_TOKENS = 256


class LlmEngine:
    """`submit` may be called from another thread than `step`."""

    def __init__(
        self, folder: Path, parameters: dict[str, str], instances: int = 1, gpu: int | None = None
    ) -> None:
        manifest = Manifest.read(folder)
        if manifest.decoder is None:
            raise HeadwayError(f"{folder} holds an encoder, not a language model: export one there")
        self._shape = shape = manifest.decoder
        self.settings = settings = LlmSettings.read(parameters)
        self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        # A thread that spins loses its turn to any other busy process, and then holds the step up. Only
        # int8's operators are so short that waking a thread for each costs more.
        spins = manifest.precision == "int8"
        session = open_session(folder / ONNX_FILE, thread_count(parameters), gpu, spins=spins)

        context_tokens = min(settings.max_context_tokens, manifest.max_tokens)
        self.wanted_kv_tokens = settings.wanted_kv_tokens(shape, context_tokens)
        # Read with the weights loaded, so that they are not counted as free.
        if gpu is None:
            affordable = settings.affordable_kv_tokens(shape, available_memory_bytes() // instances)
        else:
            settings = settings.within(
                shape, context_tokens, affordable_gpu_bytes(gpu, MEMORY_HEADROOM) // instances
            )
            affordable = settings.max_running_requests * context_tokens
        if affordable < 2:
            raise HeadwayError(
                "no memory is left for the KV cache: lower max_running_requests or max_context_tokens"
            )
        kv_tokens = min(self.wanted_kv_tokens, affordable)
        self.context_tokens = min(context_tokens, kv_tokens)
        self._context_name = "the KV cache (kv_cache_size)" if kv_tokens < context_tokens else "the context"
        self.max_prompt_bytes = self.context_tokens * max(
            len(t.encode()) for t in self._tokenizer.get_vocab()
        )

        limits = StepLimits(
            settings.max_running_requests,
            settings.step_token_budget,
            kv_tokens,
            shape.chunk_lanes,
            self.context_tokens,
            settings.preemption,
        )
        self.scheduler = StepScheduler(limits, POLICIES[settings.policy], self._reuse_prefix)
        # It lives in the part of the KV budget that no request holds.
        self.prefixes = PrefixCache(settings.prefix_cache_tokens(shape, self.context_tokens))
        self._prefixes_found: dict[Request, list[Block]] = {}
        self.steps_run = self.tokens_run = self.evictions = self.cached_tokens = 0
        self.full_steps = self.step_requests = 0
        self.busy_s = 0.0
        self._adjustment, self._adjusted_until = Adjustment(), 0.0
        self._rests_until = 0.0
        self._runner = OnnxRuntime(session, shape, limits.slots, self.context_tokens, gpu)
        spare_tokens = affordable - kv_tokens if settings.kv_cache_size == "auto" else 0
        self._warm_tokens = min(_MAX_WARM_TOKENS, spare_tokens // limits.slots)
        self._arrivals: deque[Generation] = deque()
        self._generations: dict[Request, Generation] = {}
        self._waiting_checked = 0

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._arrivals

    def tokenize(self, text: str) -> list[int]:
        if len(text) > self.max_prompt_bytes:
            raise BadInput(
                tagged(f"the prompt is far too long: {self._limit()}; shorten it", ErrorTag.TOO_LONG)
            )
        # The batch call, unlike the single one, lets the stepping thread run meanwhile.
        return list(self._tokenizer.encode_batch_fast([text])[0].ids) if text else []

    def detokenize(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def check_prompt(self, prompt: list[int]) -> None:
        if not prompt:
            raise BadInput("the prompt is empty: it needs at least 1 token")
        if len(prompt) >= self.context_tokens:
            raise BadInput(
                tagged(
                    f"the prompt has {len(prompt)} tokens, but {self._limit()}; shorten it", ErrorTag.TOO_LONG
                )
            )
        if min(prompt) < 0 or max(prompt) >= self._shape.vocabulary:
            raise BadInput(f"input_ids must be from 0 to {self._shape.vocabulary - 1}")

    def submit(
        self, prompt: list[int], sampling: Sampling, origin: SchedulingHints, listener: Listener
    ) -> None:
        """Takes a prompt that passed `check_prompt`."""
        room = self.context_tokens - len(prompt)
        max_tokens = sampling.max_tokens or room
        if max_tokens > room:
            raise BadInput(
                tagged(
                    f"the prompt has {len(prompt)} tokens and max_tokens is {max_tokens}, "
                    f"but {self._limit()}; shorten the prompt, or set max_tokens to at most {room}",
                    ErrorTag.TOO_LONG,
                )
            )
        if (
            len(self._generations) - self.scheduler.ledger.owners + len(self._arrivals)
            >= self.settings.max_waiting_requests
        ):
            raise Overloaded(
                tagged(
                    f"the queue is full at {self.settings.max_waiting_requests} requests "
                    "(max_waiting_requests)",
                    ErrorTag.QUEUE_FULL,
                )
            )
        self._arrivals.append(
            Generation(
                prompt, max_tokens, sampling, origin, listener, self.detokenize, self._shape.eos_token_ids
            )
        )

    def adjust(self, adjustment: Adjustment) -> None:
        self._adjusted_until, self._adjustment = time.perf_counter() + LEASE_S, adjustment

    def step(self) -> float:
        """Returns how long to pause, unless a request comes."""
        started_at = time.perf_counter()
        self._take_arrivals()
        self._drop_cancelled()
        adjustment = self._adjustment if started_at < self._adjusted_until else Adjustment()
        if self._adjusted_until:
            self.scheduler.adjust(adjustment.step_token_budget, adjustment.max_running_requests)
        if started_at < self._rests_until and adjustment.rest_s(self._generations, 1):
            return min(self._rests_until - started_at, _MAX_PAUSE_S)
        step = self.scheduler.plan(started_at)
        for request in step.evicted:
            self._runner.release(request)
        self.evictions += len(step.evicted)
        if not step:
            return 0.0 if self.scheduler.idle else min(step.retry_at - started_at, _MAX_PAUSE_S)
        shape = step.shape
        members = [self._generations[r] for r in (*step.decodes, *(r for r, _ in step.chunks))]
        record: StepRecord = [self.steps_run, 0.0, *shape]
        for member in members:
            if member.listener.steps is not None:
                member.listener.steps.append(record)
        try:
            self._run(step, record, started_at)
        except Exception as error:
            self._fail([member for member in members if member.request in self._generations], error)
            return 0.0
        self.steps_run += 1
        self.tokens_run += shape[0] + shape[1]
        record[1] = time.perf_counter() - started_at
        self.scheduler.timer.observe(shape, record[1])
        self.step_requests += len(step)
        self.full_steps += shape[0] + shape[1] >= self.scheduler.token_budget
        self.busy_s += record[1]
        self._rests_until = started_at + record[1] + adjustment.rest_s(self._generations, record[1])
        return 0.0

    def abort(self, error: Exception) -> None:
        self._take_arrivals()
        self._fail(list(self._generations.values()), error)

    def _limit(self) -> str:
        return f"{self._context_name} holds {self.context_tokens} tokens of prompt and answer together"

    def _take_arrivals(self) -> None:
        while self._arrivals:
            generation = self._arrivals[0]
            self._generations[generation.request] = generation
            generation.request.computed = BLOCK_TOKENS * len(self.prefixes.find(generation.prefix_keys()))
            self.scheduler.add(generation.request)
            self._arrivals.popleft()

    def _drop_cancelled(self) -> None:
        waiting = self.scheduler.waiting
        first = self._waiting_checked if self._waiting_checked < self.scheduler.waiting_count else 0
        self._waiting_checked = first + _WAITING_CHECKS_PER_STEP
        for request in [*self.scheduler.running, *itertools.islice(waiting, first, self._waiting_checked)]:
            listener = self._generations[request].listener
            if listener.is_cancelled():
                self._remove(request)
                listener.cancelled()

    def _run(self, step: Step, record: StepRecord, started_at: float) -> None:
        while self._prefixes_found:
            request, blocks = self._prefixes_found.popitem()
            restore(blocks, self._runner.cache_of(request))
        self.prefixes.shrink_to(self.scheduler.ledger.free_tokens - len(step.decodes))
        logits = self._runner.run(
            [self._feed(request, 1) for request in step.decodes],
            [self._feed(request, tokens) for request, tokens in step.chunks],
        )
        now, finished = time.perf_counter(), []
        advanced = self.scheduler.complete(step, now, now - started_at)
        for request, row in zip(advanced, logits, strict=True):
            generation = self._generations[request]
            # A request that ends here reports this step as far as it has got.
            record[1] = time.perf_counter() - started_at
            try:
                output = generation.advance(row)
                generation.listener.output(output)
            except Exception as error:
                self._fail([generation], error)
                continue
            if output.finish_reason:
                finished.append(request)
        # A prompt is kept as soon as it is computed, for others that begin as it does.
        for request in dict.fromkeys([*advanced[len(step.decodes) :], *finished]):
            if request in self._generations:
                self._keep_prefix(request, ends=request in finished)

    def _reuse_prefix(self, request: Request) -> int:
        generation = self._generations[request]
        self._prefixes_found[request] = blocks = self.prefixes.find(generation.prefix_keys())
        if not request.evictions:
            generation.listener.cached_tokens = BLOCK_TOKENS * len(blocks)
            self.cached_tokens += generation.listener.cached_tokens
        return BLOCK_TOKENS * len(blocks)

    def _keep_prefix(self, request: Request, *, ends: bool) -> None:
        room_tokens = self.scheduler.ledger.free_tokens + (held_tokens(request) if ends else 0)
        self.prefixes.store(
            self._generations[request].prefix_keys(), self._runner.cache_of(request), room_tokens
        )
        if ends:
            self._remove(request)

    def _feed(self, request: Request, count: int) -> SequenceChunk:
        tokens = self._generations[request].tokens[request.computed : request.computed + count]
        return SequenceChunk(request, tokens, request.computed, count == request.uncomputed)

    def _fail(self, generations: list[Generation], error: Exception) -> None:
        for generation in generations:
            self._remove(generation.request)
            generation.listener.fail(error)

    def _remove(self, request: Request) -> None:
        del self._generations[request]
        self._prefixes_found.pop(request, None)
        self.scheduler.remove(request)
        tokens = request.prompt_tokens + request.generated
        self._runner.release(request, keep_pages=tokens <= self._warm_tokens)
