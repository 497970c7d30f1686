"""The process that does one task: `python -m control_plane.api.worker`, with a socket as standard input.

It reads the task there and writes its events back. The end of its input acts as SIGTERM, which gives Triton
its config back. The gateway ends that input to cancel the task, and the kernel does if the gateway dies.
"""

import contextlib
import os
import pickle
import signal
import socket
import threading

from control_plane.api.task import FRAME_HEADER, INTERRUPTED, Failure, Progress, Result, Task, frame
from control_plane.errors import BadInput, HeadwayError
from control_plane.machine import interrupt_on_sigterm


class _Gateway:
    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(0))
        self._sending = threading.Lock()
        # A process that this one starts must not hold the socket open.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def read_task(self) -> Task:
        with self._socket.makefile("rb") as stream:
            (size,) = FRAME_HEADER.unpack(stream.read(FRAME_HEADER.size))
            task: Task = pickle.loads(stream.read(size))
        return task

    def send(self, event: Progress | Result | Failure) -> None:
        # With the gateway gone, there is still a config to restore.
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(frame(event))

    def terminate_at_end_of_input(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.recv(1)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def main() -> None:
    gateway = _Gateway()
    task = gateway.read_task()
    # A gateway that was started in the background passes on an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt_on_sigterm()
    failure: Failure | None
    try:
        threading.Thread(target=gateway.terminate_at_end_of_input, daemon=True).start()
        # Imported here, so that a task can be cancelled in the seconds that this takes.
        from control_plane.api.methods import perform

        failure = perform(task, gateway.send)
    except KeyboardInterrupt:
        failure = INTERRUPTED
    except HeadwayError as error:
        failure = Failure("INVALID_ARGUMENT" if isinstance(error, BadInput) else "INTERNAL", str(error))
    except Exception as error:
        failure = Failure("INTERNAL", f"{type(error).__name__}: {error}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if failure:
        gateway.send(failure)


if __name__ == "__main__":
    main()
