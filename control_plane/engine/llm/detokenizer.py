"""Turns generated tokens into text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_MAX_CHARACTER_TOKENS = 4


class Detokenizer:
    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop: Sequence[str]
    ) -> None:
        self.stopped = False
        self._decode = decode
        self._stop = stop
        self._held = ""
        # A token's text can depend on the one before it (a leading space), so tokens are decoded
        # behind some that are already text.
        self._settled = self._whole_tail(prompt)
        self._settled_length = len(decode(self._settled))
        self._unsettled: list[int] = []

    def push(self, token: int) -> str:
        self._unsettled.append(token)
        text = self._unsettled_text()
        if text.endswith(_INCOMPLETE):
            # A token may hold a stop string and also the start of the next character.
            whole = text.rstrip(_INCOMPLETE)
            return self._release(whole) if self._find_stop(self._held + whole) is not None else ""
        if text:
            self._settled, self._unsettled = self._unsettled, []
            self._settled_length = len(self._decode(self._settled))
        return self._release(text)

    def finish(self) -> str:
        """What was held back in case more came."""
        if self.stopped:
            return ""
        released = self._release(self._unsettled_text())
        return released + self._held

    def _whole_tail(self, prompt: Sequence[int]) -> list[int]:
        for count in range(1, _MAX_CHARACTER_TOKENS + 1):
            tail = list(prompt[-count:])
            if _INCOMPLETE not in self._decode(tail):
                return tail
        return []

    def _unsettled_text(self) -> str:
        return self._decode(self._settled + self._unsettled)[self._settled_length :]

    def _find_stop(self, text: str) -> int | None:
        return min((at for stop in self._stop if (at := text.find(stop)) >= 0), default=None)

    def _release(self, new_text: str) -> str:
        text = self._held + new_text
        if (stop_at := self._find_stop(text)) is not None:
            self.stopped, self._held = True, ""
            return text[:stop_at]
        safe = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop)),
            len(text),
        )
        self._held = text[safe:]
        return text[:safe]
