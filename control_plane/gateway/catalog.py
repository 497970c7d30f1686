"""The models that Triton serves, each with its queue, kept current as they are loaded and changed."""

import asyncio
import contextlib
import itertools
import logging
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from control_plane.engine.manifest import MANIFEST_FILE, Manifest
from control_plane.engine.settings import DecoderSettings, truncates
from control_plane.errors import HeadwayError, brief, suggest
from control_plane.gateway.errors import Invalid, NotFound, Unavailable, as_request_error, from_triton
from control_plane.gateway.model_info import ModelInfo
from control_plane.gateway.sequences import Sequences
from control_plane.gateway.tokenizing import TextCodec
from control_plane.gateway.turnstile import Turnstile
from control_plane.gateway.upstream import Upstream
from control_plane.scheduling.gate import Gate, QueueLimits
from control_plane.spec.gateway import GatewayConfig
from control_plane.triton.configs import parameter, parameters
from control_plane.triton.metrics import model_metrics

REFRESH_S = 2.0
_log = logging.getLogger(__name__)
_loads = itertools.count()


@dataclass(eq=False)
class Model:
    info: ModelInfo
    turnstile: Turnstile
    codec: TextCodec | None
    context_tokens: int | None
    sequences: Sequences
    # Changes whenever the model's answers might, and so is part of every cache key.
    load: int = field(default_factory=lambda: next(_loads))
    loaded: bool = True
    # When each class was last seen, by name.
    class_seen_at: dict[str, float] = field(default_factory=dict)

    @property
    def required_codec(self) -> TextCodec:
        if self.codec is None:
            name = self.info.name
            raise Invalid(
                f"the gateway has no tokenizer for '{name}': set models.{name}.tokenizer", parameter="model"
            )
        return self.codec


class Catalog:
    def __init__(
        self, upstream: Upstream, config: GatewayConfig, repository: Path | None, only: frozenset[str]
    ) -> None:
        """With `only` empty, every model is served."""
        self.models: dict[str, Model] = {}
        self.only = only
        self._upstream = upstream
        self._config = config
        self._repository = repository
        self._refreshing = asyncio.Lock()
        self._sequences: defaultdict[str, Sequences] = defaultdict(Sequences)
        self._complained: set[str] = set()

    async def get(self, name: str) -> Model:
        if (model := self.models.get(name)) and model.loaded:
            return model
        # Asked of Triton first, so that a stream of wrong names cannot set off full refreshes.
        if name and len(name) < 256 and self._serves(name) and await self._is_ready(name):
            await self.refresh()
            if (model := self.models.get(name)) and model.loaded:
                return model
        if name in self.models:
            raise Unavailable(f"the model '{name}' is not loaded", retry_after_s=1)
        raise NotFound(f"unknown model {brief(name)}: {suggest(name, self.names())}", parameter="model")

    def names(self) -> list[str]:
        return [name for name, model in self.models.items() if model.loaded]

    async def refresh(self, reloaded: str | None = None) -> None:
        async with self._refreshing:
            if reloaded:
                self._outdate(reloaded)
            index = await self._upstream.ask("RepositoryIndex", ready=True)
            ready = {each.name for each in index.models if self._serves(each.name)}
            for name in sorted(ready):
                try:
                    await self._update(await self._describe(name), reloaded)
                except (grpc.aio.AioRpcError, HeadwayError) as error:
                    if isinstance(as_request_error(error), Unavailable):
                        raise
                    ready.remove(name)
                    if isinstance(error, HeadwayError) and name not in self._complained:
                        self._complained.add(name)
                        _log.warning("%s: %s; serving without it", name, error)
            for name, model in self.models.items():
                model.loaded = name in ready

    def _outdate(self, name: str) -> None:
        for model in self.models.values():
            if name == model.info.name or name in model.info.needs:
                model.load = next(_loads)

    async def keep_current(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_S)
            # While Triton is away, what was last known stays, and requests learn of the outage themselves.
            with contextlib.suppress(grpc.aio.AioRpcError):
                await self.refresh()

    def _serves(self, name: str) -> bool:
        return not self.only or name in self.only

    async def _is_ready(self, name: str) -> bool:
        try:
            return bool((await self._upstream.ask("ModelReady", name=name)).ready)
        except grpc.aio.AioRpcError as error:
            if isinstance(refusal := from_triton(error), Unavailable):
                raise refusal from None
            return False

    async def _describe(self, name: str) -> ModelInfo:
        config = (await self._upstream.ask("ModelConfig", name=name)).config
        versions = (await self._upstream.ask("ModelMetadata", name=name)).versions
        members = [await self._describe(step.model_name) for step in config.ensemble_scheduling.step]
        return ModelInfo(name, config, tuple(versions), tuple(members))

    async def _update(self, info: ModelInfo, reloaded: str | None) -> None:
        earlier = self.models.get(info.name)
        if earlier and earlier.info == info and earlier.loaded and reloaded not in (info.name, *info.needs):
            return
        self._outdate(info.name)
        codec, context_tokens = await asyncio.to_thread(self._read_text_facts, info)
        self.models[info.name] = Model(
            info, self._turnstile(info, earlier), codec, context_tokens, self._sequences[info.state_holder]
        )

    def _turnstile(self, info: ModelInfo, earlier: Model | None) -> Turnstile:
        file = self._config.file
        capacity = info.capacity(file.model(info.name).max_in_flight)
        if earlier and (gate := earlier.turnstile.gate).capacity == capacity:
            # A gate's forecasts were learnt under its config. A busy one stays, for its count of rows.
            stale = earlier.info != info and not (gate.queued or gate.rows_in_flight)
            if earlier.info.may_stall == info.may_stall and not stale:
                return earlier.turnstile
        # Whoever waits in an earlier queue is still served from it.
        limits = QueueLimits(file.limits.queue_requests, file.limits.queue_size, len(file.tenants) > 1)
        return Turnstile(info.name, Gate(capacity, limits), may_stall=info.may_stall)

    def _read_text_facts(self, info: ModelInfo) -> tuple[TextCodec | None, int | None]:
        source = self._config.file.model(info.name).tokenizer
        limits = []
        if self._repository:
            exported = self._repository / (parameter(info.config, "encoder") or info.name) / "1"
            if info.reads_text and (exported / MANIFEST_FILE).exists():
                source = source or str(exported)
                limits.append(Manifest.read(exported).max_tokens)
        if info.is_own_decoder:
            limits.append(DecoderSettings.read(parameters(info.config)).max_context_tokens)
            with contextlib.suppress(OSError, KeyError, ValueError):
                # A small KV cache shortens the context, and only the engine knows by how much.
                total = model_metrics(self._upstream.metrics_url or "", info.name)[
                    "headway_llm_context_tokens"
                ]
                limits.append(int(total))
        codec = None
        if source := source or (parameter(info.config, "checkpoint") if info.reads_text else ""):
            try:
                codec = TextCodec.find(source, self._config.folder)
            except HeadwayError as error:
                _log.warning("%s: %s", info.name, error)
        limited = info.is_llm or (info.is_reranker and not truncates(parameters(info.config)))
        return codec, min(filter(None, limits), default=None) if limited else None
