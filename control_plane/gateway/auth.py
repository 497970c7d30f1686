"""Who is calling, in which class, and by when they need an answer."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from control_plane.errors import brief, suggest
from control_plane.gateway.errors import Forbidden, Invalid, Unauthenticated
from control_plane.scheduling.admission.quota import Quota
from control_plane.spec.gateway import GatewayConfig
from control_plane.spec.sla import Sla

OPEN_TENANT = "default"
# No tenant in a settings file can have this name.
ADMIN_TENANT = "(admin)"
MAX_TIMEOUT_MS = 86_400_000
Headers = Mapping[str, str]


@dataclass(frozen=True)
class Tenant:
    name: str
    weight: float
    classes: tuple[Sla, ...]
    quota: Quota
    is_admin: bool = False

    @cached_property
    def class_names(self) -> frozenset[str]:
        return frozenset(sla.name for sla in self.classes)


@dataclass(slots=True)
class Arrival:
    """What a front end knows of a request, beside its content."""

    tenant: Tenant
    headers: Headers
    at: float
    timeout_s: float | None = None
    # For a line of a batch, the class that the gateway has put it in.
    batch_class: Sla | None = None


@dataclass(slots=True)
class Caller:
    tenant: Tenant
    sla: Sla
    arrived_at: float
    deadline_at: float
    headers: Headers
    # It only fills spare capacity, so it is no demand to plan or scale for.
    is_batch: bool = False

    @property
    def skips_cache(self) -> bool:
        directives = self.headers.get("cache-control", "").lower()
        return "no-cache" in directives or "no-store" in directives


def own_quota(tenant: str) -> Quota:
    return Quota(None, None, None)


class Authenticator:
    def __init__(
        self,
        config: GatewayConfig,
        earlier: "Authenticator | None" = None,
        new_quota: Callable[[str], Quota] = own_quota,
    ) -> None:
        file = config.file
        quotas = {tenant.name: tenant.quota for tenant in earlier._by_digest.values()} if earlier else {}
        self._config = config
        every = tuple(config.classes.values())
        self._by_digest: dict[bytes, Tenant] = {}
        for name, written in file.tenants.items():
            classes = tuple(config.classes[sla.lower()] for sla in written.slas) if written.slas else every
            quota = quotas.get(name) or new_quota(name)
            quota.set_limits(written.requests_per_minute, written.tokens_per_minute, written.max_concurrent)
            self._by_digest[written.key] = Tenant(name, written.weight, classes, quota)
        if file.admin_key:
            admin = Tenant(ADMIN_TENANT, 1, every, Quota(None, None, None), is_admin=True)
            self._by_digest[file.admin_key] = admin
        self._open = None
        if not file.tenants:
            self._open = Tenant(OPEN_TENANT, 1, every, Quota(None, None, None), is_admin=not file.admin_key)

    def tenant(self, headers: Headers) -> Tenant:
        if self._by_digest:
            scheme, _, key = headers.get("authorization", "").strip().partition(" ")
            # Only hashes are looked up, so timing says nothing of a key.
            digest = hashlib.sha256(key.strip().encode()).digest()
            if (tenant := self._by_digest.get(digest)) and scheme.lower() == "bearer":
                return tenant
        if self._open:
            return self._open
        problem = "the key is not valid" if "authorization" in headers else "a key is needed"
        raise Unauthenticated(f"{problem}: send 'authorization: Bearer KEY'")

    def named(self, name: str) -> Tenant | None:
        return next(
            (one for one in (*self._by_digest.values(), self._open) if one and one.name == name), None
        )

    def require_admin(self, tenant: Tenant, action: str) -> None:
        if not tenant.is_admin:
            error = Unauthenticated if tenant is self._open else Forbidden
            raise error(f"{action} needs the admin key")

    def caller(self, arrival: Arrival, priority: object) -> Caller:
        """`priority` is what the protocol's own field asked for, or 0."""
        if type(priority) is not int or priority < 0:
            raise Invalid(f"the priority parameter must be a whole number, not {brief(priority)}")
        tenant, headers, now, timeout_s = arrival.tenant, arrival.headers, arrival.at, arrival.timeout_s
        if arrival.batch_class:
            return Caller(tenant, arrival.batch_class, now, math.inf, headers, is_batch=True)
        deadline_at = math.inf if timeout_s is None else now + timeout_s
        if (written := headers.get("x-headway-timeout-ms")) is not None:
            deadline_at = min(deadline_at, now + _timeout_ms(written) / 1e3)
        name, sla = headers.get("x-headway-sla"), self._config.default_class
        if name is not None or priority or sla.name not in tenant.class_names:
            sla = self._class(tenant, name, priority)
        return Caller(tenant, sla, now, deadline_at, headers)

    def _class(self, tenant: Tenant, name: str | None, priority: int) -> Sla:
        classes, default = self._config.classes, self._config.default_class
        if name is not None:
            if not (sla := classes.get(name.strip().lower())):
                raise Invalid(f"x-headway-sla: unknown class {brief(name)}: {suggest(name, classes)}")
        elif priority > 0:
            # The most urgent class that is no more urgent than was asked; else the least urgent.
            preferred = (default, *classes.values())
            sla = min(
                preferred,
                key=lambda sla: (
                    sla.priority < priority,
                    abs(sla.priority - priority),
                    not _allows(tenant, sla),
                ),
            )
        else:
            return default if _allows(tenant, default) else tenant.classes[0]
        if not _allows(tenant, sla):
            allowed = ", ".join(sla.name for sla in tenant.classes)
            raise Forbidden(f"the tenant '{tenant.name}' may not use the class '{sla.name}', only: {allowed}")
        return sla


def _allows(tenant: Tenant, sla: Sla) -> bool:
    return sla.name in tenant.class_names


def _timeout_ms(written: str) -> float:
    try:
        if 0 < (timeout_ms := float(written)) <= MAX_TIMEOUT_MS:
            return timeout_ms
    except ValueError:
        pass
    raise Invalid(
        f"x-headway-timeout-ms must be a number above 0 and at most {MAX_TIMEOUT_MS}, not {brief(written)}"
    )
