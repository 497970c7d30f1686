"""Sends a step's tokens to each gateway in one response.

A response takes a call to Triton's process, a gRPC message, and a wake-up of the gateway. For a small
model that costs as much as computing the token.
"""

import json
from typing import NamedTuple, Protocol


class Carrier(Protocol):
    is_withdrawn: bool

    def carry(self, bundle: str) -> None: ...


class _Token(NamedTuple):
    carrier: Carrier
    name: str
    number: int
    text: str


class Bundles:
    def __init__(self) -> None:
        self.unsent: dict[str, list[_Token]] = {}

    def send(self) -> None:
        """Call it after each step, before any of its requests can end."""
        while self.unsent:
            # The gateway may have closed the stream of a request that it has withdrawn.
            if tokens := [token for token in self.unsent.popitem()[1] if not token.carrier.is_withdrawn]:
                tokens[0].carrier.carry(json.dumps({one.name: [one.number, [one.text]] for one in tokens}))


class BundledText:
    """All but the last token of one answer."""

    def __init__(self, bundles: Bundles, key: str, name: str) -> None:
        self._bundles, self._key, self._name = bundles, key, name
        self._texts: list[str] = []

    def add(self, carrier: Carrier, text: str) -> None:
        token = _Token(carrier, self._name, len(self._texts), text)
        self._bundles.unsent.setdefault(self._key, []).append(token)
        self._texts.append(text)

    def whole(self) -> str:
        return json.dumps({self._name: [0, self._texts]})
