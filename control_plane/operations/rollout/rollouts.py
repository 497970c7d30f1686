"""Changes a model's config safely: on one replica first, kept only if attainment holds, and remembered."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from control_plane.errors import HeadwayError
from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.redis.sharing import Sharing
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import Replica
from control_plane.operations.rollout import releases
from control_plane.operations.rollout.canary import CalledOff, Canary
from control_plane.operations.rollout.file_check import UnsafeConfig, require_checkable, require_files
from control_plane.operations.rollout.memory_check import NotEnoughMemory, require_memory
from control_plane.operations.rollout.reconcile import Reconciler
from control_plane.triton.history import Entry, History, Kind, Release

LOAD_TIMEOUT_S = 300.0
_WATCH_S = 0.5
_FAILURES = (HeadwayError, RequestError)
_OUTCOMES: dict[type[Exception], str] = {
    NotEnoughMemory: "refused",
    UnsafeConfig: "refused",
    CalledOff: "called off",
}
_log = logging.getLogger(__name__)


class Busy(HeadwayError):
    pass


@dataclass
class Rollout:
    model: str
    name: str
    say: Callable[[str], None]
    progress: str = ""
    changed: str = ""  # its settings, in words
    # Set, with the reason, to have it rolled back.
    called_off: str = ""
    touched: list[Replica] = field(default_factory=list)
    result: Entry | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def report(self, line: str) -> None:
        self.progress = line
        self.say(line)


class Rollouts:
    def __init__(
        self,
        fleet: Fleet,
        catalog: Catalog,
        sharing: Sharing | None,
        canary: Canary,
        history: History,
        reloaded: Callable[[str], Awaitable[None]],
        on_disk: Callable[[str], str],
    ) -> None:
        """`on_disk` fingerprints what a restart would load for a model, were it not for the history."""
        self.history = history
        self.current: Rollout | None = None
        self._fleet, self._catalog, self._sharing, self._canary = fleet, catalog, sharing, canary
        self._reloaded, self._on_disk = reloaded, on_disk
        self._reconciler = Reconciler(fleet, catalog.only)
        self._loading = asyncio.Lock()

    async def apply(
        self, model: str, release: Release, probation_s: float | None, say: Callable[[str], None]
    ) -> Entry:
        async with self._alone(Rollout(model, release.name, say)) as rollout:
            replicas = self._serving(model)
            earlier = known = self.history.releases(model)
            names = [*dict.fromkeys([*release.configs, *(earlier[-1].configs if earlier else ())])]
            names.sort(key=lambda name: name == model)
            before = await releases.as_loaded(replicas[0], "as it was loaded", names)
            if earlier and earlier[-1].identity == before.identity:
                *earlier, active = earlier
                # Without an identity, it may have been loaded by hand since.
                if active.identity:
                    before = Release(active.name, {**before.configs, **active.configs}, active.identity)
            earlier = [*earlier, before]
            rollout.changed = releases.changed_settings(before, release)
            # First, so that a gateway that dies from here on puts this back when it starts.
            await self._set_releases(model, earlier)
            try:
                release, has_held, verdict = await self._try(rollout, release, replicas[0], probation_s)
                for replica in replicas[1:] if has_held else ():
                    if replica.is_up:
                        await self._load(rollout, replica, release)
                if has_held:
                    await self._set_releases(model, [*earlier, release])
                outcome = "kept" if has_held else "rolled back"
            except _FAILURES as error:
                outcome, verdict = _OUTCOMES.get(type(error), "failed"), str(error)
            if outcome == "kept":
                self.history.recommended.pop(model, None)
            else:
                verdict += (troubles := await self._put_back(rollout, before))
                is_undone = not troubles and set(rollout.touched) <= set(self._fleet.up)
                # A restart would pick up a version that was turned down, were the earlier one not pinned.
                if is_undone and not releases.has_other_versions(release, before):
                    await self._tidy_releases(model, known)
            return await self._finish(rollout, "apply", outcome, verdict)

    async def roll_back(self, model: str, say: Callable[[str], None]) -> Entry:
        """Calls off an apply that is under way, or else goes back one release, with no probation."""
        if (current := self.current) and current.model == model:
            current.called_off = "a rollback was asked for"
            await current.ended.wait()
            # Past its probation, it is kept all the same, and is then undone like any other.
            if current.result and current.result.outcome != "kept":
                return current.result
        async with self._alone(rollout := Rollout(model, "", say)):
            if len(known := self.history.releases(model)) < 2:
                raise HeadwayError(f"'{model}' has no earlier config to go back to")
            rollout.name, rollout.changed = known[-2].name, releases.changed_settings(known[-1], known[-2])
            # Finds a full disk before anything is touched.
            await self._set_releases(model, known)
            try:
                for replica in self._serving(model):
                    await self._load_unless_lost(rollout, replica, known[-2])
                await self._set_releases(model, known[:-1])
            except _FAILURES as error:
                reason = str(error) + await self._put_back(rollout, known[-1])
                return await self._finish(rollout, "rollback", "failed", reason)
            return await self._finish(
                rollout, "rollback", "restored", f"asked for, in place of {known[-1].name}"
            )

    async def drain(self) -> None:
        if current := self.current:
            current.called_off = "the gateway was shutting down"
            await current.ended.wait()

    async def keep_in_force(self) -> None:
        """Gives the active config to each replica that starts or comes back without it."""
        while True:
            await self._exchange()
            if not self.current and (due := await self._reconciler.due(self.history.active)):
                await self._restore(due)
            await asyncio.sleep(_WATCH_S)

    async def _try(
        self, rollout: Rollout, release: Release, first: Replica, probation_s: float | None
    ) -> tuple[Release, bool, str]:
        began_at = time.monotonic()
        require_checkable(first, release.parsed(), self._catalog.repository)
        first.on_probation.add(rollout.model)
        await self._load(rollout, first, release)
        release = await releases.with_versions_of(first, release)
        await self._reloaded(rollout.model)
        probation_s = probation_s or self._canary.default_s
        rollout.report(f"on probation on {first.name} for {probation_s:g}s")
        verdict = await self._canary.judge(
            rollout.model, first, began_at, probation_s, lambda: rollout.called_off
        )
        return release, *verdict

    async def _load(self, rollout: Rollout, replica: Replica, release: Release) -> None:
        await asyncio.to_thread(require_files, release.parsed(), self._catalog.repository)
        rollout.report(await require_memory(replica, release.parsed(), self._catalog.repository))
        rollout.report(f"loading {release.name} on {replica.name}")
        rollout.touched.append(replica)
        await releases.load(replica, release, LOAD_TIMEOUT_S)

    async def _load_unless_lost(self, rollout: Rollout, replica: Replica, release: Release) -> None:
        """A replica that is lost gets it when it is back."""
        try:
            if replica.is_up:
                await self._load(rollout, replica, release)
        except _FAILURES:
            if await _answers(replica):
                raise

    async def _put_back(self, rollout: Rollout, release: Release) -> str:
        """Says what went wrong, if anything did. A replica that is away gets it when it is back."""
        troubles = ""
        for replica in rollout.touched:
            if replica.is_up and replica in self._fleet.replicas:
                rollout.report(f"going back to {release.name} on {replica.name}")
                try:
                    await releases.load(replica, release, LOAD_TIMEOUT_S)
                except HeadwayError as error:
                    troubles += f"; and in going back, {error}"
        return troubles

    async def _finish(self, rollout: Rollout, kind: Kind, outcome: str, reason: str) -> Entry:
        for replica in self._fleet.replicas:
            replica.on_probation.discard(rollout.model)
        await self._reloaded(rollout.model)
        entry = rollout.result = self.history.record(
            Entry(rollout.model, kind, outcome, rollout.name, reason, changed=rollout.changed)
        )
        # Again, so that other gateways get the entry.
        await self._tidy_releases(rollout.model, self.history.releases(rollout.model))
        return entry

    @contextlib.asynccontextmanager
    async def _alone(self, rollout: Rollout) -> AsyncIterator[Rollout]:
        if self.current:
            raise Busy(f"a rollout of '{self.current.model}' is under way: wait for it, or roll it back")
        self.current = rollout
        try:
            async with self._locked() as is_ours:
                if not is_ours:
                    raise Busy("another gateway has a rollout under way: wait for it, or roll it back there")
                yield rollout
        finally:
            for replica in self._fleet.replicas:
                replica.on_probation.discard(rollout.model)
            self.current = None
            rollout.ended.set()

    def _serving(self, model: str) -> list[Replica]:
        """A replica that is reserved for someone is tried last."""
        replicas = [replica for replica in self._fleet.up if replica.is_triton and model in replica.models]
        if not replicas:
            raise HeadwayError(f"no replica is serving '{model}' from Triton")
        return sorted(replicas, key=lambda replica: replica.pool)

    async def _restore(self, due: list[tuple[Replica, str]]) -> None:
        async with self._locked() as is_ours:
            if not is_ours:
                return
            await self._catalog.refresh()
            for replica, model in due:
                release, info = self.history.active.get(model), replica.models.get(model)
                if release:
                    self._reconciler.settle(replica, model, release)
                if not release or (info and releases.is_loaded(info, release)):
                    continue
                if self.history.drop_if_superseded(model, self._on_disk(model)):
                    continue
                try:
                    await asyncio.to_thread(require_files, release.parsed(), self._catalog.repository)
                    await releases.load(replica, release, LOAD_TIMEOUT_S)
                    outcome, reason = "restored", f"{replica.name} came without it"
                except HeadwayError as error:
                    outcome, reason = "failed", str(error)
                await self._reloaded(model)
                self.history.record(Entry(model, "restore", outcome, release.name, reason))

    async def _set_releases(self, model: str, known: list[Release]) -> None:
        await asyncio.to_thread(lambda: self.history.set_releases(model, known, self._on_disk(model)))
        await self._exchange()

    async def _tidy_releases(self, model: str, known: list[Release]) -> None:
        """For where what is stored already says what is live."""
        with contextlib.suppress(HeadwayError):
            await self._set_releases(model, known)

    async def _exchange(self) -> None:
        if self._sharing and (
            newer := await self._sharing.exchange("history", self.history.revision, self.history.dump)
        ):
            try:
                self.history.merge(newer)
            except ValueError:
                _log.debug("the history in Redis cannot be read")

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[bool]:
        """Says whether this gateway is the one that may load models."""
        async with (
            self._loading,
            self._sharing.locked("rollout") if self._sharing else contextlib.nullcontext(True) as is_ours,
        ):
            # Another gateway may have just ended a rollout.
            await self._exchange()
            yield is_ours


async def _answers(replica: Replica) -> bool:
    with contextlib.suppress(*_FAILURES):
        return await replica.upstream.is_live()
    return False
