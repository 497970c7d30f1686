"""The one way to run a child process: a `Child` for a program, and a `Worker` for Python functions."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from control_plane import keeper
from control_plane.errors import HeadwayError

# With -P, a file in the user's working folder cannot take the place of a module.
PYTHON = (sys.executable, "-P")
KILLED, TERMINATED = 128 + signal.SIGKILL, 128 + signal.SIGTERM


class Child(subprocess.Popen[Any]):
    """A program that never outlives Headway. `pid` is its keeper's, and a signal's status is a shell's.

    Told to stop, it gets SIGTERM, and its process group is killed `grace_s` later. Leaving a `with` block
    stops it. Unless `options` send its output elsewhere, `output()` has it.
    """

    def __init__(
        self, command: Sequence[str | Path], grace_s: float = 0, scratch: Path | None = None, **options: Any
    ) -> None:
        # Unnamed, so that it outlasts the scratch folder, and is never left behind.
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        keepers_end, own_end = os.pipe()
        self._lifeline = os.fdopen(own_end, "wb", buffering=0)
        settings = str(keepers_end), str(self._log.fileno()), str(grace_s), scratch or ""
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        try:
            # No `preexec_fn`: it needs a full fork, in which gRPC's handlers can abort.
            super().__init__(
                [sys.executable, "-I", "-S", keeper.__file__, *settings, *command],
                pass_fds=[keepers_end, self._log.fileno()],
                # Ctrl-C then reaches Headway alone, which stops its children in order.
                start_new_session="process_group" not in options,
                **streams | options,
            )
        finally:
            os.close(keepers_end)

    def __exit__(self, *details: Any) -> None:
        self.terminate()
        self.wait()  # which Popen would skip on Ctrl-C
        with self._log:
            super().__exit__(*details)

    def terminate(self) -> None:
        self._lifeline.close()

    def kill(self) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError), self._lifeline:
            self._lifeline.write(keeper.AT_ONCE)

    def program(self) -> psutil.Process:
        for process in psutil.Process(self.pid).children():
            return process
        raise psutil.NoSuchProcess(self.pid)

    def output(self, start: int = 0) -> bytes:
        return self.output_from(start)[1]

    def output_from(self, start: int) -> tuple[int, bytes]:
        """With where it really starts, since only its last few megabytes are kept."""
        end = self.output_end
        start = max(start, end - keeper.KEPT_LOG_BYTES)
        # It moves no file position, since several threads may read at once.
        return start, os.pread(self._log.fileno(), end - start, start)

    @property
    def output_end(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def ending(self, cause: str = "") -> str:
        """How it ended, in words that follow its name. The cause is its last line, unless one is given."""
        if self.returncode in (KILLED, -signal.SIGKILL):
            return "was killed, perhaps for lack of memory"
        return f"stopped with status {self.returncode}: {cause or self.last_line()}"

    def last_line(self) -> str:
        return (
            self.output().decode(errors="replace").strip().rpartition("\n")[2][:400] or "it printed nothing"
        )


class WorkerDied(HeadwayError):
    pass


class Worker(Child):
    """Runs functions for an event loop, one at a time. Both ends are Headway's, so messages are pickles."""

    def __init__(self, grace_s: float = 0, **options: Any) -> None:
        self._socket, workers_end = socket.socketpair()
        with workers_end:
            super().__init__([*PYTHON, "-m", __name__], grace_s, stdin=workers_end, **options)

    async def call(self, function: Callable[..., Any], on_event: Callable[[Any], None] | None = None) -> Any:
        """With `on_event`, the function is given one argument: a function that sends an event to it."""
        reader, writer = await asyncio.open_unix_connection(sock=self._socket.dup())
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            writer.write(pickle.dumps((function, bool(on_event))))
            while True:
                size = int.from_bytes(await reader.readexactly(8))
                kind, content = pickle.loads(await reader.readexactly(size))
                if kind == "returned":
                    return content
                if kind == "raised":
                    raise content
                if on_event:
                    on_event(content)
        await self.finish()
        raise WorkerDied(self.ending())

    def call_blocking(self, function: Callable[[], Any]) -> Any:
        """For a thread, and never beside `call`. Large bytes pass without a copy, and without the GIL."""
        kind = "died"
        with (
            contextlib.suppress(EOFError, pickle.UnpicklingError, OSError),
            self._socket.makefile("rwb") as file,
        ):
            pickle.dump((function, False), file)
            file.flush()
            file.read(8)
            kind, content = pickle.load(file)
        if kind == "returned":
            return content
        if kind == "raised":
            raise content
        self.terminate()
        self.wait()
        raise WorkerDied(self.ending())

    async def finish(self) -> None:
        """Stops it, and waits without blocking the loop."""
        self._socket.close()
        self.terminate()
        while self.poll() is None:
            await asyncio.sleep(0.05)


def _work() -> None:
    parent, sending = socket.socket(fileno=os.dup(0)), threading.Lock()
    # A process that this one starts must not hold the socket open.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(content: object, kind: str = "event") -> None:
        message = pickle.dumps((kind, content))
        # With its parent gone, a function may still have cleaning up to do.
        with sending, contextlib.suppress(OSError):
            parent.sendall(len(message).to_bytes(8) + message)

    with parent.makefile("rb") as calls:
        while calls.peek():
            function, has_events = pickle.load(calls)
            try:
                send(function(send) if has_events else function(), "returned")
            except Exception as error:
                send(error, "raised")


if __name__ == "__main__":
    _work()
