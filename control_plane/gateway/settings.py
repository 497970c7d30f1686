"""The settings in force. The file is read again when it changes or on SIGHUP. A bad one changes nothing."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

from control_plane.errors import BadInput
from control_plane.gateway.auth import Authenticator, own_quota
from control_plane.scheduling.admission.quota import Quota
from control_plane.spec.gateway import GatewayConfig, GatewayFile

_POLL_S = 0.5
_NEED_A_RESTART = ("redis", "tracing", "record_trace", "upstreams")
_log = logging.getLogger(__name__)


class LiveSettings:
    def __init__(
        self,
        config: GatewayConfig,
        path: Path | None,
        read: Callable[[], GatewayConfig],
        new_quota: Callable[[str], Quota] = own_quota,
    ) -> None:
        self.config, self.file, self.auth = config, config.file, Authenticator(config, None, new_quota)
        # Why the file was last refused, if it was.
        self.error = ""
        self._path, self._read, self._new_quota = path, read, new_quota

    def adopt(self, config: GatewayConfig) -> None:
        """What tenants have spent stays spent."""
        self.config, self.file = config, config.file
        self.auth = Authenticator(config, self.auth, self._new_quota)

    async def keep_reloading(self, on_change: Callable[[], Awaitable[None]]) -> None:
        asked, had_terminal = asyncio.Event(), os.isatty(2)

        def on_hangup() -> None:
            # The same signal says that the terminal was closed.
            if had_terminal and not os.isatty(2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                signal.raise_signal(signal.SIGTERM)
            asked.set()

        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_hangup)
        # None at first, so that a change during a long start is not missed.
        loaded: tuple[int, ...] | None = None
        seen = loaded
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asked.wait(), _POLL_S)
            before, seen = seen, _stamp(self._path)
            # A file that is still being written may be valid, and yet lack half its tenants.
            if asked.is_set() or (seen == before != loaded):
                asked.clear()
                loaded = seen
                await self._reload(on_change)

    async def _reload(self, on_change: Callable[[], Awaitable[None]]) -> None:
        earlier = self.config
        try:
            config = await asyncio.to_thread(self._read)
            _refuse_to_open(earlier.file, config.file)
        except Exception as error:
            self.error = str(error)
            _log.warning("the earlier settings stay in force: %s", error)
            return
        self.error = ""
        if config == earlier:
            return
        self.adopt(config)
        await on_change()
        _log.info("the settings have been read again")
        for key in _NEED_A_RESTART:
            if getattr(config.file, key) != getattr(earlier.file, key):
                _log.warning("a change to '%s' needs a restart", key)


def _refuse_to_open(earlier: GatewayFile, file: GatewayFile) -> None:
    if (earlier.tenants and not file.tenants) or (earlier.admin_key and not (file.admin_key or file.tenants)):
        raise BadInput("the file has lost its keys, which would let anyone in: if that is meant, restart")


def _stamp(path: Path | None) -> tuple[int, ...]:
    with contextlib.suppress(OSError):
        if status := path and path.stat():
            return status.st_ino, status.st_size, status.st_mtime_ns
    return ()
