"""Hands the tokens that Headway's LLM sent in a bundle to the calls that they belong to.

A bundle comes on any one call's stream, so it can overtake another or be lost with that stream. Each
answer's last response therefore repeats all its text, and a token is passed on once, in its turn.
"""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(slots=True)
class _Answer:
    on_token: Callable[[str], None]
    passed_on: int = 0
    early: dict[int, str] = field(default_factory=dict)


class BundleReader:
    def __init__(self) -> None:
        # Whoever knew it could be sent these calls' text.
        self.key = secrets.token_hex(16)
        self._answers: dict[str, _Answer] = {}

    @contextmanager
    def expecting(self, name: str, on_token: Callable[[str], None]) -> Iterator[None]:
        self._answers[name] = _Answer(on_token)
        try:
            yield
        finally:
            del self._answers[name]

    def read(self, bundle: bytes) -> None:
        for name, (first, texts) in json.loads(bundle).items():
            if not (answer := self._answers.get(name)):
                continue
            known = max(answer.passed_on - first, 0)
            answer.early.update(enumerate(texts[known:], first + known))
            while (text := answer.early.pop(answer.passed_on, None)) is not None:
                answer.passed_on += 1
                answer.on_token(text)
