"""Finds models that have hung, which Triton's own probes do not show.

A model has hung when requests have waited on it for `hang_timeout` in all, and it has shown no sign of life.
Waits that clients gave up on count too, or impatient clients would hide the hang for ever.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable

from control_plane.gateway.errors import RequestError
from control_plane.gateway.upstreams.replica import Replica

# Of `hang_timeout`. A model that is merely slower than its clients' patience has the rest to show that.
_SUSPECTED_SHARE = 0.25
# A client that has waited all along may know that its answer takes long, so it gets this many timeouts.
_PATIENCE = 10
_log = logging.getLogger(__name__)


class HangFinder:
    def __init__(self) -> None:
        self._listening: dict[tuple[Replica, str], asyncio.Task[None]] = {}

    def look(self, replicas: Iterable[Replica], timeout_s: float) -> bool:
        """Sets each replica's `silent`, and says whether any model has come back."""
        has_come_back = False
        now, earlier, self._listening = time.monotonic(), self._listening, {}
        for replica in replicas:
            silent = {}
            for model, info in replica.models.items() if replica.is_up else ():
                load = replica.loads[model]
                # Only a request can show that such a model is back, and none comes to one that is not ready.
                is_opaque = info.streams and not info.generates
                if (
                    is_opaque
                    and model in replica.silent
                    and not load.rows
                    and now - load.sent_at > 2 * timeout_s
                ):
                    load.hear(now)
                if (silent_s := load.silent_s(now)) > _SUSPECTED_SHARE * timeout_s:
                    task = earlier.pop((replica, model), None)
                    self._listening[replica, model] = (
                        task if task and not task.done() else asyncio.create_task(_listen(replica, model))
                    )
                if silent_s > timeout_s:
                    is_awaited = any(now - request.sent_at > timeout_s / 2 for request in load.unanswered)
                    silent[model] = is_awaited and silent_s < _PATIENCE * timeout_s
            for model in silent.keys() - replica.silent.keys():
                _log.warning("%s on %s has answered nothing for %gs", model, replica.name, timeout_s)
            for model in replica.silent.keys() - silent.keys() if replica.is_up else ():
                _log.info("%s on %s no longer seems hung", model, replica.name)
                replica.hung.pop(model, None)
                has_come_back = True
            replica.silent = silent
        for task in earlier.values():
            task.cancel()
        return has_come_back

    def close(self) -> None:
        for task in self._listening.values():
            task.cancel()


async def _listen(replica: Replica, model: str) -> None:
    with contextlib.suppress(RequestError):
        if info := replica.models.get(model):
            await replica.upstream.sign_of_life(info)
            replica.loads[model].hear(time.monotonic())
