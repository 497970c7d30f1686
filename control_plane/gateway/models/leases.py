"""Keeps a gateway's leases on the in-flight limits that it shares with other workers and gateways."""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pydantic import TypeAdapter, ValidationError

from control_plane.gateway.upstreams.replica import Replica
from control_plane.scheduling.admission.leases import Claim, Lease
from control_plane.scheduling.admission.queue import AdmissionQueue

# An unused lease is given up after this long, so an idle gateway posts nothing.
_KEPT_S = 5.0
# With many models and replicas, claims are posted more rarely, so that they take no more of the time.
_MAX_SHARE_OF_TIME = 0.05
# A holder's name, and its claim on each limit.
_POST = TypeAdapter(tuple[str, dict[str, Claim]])


class Board(NamedTuple):
    # Replaces this gateway's post, and in the same step returns the others'. None while it is away.
    post: Callable[[bytes], Awaitable[list[bytes] | None]]
    interval_s: float


class Waiter(Protocol):
    admission: AdmissionQueue

    def dispatch(self) -> None: ...


@dataclass
class _Held:
    lease: Lease
    name: str
    used_at: float = 0.0
    waiters: set[Waiter] = field(default_factory=set)


class Leases:
    def __init__(self, boards: Sequence[Board]) -> None:
        """The first board that answers is used. With none, the gateway has each limit to itself."""
        self._boards, self._holder = boards, secrets.token_hex(6)
        self._held: dict[tuple[Replica, str, int | None], _Held] = {}
        self._has_new = asyncio.Event()

    def of(self, replica: Replica, model: str, priority: int, waiter: Waiter, now: float) -> Lease:
        # Where a class need not wait for less urgent work, each has the limit to itself.
        level = priority if waiter.admission.capacity.preempts else None
        if not (held := self._held.get((replica, model, level))):
            name = f"{_known_as(replica)} {model} {level}"
            held = self._held[replica, model, level] = _Held(Lease(self._holder), name)
            self._has_new.set()
        held.used_at = now
        held.waiters.add(waiter)
        return held.lease

    async def keep_current(self) -> None:
        while True:
            await self._has_new.wait()
            began_at = time.thread_time()
            held, post = self._claim(time.monotonic())
            spent_s = time.thread_time() - began_at
            if not held:
                self._has_new.clear()
            posts, interval_s = await self._post(post)
            self._read(held, posts)
            # Reading takes about as long as claiming.
            await asyncio.sleep(max(interval_s, 2 * spent_s / _MAX_SHARE_OF_TIME))

    def _claim(self, now: float) -> tuple[list[tuple[_Held, int]], bytes]:
        claims, kept = {}, []
        for (replica, model, level), held in list(self._held.items()):
            backlog = [
                demand
                for waiter in held.waiters
                for demand in waiter.admission.backlog()
                if level in (None, demand.priority)
            ]
            if not held.lease.rows and now - held.used_at > _KEPT_S:
                del self._held[replica, model, level]
                for waiter in held.waiters:
                    waiter.admission.share_with(0)
                continue
            limit_rows = replica.loads[model].limit_rows
            claims[held.name] = held.lease.claim(limit_rows, backlog)
            kept.append((held, limit_rows))
        return kept, _POST.dump_json((self._holder, claims))

    async def _post(self, post: bytes) -> tuple[list[bytes], float]:
        for board in self._boards:
            if (posts := await board.post(post)) is not None:
                return posts, board.interval_s
        return [], self._boards[0].interval_s

    def _read(self, kept: list[tuple[_Held, int]], posts: list[bytes]) -> None:
        others: dict[str, dict[str, Claim]] = {}
        for post in posts:
            with contextlib.suppress(ValidationError):
                holder, claims = _POST.validate_json(post)
                others[holder] = claims
        rows_elsewhere = Counter[Waiter]()
        for held, limit_rows in kept:
            claims = {holder: own[held.name] for holder, own in others.items() if held.name in own}
            held.lease.read(limit_rows, claims)
            for waiter in held.waiters:
                rows_elsewhere[waiter] += held.lease.rows_elsewhere
        for waiter, rows in rows_elsewhere.items():
            waiter.admission.share_with(rows)
            if waiter.admission.queued:
                waiter.dispatch()


def _known_as(replica: Replica) -> str:
    """To other gateways, which may be on other machines."""
    host = replica.address.host
    is_here = host == "localhost" or ipaddress.ip_address(host).is_loopback
    return f"{socket.gethostname()}:{replica.address.port}" if is_here else replica.name
