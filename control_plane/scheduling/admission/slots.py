"""Finds how many requests an LLM's server runs at once, from what it reports of itself.

Whatever is sent beyond that waits in the server, where the gateway can no longer put urgent work first.
"""

from typing import NamedTuple

# vLLM's default on most devices.
_FIRST_GUESS, _MAX_GUESS = 256, 4096
_FULL = 0.9


class ServerLoad(NamedTuple):
    running: int
    waiting: int
    kv_used: float | None  # a share of the cache


class SlotFinder:
    def __init__(self) -> None:
        self._guess = _FIRST_GUESS
        self._peak = 0
        self._was_held = self._is_capped = False
        self._kv_slots = 0

    @property
    def slots(self) -> int:
        return self._kv_slots or (self._peak if self._is_capped else self._guess)

    def observe(self, load: ServerLoad) -> None:
        is_short_of_kv = (load.kv_used or 0) > _FULL
        # How many fit in the cache depends on their lengths, so that holds only while the cache is full.
        if not is_short_of_kv:
            self._kv_slots = 0
        elif load.waiting or self._kv_slots:
            self._kv_slots = max(load.running, 1)
        if load.running > self._peak:
            # The gateway sends a few more than the slots, so a cap that was wrong is soon passed.
            self._peak, self._was_held, self._is_capped = load.running, False, False
        is_held = bool(load.waiting and load.running == self._peak > 0) and not is_short_of_kv
        # In a single reading, they may only be waiting for their turn to be prefilled.
        self._is_capped = self._is_capped or (is_held and self._was_held)
        self._was_held = is_held
        if not load.waiting and load.running > _FULL * self._guess:
            self._guess = min(2 * self._guess, _MAX_GUESS)
