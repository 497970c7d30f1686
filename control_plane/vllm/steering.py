"""Steers vLLM's scheduler by Headway's policy. vLLM still builds each step, and owns the KV cache.

A plan is put into effect in three ways: vLLM is shown only the waiting requests that the plan admits, each
request is held to its planned tokens, and the running ones are sorted so that the least urgent is evicted.
"""

import contextlib
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.request import RequestStatus

from control_plane.errors import BadInput
from control_plane.model_contract.hints import SchedulingHints
from control_plane.model_contract.vllm import DESCRIBE
from control_plane.scheduling.steps.guest import GuestScheduler, Progress
from control_plane.scheduling.steps.policies.headway import Headway
from control_plane.scheduling.steps.scheduler import eviction_order
from control_plane.scheduling.steps.step import Request, Step, StepShape, Urgency

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as Stock
else:
    Stock = object

_WHOLE = 2**60


def obstacle(scheduler: Any) -> str:
    """What this vLLM is set to do that cannot be steered, if anything."""
    config = scheduler.vllm_config
    obstacles = {
        "chunked prefill is off": not scheduler.scheduler_config.enable_chunked_prefill,
        "the model does not generate token by token": not scheduler.num_sampled_tokens_per_step,
        "the model's prompts must be cut at its blocks": scheduler.need_mamba_block_aligned_split,
        "it has a KV or encoder connector": scheduler.connector or scheduler.ec_connector,
        # vLLM counts adapters only among the requests of a step, so a paused one could break its limit.
        "LoRA is on": config.lora_config,
        "it has pipeline parallelism": scheduler.use_pp,
    }
    return next((words for words, is_so in obstacles.items() if is_so), "")


class Steering(Stock):  # type: ignore[misc]
    is_steering = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._guest = GuestScheduler(
            self.max_num_active_reqs, self.max_num_scheduled_tokens, Headway, self._cached_tokens
        )
        # Between vLLM's requests and the policy's. They are paired only while there are hints to follow.
        self._ours: dict[Any, Request] = {}
        self._theirs: dict[Request, Any] = {}
        self._unpaired: dict[Any, SchedulingHints | None] = {}
        self._hinted: set[Any] = set()
        # Their input comes in pieces, which the policy has no notion of.
        self._resumable: set[Any] = set()
        self._caps: dict[Any, int] | None = None
        self._was_empty = False
        # The steps that are being run, each with its shape and when it was handed over.
        self._under_way: deque[tuple[Any, StepShape, float]] = deque()
        self._step_ended_at = 0.0

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        if self.is_steering and self.requests.get(request.request_id) is request:
            self._unpaired[request] = hints = _hints_of(request)
            self._hinted.update([request] if hints else [])
            self._resumable.update([request] if request.resumable else [])

    def schedule(self, *arguments: Any, **named: Any) -> Any:
        if not self.is_steering:
            return super().schedule(*arguments, **named)
        now = time.monotonic()
        # After a plan that came to nothing, vLLM's own rules are sure to get something done.
        step = self._plan(now) if self._hinted and not (self._resumable or self._was_empty) else None
        output = (
            self._schedule_as(step, *arguments, **named) if step else super().schedule(*arguments, **named)
        )
        self._was_empty = bool(step) and not output.total_num_scheduled_tokens
        if output.total_num_scheduled_tokens:
            self._under_way.append((output, self._shape_of(output), now))
        return output

    def update_from_output(self, output: Any, *arguments: Any, **named: Any) -> Any:
        if self._under_way and self._under_way[0][0] is output:
            now, (_, shape, handed_at) = time.monotonic(), self._under_way.popleft()
            self._guest.timer.observe(shape, now - max(handed_at, self._step_ended_at))
            self._step_ended_at = now
        return super().update_from_output(output, *arguments, **named)

    def _free_request(self, request: Any, *arguments: Any, **named: Any) -> tuple[Any, Any]:
        self._hinted.discard(request)
        self._resumable.discard(request)
        self._unpaired.pop(request, None)
        if own := self._ours.pop(request, None):
            self._guest.remove(own)
            del self._theirs[own]
        for_client, other = super()._free_request(request, *arguments, **named)
        if self.is_steering and DESCRIBE in _extras(request):
            for_client = {DESCRIBE: {"slots": self.max_num_active_reqs}}
        return for_client, other

    def _reserve_prefill_lookahead(self, request: Any, computed: int, tokens: int) -> int:
        """vLLM asks this last of every request's share of a step, and passes over one that gets none."""
        if self._caps is not None:
            tokens = min(tokens, self._caps.get(request, 0))
        return int(super()._reserve_prefill_lookahead(request, computed, tokens))

    def _plan(self, now: float) -> Step:
        # One whose grammar is still being compiled cannot be admitted yet.
        for request in [one for one in self._unpaired if self._handle_blocked_waiting_request(one)]:
            self._pair(request, self._unpaired.pop(request), now)
        begins_at = now
        if self._under_way:
            predicted_s = sum(self._guest.timer.predict_s(shape) for _, shape, _ in self._under_way)
            begins_at = max(now, max(self._under_way[0][2], self._step_ended_at) + predicted_s)
        running = [
            Progress(
                self._ours[one], one.num_computed_tokens, one.num_output_tokens + one.num_output_placeholders
            )
            for one in self.running
        ]
        free_tokens = self.kv_cache_manager.block_pool.get_num_free_blocks() * self.block_size
        self._guest.follow(running, free_tokens, begins_at)
        return self._guest.plan(begins_at)

    def _pair(self, request: Any, hints: SchedulingHints | None, now: float) -> None:
        hints = hints or SchedulingHints(Urgency(1 + max(request.priority, 0)))
        age_s = hints.waited_s + max(time.time() - request.arrival_time, 0)
        own = Request(request.num_prompt_tokens, request.max_tokens, hints.urgency, now - age_s)
        self._ours[request], self._theirs[own] = own, request
        own.computed = self._cached_tokens(own)
        self._guest.add(own)

    def _cached_tokens(self, own: Request) -> int:
        request = self._theirs[own]
        if request.status == RequestStatus.RUNNING:
            return 0
        # Tokens that were on their way when it was evicted may have been dropped.
        own.generated = request.num_output_tokens
        return int(self.kv_cache_manager.get_computed_blocks(request)[1])

    def _schedule_as(self, step: Step, *arguments: Any, **named: Any) -> Any:
        for request in map(self._theirs.__getitem__, step.evicted):
            if request.status == RequestStatus.RUNNING:
                self.running.remove(request)
                self._preempt_request(request, time.monotonic())
        self.running.sort(key=lambda request: eviction_order(self._ours[request]))
        # A decode may carry draft tokens, and an image cannot be cut just anywhere.
        self._caps = dict.fromkeys(map(self._theirs.__getitem__, step.decodes), _WHOLE)
        admitted = []
        for own, tokens in step.chunks:
            request = self._theirs[own]
            self._caps[request] = _WHOLE if tokens >= own.uncomputed or request.has_encoder_inputs else tokens
            admitted += [] if request.status == RequestStatus.RUNNING else [request]
        every, self.waiting = self.waiting, FCFSRequestQueue(admitted)  # type: ignore[has-type]
        try:
            return super().schedule(*arguments, **named)
        finally:
            left, self.waiting, self._caps = self.waiting, every, None
            if started := [request for request in admitted if request.status == RequestStatus.RUNNING]:
                every.remove_requests(started)
            for evicted in (request for request in left if request not in admitted):
                every.prepend_request(evicted)

    def _shape_of(self, output: Any) -> StepShape:
        decodes = prompt_tokens = context = attention = 0
        for request_id, tokens in output.num_scheduled_tokens.items():
            request = self.requests[request_id]
            before = request.num_computed_tokens - tokens
            if before >= request.num_prompt_tokens and tokens <= 1 + self.num_spec_tokens:
                decodes, context = decodes + 1, context + before
            else:
                prompt_tokens, attention = prompt_tokens + tokens, attention + tokens * (before + tokens)
        return decodes, prompt_tokens, context, attention


def _extras(request: Any) -> dict[str, Any]:
    return (request.sampling_params and request.sampling_params.extra_args) or {}


def _hints_of(request: Any) -> SchedulingHints | None:
    """Anyone who reaches vLLM can write them, and an error here would end its engine."""
    with contextlib.suppress(BadInput, OverflowError):
        if "headway_priority" in (extras := _extras(request)):
            return SchedulingHints.read(extras)
    return None
