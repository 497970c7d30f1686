"""A Triton server that Headway starts, loads models into, and always stops."""

import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
from tritonclient.utils import InferenceServerException

from control_plane.errors import HeadwayError
from control_plane.keeper import clean_up
from control_plane.processes import Child
from control_plane.triton.configs import ModelConfig, copy_of
from control_plane.triton.connection import LOAD_TIMEOUT_S, LoadFailed, Triton
from control_plane.triton.layout import misplaced_config
from control_plane.triton.metrics import read_page
from control_plane.triton.repository import Repository
from control_plane.triton.server.host import local_address, reserve_port
from control_plane.triton.server.launch import prepare
from control_plane.triton.server.stubs import StubCounter

START_TIMEOUT_S = 120
_START_ATTEMPTS = 3
# After a stub has crashed, Triton ignores SIGTERM for half a minute.
_GRACE_S = 4
_FOLLOW_S = 0.5
# Without a GPU, Triton always complains of these.
_USUAL = re.compile("CUDA|NVML|pinned|DCGM")


@dataclass(frozen=True)
class Ports:
    host: str
    http: int
    grpc: int
    metrics: int

    @classmethod
    def reserve(cls, stack: ExitStack) -> "Ports":
        return cls("127.0.0.1", reserve_port(stack), reserve_port(stack), reserve_port(stack))

    def address(self, port: int) -> str:
        return local_address(self.host, port)


@dataclass(frozen=True)
class TritonTls:
    certificate: Path
    key: Path
    name: str  # that the certificate is for


class TritonServer(Triton):
    def __init__(
        self,
        repository: Path | None,
        *,
        binary: Path | None = None,
        config_name: str | None = None,
        ports: Ports | None = None,
        tls: TritonTls | None = None,
        echo: Callable[[str], None] | None = None,
    ) -> None:
        """Without `ports`, its addresses are known once it has started. `echo` is given its log's lines."""
        self._named_ports, self._tls, self._echo = ports, tls, echo
        self._repository = Repository(repository) if repository else None
        self._binary, self._config_name = binary, config_name
        self._stack = ExitStack()
        self._at_once, self._is_running = True, False
        # The configs that loaded models were given in place of their files.
        self._given: dict[str, ModelConfig] = {}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        for attempts_left in reversed(range(1 if self._named_ports else _START_ATTEMPTS)):
            try:
                self._start()
                return
            except HeadwayError as error:
                # These are the words of Triton's log, for a port that it could not bind.
                if not attempts_left or "already in use" not in str(error):
                    raise

    def _start(self) -> None:
        with ExitStack() as stack:
            self.ports = ports = self._named_ports or Ports.reserve(stack)
            scheme = f"grpcs://{self._tls.name}@" if self._tls else ""
            self.grpc_address = scheme + ports.address(ports.grpc)
            self.http_address = ports.address(ports.http)
            self.metrics_url = f"http://{ports.address(ports.metrics)}/metrics"
            scratch = Path(tempfile.mkdtemp(prefix="headway-triton-"))
            stack.callback(clean_up, scratch)
            command, environment = prepare(self._binary, scratch)
            self._child = child = Child([*command, *self._flags(scratch)], _GRACE_S, scratch, env=environment)
            stack.enter_context(child)
            if self._echo:
                stack.enter_context(following(child, self._echo))
            stack.callback(child.wait)
            stack.callback(lambda: child.kill() if self._at_once else child.terminate())
            stack.enter_context(self.connect())
            self._wait_until_live()
            self._stubs = StubCounter(child.program(), self.client)
            self._stack, self._is_running = stack.pop_all(), True

    def stop(self, *, at_once: bool = False) -> None:
        """`at_once` skips the seconds that Triton takes to unload its models."""
        self._given, self._is_running = {}, False
        self._at_once = at_once
        self._stack.close()

    def load(self, model: str, config: ModelConfig | None = None, timeout_s: float = LOAD_TIMEOUT_S) -> None:
        """Loading an ensemble puts back the config.pbtxt of each member whose folder has changed since its
        load, as a new `__pycache__` is enough to do. To give the member its config again prevents that.
        """
        given = dict(self._given)
        members = self._repository.members(model, self._config_name, config) if self._repository else []
        for member in members:
            if member in given:
                self._load(member, given[member], timeout_s)
        self._load(model, config, timeout_s)
        if config is None:
            self._given.pop(model, None)
        else:
            self._given[model] = copy_of(config)

    def unload(self, model: str) -> None:
        self._given.pop(model, None)
        super().unload(model)

    def _load(self, model: str, config: ModelConfig | None, timeout_s: float) -> None:
        """With the files and the log at hand, a failure can say more than Triton's answer does."""
        repository, failed = self._repository, f"the model '{model}' failed to load"
        if repository and (fault := repository.load_fault(model, self._config_name, config)):
            raise LoadFailed(f"{failed}: {fault}")
        logged = self._child.output_end
        try:
            super().load(model, config, timeout_s)
        except LoadFailed as error:
            cause = poll_failure_in(self.log(logged), model) if "failed to poll" in str(error) else None
            misplaced = misplaced_config(repository.root / model) if repository and config is None else None
            said = f"{failed}: {cause}" if cause else str(error)
            raise LoadFailed(f"{said}; {misplaced}" if misplaced else said) from None

    @property
    def healthy(self) -> bool:
        """Whether it and its Python models' processes live."""
        try:
            return self._is_running and not self._stubs.is_one_missing() and self._child.poll() is None
        except (OSError, psutil.Error):
            return self._child.poll() is None

    def require_running(self, wait_s: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(wait_s)
            raise HeadwayError(f"Triton {self._child.ending(self.last_words())}")

    def last_words(self) -> str:
        return cause_in(self.log())

    def log(self, start: int = 0) -> str:
        return self._child.output(start).decode(errors="replace")

    def _flags(self, scratch: Path) -> list[str]:
        ports = self.ports
        (scratch / "no-models").mkdir()
        flags = [
            f"--model-repository={self._repository.root if self._repository else scratch / 'no-models'}",
            "--model-control-mode=explicit",
            f"--backend-config=python,shm-region-prefix-name={scratch.name}",
            "--exit-timeout-secs=2",
            "--log-info=false",
            f"--http-address={ports.host}",
            f"--http-port={ports.http}",
            f"--grpc-address={f'[{ports.host}]' if ':' in ports.host else ports.host}",
            f"--grpc-port={ports.grpc}",
            f"--metrics-address={ports.host}",
            f"--metrics-port={ports.metrics}",
        ]
        if self._config_name:
            flags.append(f"--model-config-name={self._config_name}")
        if tls := self._tls:
            flags += [
                "--grpc-use-ssl=true",
                f"--grpc-server-cert={tls.certificate}",
                f"--grpc-server-key={tls.key}",
            ]
        return flags

    def _wait_until_live(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline:
            self.require_running(wait_s=0.05)
            # Triton answers on gRPC before it binds its other ports, of which the metrics page's is the last.
            with suppress(InferenceServerException, OSError):
                if self.client.is_server_live(client_timeout=1):
                    read_page(self.metrics_url)
                    return
        raise HeadwayError(f"Triton did not answer within {START_TIMEOUT_S}s: {self.last_words()}")


def cause_in(log: str) -> str:
    lines = _of_note(log)
    errors = [line for line in lines if re.match(r"E\d{4} |error", line)]
    return re.sub(r"^\w\d{4} [^\]]*\] ", "", (errors or lines or ["it printed nothing"])[-1])[:400]


def poll_failure_in(log: str, model: str) -> str | None:
    """Why Triton could not read a model's folder or config, which it leaves out of its answer to a load."""
    causes = re.findall(rf"Poll failed for model directory '{re.escape(model)}': (.*)", log)
    return re.sub(r"\\([\"'])", r"\1", causes[-1].removesuffix('"'))[:400] if causes else None


@contextmanager
def following(child: Child, echo: Callable[[str], None]) -> Iterator[None]:
    ended = threading.Event()

    def follow() -> None:
        position, is_last = 0, False
        while not is_last:
            is_last = ended.wait(_FOLLOW_S)
            position, new = child.output_from(position)
            whole = new if is_last else new[: new.rfind(b"\n") + 1]
            position += len(whole)
            for line in _of_note(whole.decode(errors="replace")):
                echo(line)

    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _of_note(log: str) -> list[str]:
    return [
        line
        for line in log.splitlines()
        if line.strip() and ("out of memory" in line or not _USUAL.search(line))
    ]
