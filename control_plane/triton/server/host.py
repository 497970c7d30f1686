"""Checks that this machine can run the embedded Triton, and names the cause when it cannot."""

import contextlib
import errno
import importlib.metadata
import importlib.util
import os
import platform
import socket
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from control_plane.errors import HeadwayError

MIN_GLIBC = (2, 35)


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    fix: str | None = None  # None when the check passed
    fatal: bool = True

    def __str__(self) -> str:
        return f"{self.name} is {self.found}: {self.fix}"


class CheckFailed(HeadwayError):
    def __init__(self, check: Check) -> None:
        super().__init__(check)
        self.check = check


@dataclass(frozen=True)
class Host:
    system: str
    processor: str
    libc: tuple[str, str]
    python: str
    libpython: Path | None
    numpy: str
    triton_files: Path | None

    @classmethod
    def inspect(cls) -> "Host":
        python = sysconfig.get_python_version()
        library = Path(sysconfig.get_config_var("LIBDIR") or "") / f"libpython{python}.so.1.0"
        # A relocated interpreter remembers the folder that it was built in.
        places = (library, Path(sys.base_prefix) / "lib" / library.name)
        wheel = importlib.util.find_spec("pytriton")
        return cls(
            platform.system(),
            platform.machine(),
            platform.libc_ver(),
            python,
            next((place for place in places if place.exists()), None),
            importlib.metadata.version("numpy"),
            Path(wheel.origin).parent / "tritonserver" if wheel and wheel.origin else None,
        )

    def checks(self) -> list[Check]:
        elsewhere = "run Headway in a Linux container or VM, such as Ubuntu 22.04 or Debian 12"
        libc, libc_version = self.libc
        new_glibc = libc == "glibc" and tuple(map(int, libc_version.split(".")[:2])) >= MIN_GLIBC
        rules = [
            (
                "system",
                f"{self.system} on {self.processor}",
                self.system == "Linux" and self.processor in ("x86_64", "aarch64"),
                f"the embedded Triton runs only on Linux, on x86-64 or aarch64; {elsewhere}",
            ),
            (
                "C library",
                f"{libc} {libc_version}".strip() or "not glibc",
                new_glibc,
                f"the embedded Triton needs glibc 2.35 or later; {elsewhere}",
            ),
            ("Python", self.python, self.python in ("3.11", "3.12"), "use Python 3.11 or 3.12"),
            (
                "shared libpython",
                str(self.libpython or "not found"),
                self.libpython is not None,
                f"Triton's Python backend needs it: install libpython{self.python}, "
                "or use a Python built with --enable-shared",
            ),
            (
                "NumPy",
                self.numpy,
                self.numpy.startswith("1."),
                "under NumPy 2 the embedded Triton returns empty tensors: pip install 'numpy<2'",
            ),
            (
                "embedded Triton",
                str(self.triton_files or "not installed"),
                self.triton_files is not None,
                "pip install nvidia-pytriton==0.7.0",
            ),
        ]
        return [Check(name, found, None if passed else fix) for name, found, passed, fix in rules]


def check_port(host: str, port: int, flag: str) -> Check:
    try:
        listen(host, port, flag).close()
    except CheckFailed as error:
        return error.check
    return Check(f"port {port} on {host}", "free")


def listen(host: str, port: int, flag: str, *, is_shared: bool = False) -> socket.socket:
    """The kernel spreads the connections of a shared port over those that listen on it."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=4096, reuse_port=is_shared)
    except socket.gaierror:
        check = Check(f"address {host}", "unknown", "give --host an address of this machine")
    except OSError as error:
        found = "in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0).lower()
        check = Check(f"port {port} on {host}", found, f"stop what uses it, or choose another with {flag}")
    raise CheckFailed(check)


def reserve_port(stack: contextlib.ExitStack, host: str = "127.0.0.1", port: int = 0) -> int:
    """A port for a program that cannot pick its own.

    The kernel gives a bound port to nobody who does not name it. Since this socket never listens, the program
    can still bind the port, as servers do, with SO_REUSEADDR.
    """
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    holder = stack.enter_context(socket.socket(family))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(address)
    return int(holder.getsockname()[1])


def local_address(host: str, port: int) -> str:
    """Where a client on this machine reaches a port."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def require(checks: list[Check]) -> None:
    for check in checks:
        if check.fix:
            raise CheckFailed(check)
