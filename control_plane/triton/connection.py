"""Talks to a Triton server, whoever started it, at `HOST:PORT` or `grpcs://HOST:PORT`."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import grpc
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from control_plane.errors import BadInput, HeadwayError, brief
from control_plane.spec.units import format_duration
from control_plane.triton.configs import ModelConfig, config_json

# They are variables so that the processes that Headway starts have them too.
TLS_VARIABLES = ("HEADWAY_TRITON_CA", "HEADWAY_TRITON_KEY", "HEADWAY_TRITON_CERT")
_WRITTEN = re.compile(r"(grpcs://)?(?:([\w.-]+)@)?(\[[0-9a-fA-F:]+\]|[\w.-]+):(\d{1,5})")
_OPTIONS: list[tuple[str, object]] = [
    # Some proxy settings would send even loopback calls away.
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 1000),
    ("grpc.max_reconnect_backoff_ms", 500),
]


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool = False
    certified_name: str = ""  # where the certificate is not for `host`

    @classmethod
    def parse(cls, written: str) -> Self:
        if not (match := _WRITTEN.fullmatch(written)) or not 0 < int(match[4]) < 65536:
            raise BadInput(f"{brief(written)} should be a gRPC address such as localhost:8001")
        return cls(match[3].strip("[]"), int(match[4]), bool(match[1]), match[2] or "")

    @property
    def target(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def options(self) -> list[tuple[str, object]]:
        named = [("grpc.ssl_target_name_override", self.certified_name)] if self.certified_name else []
        return [*_OPTIONS, *named]

    def credentials(self, variables: tuple[str, ...] = TLS_VARIABLES) -> Any:
        return grpc.ssl_channel_credentials(*map(_pem, variables)) if self.tls else None

    def channel(self, api: Any = grpc.aio, variables: tuple[str, ...] = TLS_VARIABLES) -> Any:
        """`api` is `grpc` or `grpc.aio`."""
        if self.tls:
            return api.secure_channel(self.target, self.credentials(variables), self.options)
        return api.insecure_channel(self.target, self.options)

    def __str__(self) -> str:
        name = f"{self.certified_name}@" if self.certified_name else ""
        return f"grpcs://{name}{self.target}" if self.tls else self.target


def _pem(variable: str) -> bytes | None:
    if not (path := os.environ.get(variable)):
        return None
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise BadInput(f"{variable}: cannot read {brief(path, 200)}: {error.strerror}") from None


LOAD_TIMEOUT_S = 300.0
CONTROL_TIMEOUT_S = 10


class LoadFailed(HeadwayError):
    """Triton refused the model or its config, and is itself unharmed."""


class Triton:
    def __init__(self, grpc_address: str) -> None:
        self.grpc_address = grpc_address

    def connect(self) -> Any:
        """Returns the client, which closes as a context manager."""
        address = Address.parse(self.grpc_address)
        self.client = tritonclient.grpc.InferenceServerClient(
            address.target, creds=address.credentials(), channel_args=address.options
        )
        return self.client

    @property
    def version(self) -> str:
        return str(self._ask(self.client.get_server_metadata).version)

    @property
    def healthy(self) -> bool:
        try:
            return bool(self.client.is_server_live(client_timeout=CONTROL_TIMEOUT_S))
        except InferenceServerException:
            return False

    def models(self) -> dict[str, bool]:
        """Whether each model of its repository is loaded."""
        index = self._ask(self.client.get_model_repository_index).models
        ready = {entry.name for entry in index if entry.state == "READY"}
        return {entry.name: entry.name in ready for entry in index}

    def config(self, model: str) -> ModelConfig:
        """As Triton has completed it."""
        return self._ask(self.client.get_model_config, model).config

    def versions(self, model: str) -> list[str]:
        return list(self._ask(self.client.get_model_metadata, model).versions)

    def statistics(self, model: str = "") -> list[Any]:
        """One for each version."""
        return list(self._ask(self.client.get_inference_statistics, model).model_stats)

    def load(self, model: str, config: ModelConfig | None = None, timeout_s: float = LOAD_TIMEOUT_S) -> None:
        try:
            self.client.load_model(model, config=config and config_json(config), client_timeout=timeout_s)
        except InferenceServerException as error:
            if "DEADLINE" in str(error.status()):
                last = f"; Triton's last words: {words}" if (words := self.last_words()) else ""
                raise HeadwayError(
                    f"the model '{model}' did not load within {format_duration(timeout_s)}{last}"
                ) from None
            if "explicit model load" in error.message():
                raise BadInput(
                    f"the Triton at {self.grpc_address} cannot be given a config: "
                    "start it with --model-control-mode=explicit"
                ) from None
            self.require_running(wait_s=1 if "UNAVAILABLE" in str(error.status()) else 0)
            raise LoadFailed(f"the model '{model}' failed to load: {model_error(error.message())}") from None

    def unload(self, model: str) -> None:
        """Returns once its memory is free. Triton 2.51 may never let go of a model after a cancelled call."""
        self.client.unload_model(model)
        deadline = time.monotonic() + LOAD_TIMEOUT_S
        while time.monotonic() < deadline:
            index = self.client.get_model_repository_index().models
            if not any(entry.name == model and entry.state in ("READY", "UNLOADING") for entry in index):
                return
            time.sleep(0.05)
        raise HeadwayError(f"the model '{model}' did not unload within {LOAD_TIMEOUT_S}s")

    def require_running(self, wait_s: float = 0) -> None:
        if not self.healthy:
            raise HeadwayError(f"the Triton at {self.grpc_address} does not answer")

    def last_words(self) -> str:
        """Of its log, where that can be read."""
        return ""

    def _ask(self, method: Any, *arguments: str) -> Any:
        try:
            return method(*arguments, client_timeout=CONTROL_TIMEOUT_S)
        except InferenceServerException as error:
            if re.search("UNAVAILABLE|DEADLINE", str(error.status())) and not self.healthy:
                self.require_running()
            raise HeadwayError(f"the Triton at {self.grpc_address} said: {error.message()[:300]}") from None


def model_error(message: str) -> str:
    """A model's own error, without Triton's preamble or the stack that follows it."""
    cause = re.sub(r"^.*? state: (Internal: )?", "", message.partition("\n\nAt:")[0], count=1)
    return " ".join(cause.split()).rstrip(";")[:600]
