"""The models that the replicas serve, kept current as they are loaded and changed."""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from control_plane.errors import HeadwayError, brief, suggest
from control_plane.gateway.errors import DeadlinePassed, NotFound, RequestError, Unavailable
from control_plane.gateway.models.leases import Leases
from control_plane.gateway.models.model import Model, next_load
from control_plane.gateway.models.placement import Placement
from control_plane.gateway.models.queue import ModelQueue
from control_plane.gateway.models.sequences import Sequences
from control_plane.gateway.models.tokenizer import read_codec_and_context
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import Replica
from control_plane.scheduling.admission.queue import AdmissionQueue, QueueLimits
from control_plane.scheduling.admission.routing import ReplicaLoad
from control_plane.spec.gateway import GatewayConfig

REFRESH_S = 2.0
_REPLICAS_PER_REFRESH = 8
_MAX_TOKENIZER_PAUSE_S = 30.0
_log = logging.getLogger(__name__)


class Catalog:
    def __init__(
        self,
        fleet: Fleet,
        config: GatewayConfig,
        repository: Path | None,
        only: frozenset[str],
        leases: Leases | None = None,
        new_sequences: Callable[[str], Sequences] = lambda _: Sequences(),
    ) -> None:
        """With `only` empty, every model is served."""
        self.models: dict[str, Model] = {}
        # The models whose requests the gateway must read for itself. None where that is all of them.
        self.in_triton: frozenset[str] | None = None
        self.only, self.repository = only, repository
        self._fleet, self._config = fleet, config
        self._refreshing = asyncio.Lock()
        self._leases = leases
        # By the name of the model that keeps their state.
        self.sequences = functools.cache(new_sequences)
        self._complained: set[str] = set()
        fleet.inspect, fleet.changed = self._inspect, self.resize

    async def get(self, name: str) -> Model:
        if (model := self.models.get(name)) and model.loaded:
            return model
        # Asked of the replicas first, so that a stream of wrong names cannot set off full refreshes.
        if name and len(name) < 256 and self._serves(name) and await self._is_ready(name):
            await self.refresh()
            if (model := self.models.get(name)) and model.loaded:
                return model
        if name in self.models:
            raise Unavailable(f"the model '{name}' is not loaded", retry_after_s=1)
        raise NotFound(f"unknown model {brief(name)}: {suggest(name, self.names())}", parameter="model")

    def names(self) -> list[str]:
        return [name for name, model in list(self.models.items()) if model.loaded]

    def has_hung(self, name: str) -> bool:
        return self._fleet.has_hung(name)

    def is_out_of_order(self, name: str) -> bool:
        """Though Triton says that it is ready. Only an LLM's main routes need the gateway's tokenizer."""
        model = self.models.get(name)
        return self.has_hung(name) or bool(model and model.codec_trouble and model.info.generates)

    async def reconfigure(self, config: GatewayConfig) -> None:
        earlier, self._config = self._config.file, config
        self.resize()
        for name in self.names():
            if earlier.model(name).tokenizer != config.file.model(name).tokenizer:
                await self.refresh(reloaded=name)

    async def refresh(self, reloaded: str | None = None) -> None:
        """While a replica is away, what was last known of it stays, and requests learn of the outage."""
        if reloaded:
            self._outdate(reloaded)
        replicas = self._fleet.up or [replica for replica in self._fleet.replicas if not replica.is_frozen]
        await asyncio.gather(*map(self._inspect_if_there, replicas))
        async with self._refreshing:
            known = self._fleet.up or self._fleet.replicas
            ready = sorted({name for replica in known for name in replica.models})
            for name in ready.copy():
                # It may have been unloaded while another model was being read.
                if not (holders := [replica for replica in known if name in replica.models]):
                    ready.remove(name)
                    continue
                try:
                    await self._update(name, holders, reloaded)
                except HeadwayError as error:
                    ready.remove(name)
                    self._complain(name, error)
            for name, model in self.models.items():
                model.loaded = name in ready
            if not all(named.is_triton for named in self._fleet.named):
                self.in_triton = frozenset(n for n, one in self.models.items() if not one.info.passes_through)
            self.resize()

    async def keep_current(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_S * max(1, math.ceil(len(self._fleet.up) / _REPLICAS_PER_REFRESH)))
            await self.refresh()

    async def keep_reading_tokenizers(self) -> None:
        """Those that have failed. A download may take long, so it holds up no refresh."""
        pause_s = REFRESH_S
        while True:
            await asyncio.sleep(pause_s)
            lacking = [model for model in self.models.values() if model.loaded and model.codec_trouble]
            pause_s = min(2 * pause_s, _MAX_TOKENIZER_PAUSE_S) if lacking else REFRESH_S
            for model in lacking:
                model.codec, _, model.codec_trouble = await asyncio.to_thread(
                    read_codec_and_context, model.info, self._config, self.repository, None
                )
                if not model.codec_trouble:
                    _log.info("%s: its tokenizer has been read", model.info.name)

    def resize(self) -> None:
        for model in self.models.values():
            self._resize(model)

    def _resize(self, model: Model) -> None:
        """Lets as much through each pool's queue as its replicas take between them."""
        file, name = self._config.file, model.info.name
        settings = file.model(name)
        model.configure(self._config)
        limits = QueueLimits(file.limits.queue_requests, file.limits.queue_size, len(file.tenants) > 1)
        one = model.capacity_of(model.info, settings.max_in_flight)
        for pool in {*range(len(file.reserved) + 1), *model.queues}:
            capacities = []
            for replica in self._fleet.replicas:
                if replica.pool == pool and replica.serves(name):
                    own = model.capacity_of(
                        replica.models[name], settings.max_in_flight, replica.upstream.slots
                    )
                    replica.loads[name].limit_rows, replica.loads[name].slots = (
                        own.limit_rows,
                        own.parallel_rows,
                    )
                    capacities.append(own)
            whole = replace(
                one,
                limit_rows=sum(capacity.limit_rows for capacity in capacities or [one]),
                parallel_rows=sum(capacity.parallel_rows for capacity in capacities or [one]),
            )
            if not (queue := model.queues.get(pool)):
                placement = Placement(self._fleet, self._leases, model.info, pool)
                queue = model.queues[pool] = ModelQueue(model.info, AdmissionQueue(whole, limits), placement)
            queue.replicas, queue.admission.limits = len(capacities), limits
            queue.placement.shares_device = settings.shares_device
            is_only_batcher = model.merges and not model.info.batches
            queue.placement.max_calls = model.info.limit_rows if is_only_batcher else 0
            queue.admission.resize(whole)
            queue.dispatch()

    def _outdate(self, name: str) -> None:
        for model in self.models.values():
            if name == model.info.name or name in model.info.needs:
                model.load = next_load()

    def _serves(self, name: str) -> bool:
        return not self.only or name in self.only

    def _complain(self, name: str, error: HeadwayError) -> None:
        if name not in self._complained:
            self._complained.add(name)
            _log.warning("%s: %s; serving without it", name, error)

    async def _is_ready(self, name: str) -> bool:
        asked = (replica.upstream.is_ready(name) for replica in self._fleet.reachable())
        answers = await asyncio.gather(*asked, return_exceptions=True)
        if all(isinstance(answer, BaseException) for answer in answers) and isinstance(
            answers[0], Unavailable
        ):
            raise answers[0]
        return True in answers

    async def _inspect_if_there(self, replica: Replica) -> None:
        with contextlib.suppress(RequestError):
            await self._inspect(replica)

    async def _inspect(self, replica: Replica) -> None:
        async with replica.inspecting:
            models = {}
            for name in sorted(filter(self._serves, await replica.upstream.models())):
                try:
                    models[name] = await replica.upstream.describe(name)
                    replica.loads.setdefault(name, ReplicaLoad(models[name].limit_rows))
                except HeadwayError as error:
                    self._complain(name, error)
                except RequestError as error:
                    # Anything else means that the model has just been unloaded.
                    if isinstance(error, Unavailable | DeadlinePassed):
                        raise
            await replica.upstream.read_load()
            replica.models = models

    async def _update(self, name: str, replicas: list[Replica], reloaded: str | None) -> None:
        earlier = self.models.get(name)
        # Requests are checked against the config that most of them will meet.
        replica = min(
            replicas,
            key=lambda replica: (
                # A request that was read for Triton can go to either kind of server.
                not replica.is_triton,
                name in replica.on_probation,
                replica.models[name].preempts,
                not earlier or replica.models[name] != earlier.info,
            ),
        )
        info = replica.models[name]
        if earlier and earlier.info == info and earlier.loaded and reloaded not in (name, *info.needs):
            return
        self._outdate(name)
        facts = await asyncio.to_thread(
            read_codec_and_context, info, self._config, self.repository, replica.metrics_url
        )
        model = Model(info, *facts, self.sequences(info.state_holder or name), self._config)
        if model.codec_trouble:
            _log.warning("%s: %s; trying again until it can be", name, model.codec_trouble)
        for pool, queue in earlier.queues.items() if earlier else ():
            # A queue's forecasts were learnt under its config. A busy one stays, for its count of rows.
            is_busy = queue.admission.queued or queue.admission.rows_in_flight
            if queue.suits(info) and (is_busy or (earlier and earlier.info == info)):
                model.queues[pool] = queue
        # Whoever waits in an earlier queue is still served from it.
        self._resize(model)
        self.models[name] = model
