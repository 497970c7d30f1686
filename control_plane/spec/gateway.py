"""The gateway's settings file."""

import hashlib
import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from control_plane.errors import BadInput, brief, parse_option, suggest
from control_plane.files import user_path
from control_plane.spec.documents import Settings, not_a_flag, one_or_many, read_mapping
from control_plane.spec.sla import PRESETS, Duration, Name, Names, Sla, load_sla
from control_plane.spec.units import parse_size_bytes


def _secret(written: object) -> str:
    """No message here may quote the key."""
    if not isinstance(written, str):
        raise ValueError("should be env:NAME, sha256:HEX or the key itself, in quotes")
    key = written.strip()
    if key.startswith("env:"):
        variable = key.removeprefix("env:").strip()
        if not (key := os.environ.get(variable, "").strip()):
            raise ValueError(f"the environment variable {brief(variable)} is not set: export it")
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key must be ASCII without spaces, so that it can be sent in a header")
    return key


def _digest(written: object) -> bytes:
    key = _secret(written)
    if not key.lower().startswith("sha256:"):
        return hashlib.sha256(key.encode()).digest()
    if not re.fullmatch(r"[0-9a-fA-F]{64}", key[7:]):
        raise ValueError("sha256: must be followed by the 64 hexadecimal digits of the key's hash")
    return bytes.fromhex(key[7:])


def _size(written: object) -> int:
    if isinstance(written, int | float) or str(written).strip().isdecimal():
        raise ValueError(f"{brief(written)} needs a unit: write it like 256MB")
    return parse_size_bytes(written)


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise ValueError("should be a URL without a password, such as https://example.com/v1")
    return url.rstrip("/")


def api_url(written: str) -> str:
    """Of an OpenAI-compatible server. Without a path, it means /v1."""
    parts = urlsplit(url := _http_url(written.strip()))
    try:
        is_plain = parts.port != 0 and not (parts.query or parts.fragment) and url.isascii()
    except ValueError:
        is_plain = False
    if not (
        is_plain
        and re.fullmatch(r"[\w.:-]+", parts.hostname or "")
        and re.fullmatch(r"[\w./%~-]*", parts.path)
    ):
        raise ValueError("should be a URL such as http://10.0.0.5:8000/v1")
    return url if parts.path else f"{url}/v1"


def _redis_url(written: object) -> str:
    """No message here may quote it, since it may hold a password."""
    try:
        parts = urlsplit(url := _secret(written) if isinstance(written, str) else "")
        if (
            parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
        ) or parts.scheme == "unix":
            return url
    except ValueError as error:
        if "environment variable" in str(error):
            raise
    raise ValueError("should be a URL such as redis://127.0.0.1:6379, or env:NAME")


def _switch(written: object) -> object:
    """`feedback: off` and `feedback: on`."""
    return {"enabled": written is not False} if written is None or isinstance(written, bool) else written


def _replica(written: str) -> str:
    if written.startswith(("http://", "https://")):
        parts = urlsplit(api_url(written))
        port = "" if parts.port else ":443" if parts.scheme == "https" else ":80"
        return parts.netloc.lower() + port + parts.path.removesuffix("/v1")
    if not re.fullmatch(r"\S+:\d{1,5}", written):
        raise ValueError(f"{brief(written)} should be an address such as 10.0.0.5:8001")
    return written.removeprefix("grpcs://").rpartition("@")[2]


def _section(written: object) -> object:
    """`cache:` with nothing under it, and `cache: true`, ask for the defaults."""
    return {} if written is None or written is True else None if written is False else written


def _any_number(written: object) -> object:
    return one_or_many(written or [])


def _named(written: object) -> object:
    if written is None:
        return {}
    return {str(name): value for name, value in written.items()} if isinstance(written, dict) else written


KeyDigest = Annotated[bytes, BeforeValidator(_digest)]
Positive = Annotated[int, BeforeValidator(not_a_flag), Field(ge=1, le=10**15)]
Size = Annotated[int, BeforeValidator(_size), Field(ge=1)]
Price = Annotated[float, BeforeValidator(not_a_flag), Field(ge=0)]
ModelName = Annotated[str, Field(pattern=r"^[ -~]{1,200}$")]
Url = Annotated[str, AfterValidator(_http_url)]


class TenantSettings(Settings):
    key: KeyDigest
    slas: Names | None = None
    weight: Annotated[float, BeforeValidator(not_a_flag), Field(ge=1e-3, le=1e6)] = 1.0
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    max_concurrent: Positive | None = None


class CacheSettings(Settings):
    ttl: Duration = 300.0
    max_size: Size = 256_000_000


class Fallback(Settings):
    """A model in Triton, or at an OpenAI-compatible URL."""

    model: ModelName
    url: Url | None = None
    key: Annotated[SecretStr, BeforeValidator(_secret)] | None = None
    cost: Price | None = None


class UpstreamSettings(Settings):
    """An OpenAI-compatible server that is a replica."""

    url: Annotated[str, AfterValidator(api_url)]
    key: Annotated[SecretStr, BeforeValidator(_secret)] | None = None


def upstream_at(url: str, key: str | None) -> UpstreamSettings:
    """As it is given on the command line."""
    checked = SecretStr(parse_option("--key-variable", _secret, key)) if key else None
    return UpstreamSettings.model_construct(url=parse_option("--url", api_url, url), key=checked)


class ModelSettings(Settings):
    aliases: Annotated[
        tuple[ModelName, ...],
        BeforeValidator(_any_number),
        Field(max_length=64),
    ] = ()
    fallback: Annotated[
        tuple[Annotated[Fallback, BeforeValidator(lambda f: {"model": f} if isinstance(f, str) else f)], ...],
        BeforeValidator(one_or_many),
        Field(max_length=8),
    ] = ()
    route: Literal["preference", "cost"] = "preference"
    cost: Price | None = None
    tokenizer: str | None = None
    cache: bool = True
    max_in_flight: Positive | None = None
    shares_device: bool = True
    merge_requests: bool | None = None  # by default, where it is known to be safe


class Limits(Settings):
    max_body: Annotated[Size, Field(le=2_000_000_000)] = 64 * 2**20
    queue_requests: Positive = 20_000
    queue_size: Size = 256_000_000
    upload_timeout: Duration = 10.0
    drain_timeout: Duration = 30.0
    hang_timeout: Duration = 30.0
    probation: Duration = 20.0


class BatchSettings(Settings):
    storage: Size = 10_000_000_000  # for each tenant
    keep: Duration = 30 * 86_400.0


class FeedbackSettings(Settings):
    enabled: bool = True
    replan_after: Duration = 300.0
    apply: bool = False


class Reservation(Settings):
    replicas: Annotated[
        tuple[Annotated[str, AfterValidator(_replica)], ...],
        BeforeValidator(one_or_many),
        Field(min_length=1),
    ]
    slas: Names | None = None
    tenants: Names | None = None

    @model_validator(mode="after")
    def _is_for_someone(self) -> Self:
        if not (self.slas or self.tenants):
            raise ValueError("should say for whom it is: add slas or tenants")
        return self

    def covers(self, tenant: str, sla: str) -> bool:
        is_its_class = not self.slas or sla.lower() in map(str.lower, self.slas)
        return is_its_class and (not self.tenants or tenant in self.tenants)


class Tracing(Settings):
    endpoint: Url


class GatewayFile(Settings):
    # Left out, there is none. Left empty, it is an error, not an open door.
    admin_key: Annotated[bytes | None, BeforeValidator(_digest)] = None
    tenants: Annotated[dict[Name, TenantSettings], BeforeValidator(_named)] = Field(default_factory=dict)
    cache: Annotated[CacheSettings | None, BeforeValidator(_section)] = None
    slas: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] = ()
    models: Annotated[dict[str, ModelSettings], BeforeValidator(_named)] = Field(default_factory=dict)
    upstreams: Annotated[
        tuple[
            Annotated[UpstreamSettings, BeforeValidator(lambda u: {"url": u} if isinstance(u, str) else u)],
            ...,
        ],
        BeforeValidator(_any_number),
        Field(max_length=256),
    ] = ()
    limits: Limits = Limits()
    batches: Annotated[BatchSettings, BeforeValidator(lambda written: written or {})] = BatchSettings()
    # The metrics name every tenant. With "metrics_port", they are open there, and the admin's elsewhere.
    metrics_access: Literal["anyone", "metrics_port", "admin"] = "anyone"
    tracing: Tracing | None = None
    record_trace: Annotated[str, Field(pattern=r"^[^\x00]+$")] | None = None
    redis: Annotated[SecretStr, BeforeValidator(_redis_url)] | None = None
    price_per_hour: Annotated[Price, Field(le=1e6)] | None = None
    feedback: Annotated[FeedbackSettings, BeforeValidator(_switch)] = FeedbackSettings()
    reserved: Annotated[
        tuple[Reservation, ...],
        BeforeValidator(_any_number),
        Field(max_length=32),
    ] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        uses = Counter([self.admin_key, *(tenant.key for tenant in self.tenants.values())])
        for name, tenant in self.tenants.items():
            if uses[tenant.key] > 1:
                raise ValueError(f"tenants.{name}.key: is also another's key; give each its own")
        for index, reservation in enumerate(self.reserved):
            if unknown := set(reservation.tenants or ()) - self.tenants.keys():
                fix = suggest(min(unknown), self.tenants)
                raise ValueError(f"reserved.{index}.tenants: unknown tenant {brief(min(unknown))}: {fix}")
        for name, model in self.models.items():
            for alias in model.aliases:
                if alias in self.models or self.aliases[alias] != name:
                    raise ValueError(f"models.{name}.aliases: {brief(alias)} already names a model")
            if model.route == "cost" and None in [cost for _, cost in self.candidates(name)]:
                raise ValueError(f"models.{name}: 'route: cost' needs a cost on it and on each fallback")
        return self

    @cached_property
    def aliases(self) -> dict[str, str]:
        return {alias: name for name, model in self.models.items() for alias in model.aliases}

    def model_named(self, name: str) -> str:
        return self.aliases.get(name, name)

    def model(self, name: str) -> ModelSettings:
        return self.models.get(name, _DEFAULT_MODEL)

    def candidates(self, name: str) -> list[tuple[Fallback, float | None]]:
        """The model and its fallbacks, each with its cost, in order of preference."""
        listed = [Fallback.model_construct(model=name), *self.model(name).fallback]
        return [
            (entry, self.model(entry.model).cost if entry.cost is None and not entry.url else entry.cost)
            for entry in listed
        ]


_DEFAULT_MODEL = ModelSettings()


@dataclass(frozen=True)
class GatewayConfig:
    file: GatewayFile
    classes: dict[str, Sla]  # by lower-case name
    default_class: Sla
    folder: Path  # which the file's paths are relative to

    @property
    def trace_path(self) -> Path | None:
        return self.folder / user_path(self.file.record_trace) if self.file.record_trace else None


def load_gateway(path: Path | None, served: list[Sla]) -> GatewayConfig:
    """The first of `served` is the default class."""
    file = GatewayFile.from_mapping(read_mapping(path), path) if path else GatewayFile()
    folder = path.resolve().parent if path else Path.cwd()
    extra = [load_sla(sla if sla.lower() in PRESETS else folder / user_path(sla)) for sla in file.slas]
    # A preset named on the command line must not undo a file's class of that name.
    named = [sla for sla in served if sla not in PRESETS.values()]
    classes = {sla.name.lower(): sla for sla in (*PRESETS.values(), *extra, *named)}
    users = {f"tenants.{name}": tenant.slas for name, tenant in file.tenants.items()}
    users |= {f"reserved.{index}": share.slas for index, share in enumerate(file.reserved)}
    for key, slas in users.items():
        for sla in slas or ():
            if sla.lower() not in classes:
                raise BadInput(f"{path}: {key}.slas: unknown class {brief(sla)}: {suggest(sla, classes)}")
    return GatewayConfig(file, classes, classes[served[0].name.lower() if served else "chat"], folder)
