"""A Triton server that Headway starts, loads models into, and always stops."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import psutil
from tritonclient.utils import InferenceServerException

from control_plane.errors import HeadwayError
from control_plane.triton import keeper
from control_plane.triton.configs import ModelConfig, copy_of
from control_plane.triton.connection import LOAD_TIMEOUT_S, LoadFailed, Triton
from control_plane.triton.layout import misplaced_config
from control_plane.triton.repository import Repository
from control_plane.triton.server.host import free_ports
from control_plane.triton.server.launch import prepare

START_TIMEOUT_S = 120


@dataclass(frozen=True)
class Ports:
    host: str
    http: int
    grpc: int
    metrics: int | None

    @classmethod
    def free(cls) -> "Ports":
        return cls("127.0.0.1", *free_ports(3))

    def address(self, port: int) -> str:
        """Where a client on this machine reaches a port."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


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
        """`echo` is given each line of its log."""
        self.ports = ports or Ports.free()
        super().__init__((f"grpcs://{tls.name}@" if tls else "") + self.ports.address(self.ports.grpc))
        self._tls, self._echo = tls, echo
        self.http_address = self.ports.address(self.ports.http)
        self.metrics_url = f"http://{self.ports.address(self.ports.metrics or 0)}/metrics"
        self._repository = repository
        self._binary = binary
        self._config_name = config_name
        self._stack = ExitStack()
        self._at_once = True
        # The configs that loaded models were given in place of their files.
        self._given: dict[str, ModelConfig] = {}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        with ExitStack() as stack:
            scratch = Path(tempfile.mkdtemp(prefix="headway-triton-"))
            stack.callback(keeper.clean_up, scratch)
            launch = prepare(self._binary, scratch)
            # Unnamed, so that it can be read after the keeper has cleaned up, and is never left behind.
            self._log = stack.enter_context(tempfile.TemporaryFile("a+b"))
            if self._echo:
                stack.enter_context(following(self._log, self._echo))
            self._keeper = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    keeper.__name__,
                    scratch,
                    *launch.command,
                    *self._flags(scratch),
                ],
                env=launch.environment,
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches Headway alone, which stops Triton in order
            )
            stack.callback(lambda: self._keeper.communicate(keeper.AT_ONCE if self._at_once else None))
            stack.enter_context(self.connect())
            self._wait_until_live()
            self._stack = stack.pop_all()

    def stop(self, *, at_once: bool = False) -> None:
        """`at_once` skips the seconds that Triton takes to unload its models."""
        self._at_once = at_once
        self._given = {}
        self._stack.close()

    def load(self, model: str, config: ModelConfig | None = None, timeout_s: float = LOAD_TIMEOUT_S) -> None:
        """Loading an ensemble puts back the config.pbtxt of each member whose folder has changed since its
        load, as a new `__pycache__` is enough to do. To give the member its config again prevents that.
        """
        given = dict(self._given)
        for member in self._members(model, config) if given else ():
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

    def _members(self, model: str, config: ModelConfig | None) -> list[str]:
        return (
            Repository(self._repository).members(model, self._config_name, config) if self._repository else []
        )

    def _load(self, model: str, config: ModelConfig | None, timeout_s: float) -> None:
        """With the files and the log at hand, a failure can say more than Triton's answer does."""
        root, failed = self._repository, f"the model '{model}' failed to load"
        if root and (fault := Repository(root).load_fault(model, self._config_name, config)):
            raise LoadFailed(f"{failed}: {fault}")
        logged = len(self.log())
        try:
            super().load(model, config, timeout_s)
        except LoadFailed as error:
            cause = poll_failure_in(self.log()[logged:], model) if "failed to poll" in str(error) else None
            misplaced = misplaced_config(root / model) if root and config is None else None
            said = f"{failed}: {cause}" if cause else str(error)
            raise LoadFailed(f"{said}; {misplaced}" if misplaced else said) from None

    @property
    def healthy(self) -> bool:
        """Triton does not notice when a Python model's process dies: its calls just hang."""
        try:
            (server,) = _children(self._keeper.pid)
            dead = {
                stub for stub in _children(server) if psutil.Process(stub).status() == psutil.STATUS_ZOMBIE
            }
        except (ValueError, OSError, psutil.Error):
            return self._keeper.poll() is None
        # A stub that was unloaded is a zombie too, but only for an instant.
        if dead:
            time.sleep(0.1)
        return not any(map(psutil.pid_exists, dead))

    def require_running(self, wait_s: float = 0) -> None:
        try:
            status = self._keeper.wait(wait_s)
        except subprocess.TimeoutExpired:
            return
        if status == 128 + 9:
            raise HeadwayError("Triton was killed, perhaps for lack of memory")
        raise HeadwayError(f"Triton stopped with status {status}: {cause_in(self.log())}")

    def last_words(self) -> str:
        return cause_in(self.log())

    def log(self) -> str:
        # Several loads may read it at once.
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def _flags(self, scratch: Path) -> list[str]:
        ports = self.ports
        (scratch / "no-models").mkdir()
        flags = [
            f"--model-repository={self._repository or scratch / 'no-models'}",
            "--model-control-mode=explicit",
            f"--backend-config=python,shm-region-prefix-name={scratch.name}",
            "--exit-timeout-secs=2",
            "--log-info=false",
            f"--http-address={ports.host}",
            f"--http-port={ports.http}",
            f"--grpc-address={f'[{ports.host}]' if ':' in ports.host else ports.host}",
            f"--grpc-port={ports.grpc}",
            f"--metrics-address={ports.host}",
            f"--metrics-port={ports.metrics or free_ports(1)[0]}",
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
            try:
                if self.client.is_server_live(client_timeout=1):
                    return
            except InferenceServerException:
                continue
        raise HeadwayError(f"Triton did not answer within {START_TIMEOUT_S}s: {cause_in(self.log())}")


def _children(pid: int) -> list[int]:
    return [child.pid for child in psutil.Process(pid).children()]


_FOLLOW_S = 0.5
# Without a GPU, Triton always complains of these.
_USUAL = re.compile("CUDA|NVML|pinned|DCGM")


def cause_in(log: str) -> str:
    lines = _of_note(log)
    errors = [line for line in lines if re.match(r"E\d{4} |error", line)]
    return re.sub(r"^\w\d{4} [^\]]*\] ", "", (errors or lines or ["it printed nothing"])[-1])[:400]


def poll_failure_in(log: str, model: str) -> str | None:
    """Why Triton could not read a model's folder or config, which it leaves out of its answer to a load."""
    causes = re.findall(rf"Poll failed for model directory '{re.escape(model)}': (.*)", log)
    return re.sub(r"\\([\"'])", r"\1", causes[-1].removesuffix('"'))[:400] if causes else None


@contextmanager
def following(log: IO[bytes], echo: Callable[[str], None]) -> Iterator[None]:
    ended = threading.Event()

    def follow() -> None:
        position, is_last = 0, False
        while not is_last:
            is_last = ended.wait(_FOLLOW_S)
            new = os.pread(log.fileno(), os.fstat(log.fileno()).st_size - position, position)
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
