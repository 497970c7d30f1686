"""An OpenAI-compatible server as a replica: its health, its models and its load."""

import asyncio
import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from control_plane.gateway.errors import DeadlinePassed, Failed, NotFound, RequestError, Unavailable
from control_plane.gateway.requests.forwarded import Forwarded
from control_plane.gateway.upstreams.openai.answers import Json
from control_plane.gateway.upstreams.openai.client import Client, Endpoint
from control_plane.gateway.upstreams.openai.models import described
from control_plane.gateway.upstreams.openai.upstream import OpenAiUpstream
from control_plane.gateway.upstreams.upstream import Call, ModelInfo
from control_plane.model_contract.vllm import ASKING_FOR_SCHEDULER, scheduler_slots
from control_plane.scheduling.admission.slots import ServerLoad, SlotFinder
from control_plane.triton.metrics import samples

_CONTROL_TIMEOUT_S, _WATCH_S = 10, 1
_MAX_MODELS = 1000
# It goes into headers, labels and logs.
_NAME = re.compile(r"[ -~]{1,255}")
_OWN_METRICS = re.compile(r"^(?:# \w+ )?(?:vllm|sglang|llamacpp):.*\n", re.MULTILINE)
_RUNNING = ("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing")
_WAITING = ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred")
_KV_USED = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage")
_PROGRESS = re.compile(r"^\w+:(?:prompt_tokens|generation_tokens|n_decode)_total.*", re.MULTILINE)
_SMALLEST: dict[str, Json] = {
    "completions": {"prompt": "a", "max_tokens": 1},
    "embeddings": {"input": "a"},
    "rerank": {"query": "a", "documents": ["a"]},
}


@dataclass
class _Facts:
    """What holds until the server is started again."""

    maker: str  # as it calls itself in `owned_by`
    generates: bool = True
    context_tokens: int | None = None
    slots: int | None = None
    has_scheduler: bool = False
    has_metrics: bool = True


class OpenAiReplica(OpenAiUpstream):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(Client(endpoint, "the model's server"))
        self._cards: dict[str, Json] = {}
        self._facts: _Facts | None = None
        self._finder = SlotFinder()
        self._asking: asyncio.Task[None] | None = None

    async def infer(self, call: Call) -> None:
        try:
            await super().infer(call)
        except RequestError as error:
            # When vLLM's engine dies, it answers each request with a 500 before it exits.
            if type(error) is Failed and not await self._is_well():
                raise Unavailable("the model's server has failed", retry_after_s=1) from None
            raise

    async def close(self) -> None:
        if self._asking:
            self._asking.cancel()
        await super().close()

    def abandon(self, model: str | None = None) -> None:
        self._client.abandon(model)

    async def is_live(self, timeout_s: float | None = None) -> bool:
        # SGLang's /health waits for a token, and other servers have none.
        has_health = self._facts and self._facts.maker in ("vllm", "llamacpp")
        try:
            await self._client.fetch("/health" if has_health else "models", None, timeout_s)
        except RequestError as error:
            if not isinstance(error, DeadlinePassed):
                self._facts, self._finder, self._refused = None, SlotFinder(), set()
            raise
        return True

    async def models(self, *, loading: bool = False) -> set[str]:
        if loading:
            return set()
        try:
            cards = (await self._json("models"))["data"][:_MAX_MODELS]
            self._cards = {card["id"]: card for card in cards if _NAME.fullmatch(card["id"])}
        except (LookupError, TypeError):
            raise Unavailable("its /models is not a list of models", retry_after_s=1) from None
        return set(self._cards)

    async def is_ready(self, model: str) -> bool:
        return model in await self.models()

    async def describe(self, model: str) -> ModelInfo:
        if not (card := self._cards.get(model)):
            raise NotFound(f"the server has no model '{model}'")
        facts = self._facts or await self._learn(card)
        base = self._cards.get(str(card.get("parent")), card)
        return described(
            card,
            generates=facts.generates,
            context_tokens=_count(base.get("max_model_len")) or facts.context_tokens,
            has_scheduler=facts.has_scheduler,
        )

    async def read_load(self) -> None:
        if not (facts := self._facts):
            return
        self.metrics, self.server_load = await self._metrics(facts), None
        values: dict[str, list[float]] = {}
        with contextlib.suppress(ValueError):
            for sample in samples(self.metrics, _RUNNING + _WAITING + _KV_USED):
                values.setdefault(sample.name, []).append(sample.value)
            running, waiting, kv_used = (
                [value for name in names for value in values.get(name, ())]
                for names in (_RUNNING, _WAITING, _KV_USED)
            )
            if running:
                self.server_load = ServerLoad(
                    int(sum(running)), int(sum(waiting)), max(kv_used, default=None)
                )
                self._finder.observe(self.server_load)
        self.slots = facts.slots or self._finder.slots

    async def sign_of_life(self, model: ModelInfo) -> None:
        """A request for one token may wait behind long answers, so its counters are watched too."""
        route = "completions" if model.generates else "embeddings"
        signs = [asyncio.create_task(self._answer(route, model.name)), asyncio.create_task(self._progress())]
        try:
            done, _ = await asyncio.wait(signs, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for sign in signs:
                sign.cancel()
        for error in [sign.exception() for sign in done]:
            # Even a refusal is an answer.
            if isinstance(error, Unavailable | Failed):
                raise error

    def _changes(self, call: Call, request: Forwarded, refused: set[str]) -> Json:
        changed = super()._changes(call, request, refused)
        if not (self._facts and self._facts.maker == "vllm"):
            return changed
        # In vLLM, 0 is the default and goes first.
        if (priority := call.hints.urgency.priority - 1) and "priority" not in refused:
            changed["priority"] = priority
        if self._facts.has_scheduler:
            changed["vllm_xargs"] = request.options.get("vllm_xargs", {}) | call.hints.parameters()
        return changed

    async def _learn(self, card: Json) -> _Facts:
        facts, model = _Facts(str(card.get("owned_by"))), card["id"]
        bases = {str(one.get("root", name)) for name, one in self._cards.items() if not one.get("parent")}
        # A server with several models may load each when it is first called, so none is tried.
        if len(bases) == 1 and (await self._takes("embeddings", model) or await self._takes("rerank", model)):
            facts.generates = facts.maker != "llamacpp" and await self._takes("completions", model)
        if facts.maker == "llamacpp":
            with contextlib.suppress(NotFound, LookupError, TypeError):
                properties = await self._json("/props")
                facts.slots = _count(properties["total_slots"])
                facts.context_tokens = _count(properties["default_generation_settings"]["n_ctx"])
        self._facts = facts
        if facts.maker == "vllm" and facts.generates:
            # On a busy server its answer may take long, and is then used when it comes.
            self._asking = asyncio.create_task(self._ask_for_scheduler(facts, model))
            await asyncio.wait([self._asking], timeout=_CONTROL_TIMEOUT_S / 2)
        return facts

    async def _ask_for_scheduler(self, facts: _Facts, model: str) -> None:
        with contextlib.suppress(RequestError):
            facts.slots = scheduler_slots(await self._answer("completions", model, ASKING_FOR_SCHEDULER))
            facts.has_scheduler = bool(facts.slots)

    async def _takes(self, route: str, model: str) -> bool:
        try:
            async with asyncio.timeout(_CONTROL_TIMEOUT_S):
                return "error" not in await self._answer(route, model)
        except TimeoutError:
            # It would have refused at once.
            return True
        except Unavailable:
            raise
        except RequestError:
            return False

    async def _answer(self, route: str, model: str, body: Json | None = None) -> Any:
        return await self._json(
            route, json.dumps({"model": model, **(body or _SMALLEST[route])}).encode(), None
        )

    async def _progress(self) -> None:
        """Returns once the server's own account of its work has changed."""
        before = None
        while facts := self._facts:
            now: object = _PROGRESS.findall(await self._metrics(facts))
            if facts.maker == "llamacpp":
                with contextlib.suppress(RequestError):
                    now = await self._client.fetch("/slots", None, _CONTROL_TIMEOUT_S)
            if before and now and now != before:
                return
            before = now or before
            await asyncio.sleep(_WATCH_S)
        await asyncio.Event().wait()

    async def _metrics(self, facts: _Facts) -> str:
        try:
            page = await self._client.fetch("/metrics", None, 2 * _WATCH_S) if facts.has_metrics else b""
        except RequestError as error:
            facts.has_metrics = error.http_status not in (404, 501)
            return ""
        return "".join(_OWN_METRICS.findall(page.decode(errors="replace")))

    async def _is_well(self) -> bool:
        try:
            return await self.is_live(_CONTROL_TIMEOUT_S)
        except RequestError:
            return False

    async def _json(
        self, route: str, body: bytes | None = None, timeout_s: float | None = _CONTROL_TIMEOUT_S
    ) -> Any:
        try:
            return json.loads(await self._client.fetch(route, body, timeout_s))
        except ValueError:
            raise Failed(f"its answer to {route} is not JSON") from None


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
