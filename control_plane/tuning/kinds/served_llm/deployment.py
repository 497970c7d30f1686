"""Starts an OpenAI-compatible server or finds it running, and puts a gateway in front of it."""

import hashlib
import json
import os
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

import control_plane
from control_plane.errors import BadInput, HeadwayError, brief, suggest
from control_plane.load.driver import Server
from control_plane.model_contract.vllm import ASKING_FOR_SCHEDULER, SCHEDULER_CLASS, scheduler_slots
from control_plane.processes import Child
from control_plane.spec.mix import Mix
from control_plane.spec.units import format_duration
from control_plane.triton.configs import copy_of, parameter, parse_config, set_parameters
from control_plane.triton.connection import LoadFailed
from control_plane.triton.server.host import reserve_port
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.served_llm.performance import ServerSettings
from control_plane.tuning.launch import SCHEDULER_FLAG, Flags
from control_plane.tuning.live.deployment import Deployment
from control_plane.tuning.live.trial_gateway import TrialGateway, UrlBackend
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.route import Route

BACKEND = "openai"
_ASK_TIMEOUT_S, _POLL_S = 30, 0.25
# A server takes a while to give its GPUs back, and the next must find them free.
_GRACE_S = 20


class ServedDeployment(Deployment):
    metrics_url = None

    def __init__(self, job: Job, progress: Callable[[str], None]) -> None:
        super().__init__(job)
        self._launch, self._progress = job.request.launch, progress
        self.url = job.request.url or ""
        own_key = self._launch and (self._launch.value("--api-key") or os.environ.get("VLLM_API_KEY"))
        self._key = job.request.key or own_key or ""
        self._running, self._max_in_flight = ExitStack(), 0
        self._child: Child | None = None
        self._flags: Flags | None = None
        self.starts = 0

    @property
    def triton_version(self) -> str:
        return ""

    @property
    def is_healthy(self) -> bool:
        """A busy server may be slow to answer, so only one that has gone counts as unwell."""
        return not self._child or self._child.poll() is None

    def inspect(self, model: str, timeout_s: float) -> Parts:
        """The record of a tune has the form of a Triton config, whatever the server."""
        config = parse_config("model_transaction_policy { decoupled: true }", model)
        config.backend = BACKEND
        # The command itself may hold a key.
        source = repr(self._launch or self.url).encode()
        set_parameters(config, server=hashlib.sha256(source).hexdigest()[:16])
        return Parts({model: config}, {model: config})

    def start(self, flags: Flags) -> None:
        """Unless it already runs with these."""
        if not self._launch or (flags == self._flags and self.is_healthy):
            return
        self.close()
        launch, timeout_s = self._launch.with_flags(flags), self.job.request.load_timeout_s
        self._progress(f"starting the server{' with ' * bool(flags)}{' '.join(map(' '.join, flags))}")
        port = reserve_port(self._running)
        self.url, self.starts = f"http://127.0.0.1:{port}/v1", self.starts + 1
        scratch = Path(tempfile.mkdtemp(prefix="headway-launch-"))
        environment = _with_scheduler(scratch) if launch.is_vllm else None
        self._child = self._running.enter_context(
            Child(launch.on_loopback(port), _GRACE_S, scratch, env=environment)
        )
        self._wait_for_server(self._child, timeout_s)
        if (SCHEDULER_FLAG, SCHEDULER_CLASS) in flags and not self.scheduler_slots():
            raise LoadFailed(f"vLLM does not use Headway's scheduler: {_line_with(self._child, 'Headway')}")
        self._flags = flags

    def card(self) -> dict[str, Any]:
        """What the server lists of the model."""
        try:
            cards = {card["id"]: card for card in self.ask("models")["data"]}
        except (LookupError, TypeError):
            raise HeadwayError(f"{self.url}/models is not a list of models") from None
        if (model := self.job.model) not in cards:
            raise BadInput(f"--model: the server has no model {brief(model, 200)}: {suggest(model, cards)}")
        return dict(cards[model])

    def scheduler_slots(self) -> int | None:
        if self.card().get("owned_by") != "vllm":
            return None
        return scheduler_slots(self.ask("completions", {"model": self.job.model, **ASKING_FOR_SCHEDULER}))

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """A route that begins with a slash lies beside /v1."""
        url = self.url.removesuffix("/v1") + route if route.startswith("/") else f"{self.url}/{route}"
        request = urllib.request.Request(
            url, json.dumps(body).encode() if body else None, {"content-type": "application/json"}
        )
        if self._key:
            request.add_unredirected_header("authorization", f"Bearer {self._key}")
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, timeout=_ASK_TIMEOUT_S
            ) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in (401, 403):
                raise BadInput(
                    f"{self.url} wants a key, or another: name its variable with --key-variable"
                ) from None
            raise HeadwayError(f"{url} answered with status {error.code}") from None
        except (OSError, ValueError, HTTPException) as error:
            raise HeadwayError(
                f"no OpenAI-compatible server answers at {self.url} ({type(error).__name__})"
            ) from None

    def deploy(self, configs: Configs, mix: Mix | None, timeout_s: float) -> None:
        settings = settings_in(configs, self.job.model)
        self._stop_gateway()
        self.start(settings.flags)
        self._max_in_flight = settings.max_in_flight
        self._start_gateway(mix)
        self._wait_for_gateway()

    def close(self) -> None:
        self._stop_gateway()
        self._child = self._flags = None
        self._running.close()

    def server(self, mix: Mix, route: Route | None = None) -> Server:
        url = f"http://{self.gateway.addresses['http']}/v1" if self.gateway else self.url
        return Server(url, self._silence_s(mix), lambda: self.is_healthy)

    def require_running(self) -> None:
        if self._child and self._child.poll() is not None:
            raise HeadwayError(f"the server {self._child.ending(_line_with(self._child, 'Error'))}")
        if self.gateway:
            self.gateway.require_running()

    def _start_gateway(self, mix: Mix | None) -> None:
        if mix:
            backend = UrlBackend(self.url, self._key, self.job.model, self._max_in_flight)
            self.gateway = TrialGateway(backend, mix, None, self._workers, self._front)

    def _wait_for_gateway(self) -> None:
        if self.gateway:
            self.gateway.wait_until_serving(self.job.model)

    def _wait_for_server(self, child: Child, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            if child.poll() is not None:
                raise LoadFailed(f"the server {child.ending(_line_with(child, 'Error'))}")
            try:
                self.card()
                # Some servers list a model while they are still loading it.
                self.ask("completions", {"model": self.job.model, "prompt": "a", "max_tokens": 1})
                return
            except BadInput:
                raise
            except HeadwayError as error:
                if str(error).endswith(("status 400", "status 404", "status 501")):
                    raise BadInput(f"only an LLM with /v1/completions can be tuned, but {error}") from None
                time.sleep(_POLL_S)
        raise LoadFailed(
            f"the server did not answer within {format_duration(timeout_s)}: raise --load-timeout. "
            f"Its last line: {child.last_line()}"
        )


def configs_of(parts: Parts, settings: ServerSettings) -> Configs:
    config = copy_of(parts.written[parts.model])
    set_parameters(config, flags=json.dumps(dict(settings.flags)), max_in_flight=settings.max_in_flight)
    return {parts.model: config}


def settings_in(configs: Configs, model: str) -> ServerSettings:
    with suppress(ValueError, AttributeError):
        flags = json.loads(parameter(configs[model], "flags") or "{}")
        limit = int(parameter(configs[model], "max_in_flight") or 0)
        return ServerSettings(tuple((flag, str(value)) for flag, value in flags.items()), max(limit, 0))
    raise BadInput(
        f"the tuned config of '{model}' is damaged: its flags must be JSON, and max_in_flight a number"
    )


def _with_scheduler(folder: Path) -> dict[str, str]:
    """vLLM's environment gets Headway's package, and none of those that are installed beside it."""
    (folder / "control_plane").symlink_to(Path(control_plane.__file__).parent)
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
    }


def _line_with(child: Child, word: str) -> str:
    """vLLM's last line only says that its engine did not come up. The cause stands earlier."""
    lines = [line.strip() for line in child.output().decode(errors="replace").splitlines() if word in line]
    causes = [line for line in lines if f"{word}:" in line and "See root cause above" not in line]
    return (causes or lines or [""])[-1][-400:]
