"""Requests that come together with the same prompt, as the choices of one request do."""

from control_plane.engine.llm.sequence import Sequence
from control_plane.scheduling.steps.step import Request, Urgency

_Prompt = tuple[bytes, Urgency]


class Twins:
    """Holds the later ones until the first has computed the prompt, so that the prefix cache shares it.

    They are as urgent as the first, and came after it, so none waits for less urgent work.
    """

    def __init__(self) -> None:
        self.held = 0
        self._waiting: dict[_Prompt, list[Sequence]] = {}
        self._computing: dict[Request, _Prompt] = {}

    def holds(self, sequence: Sequence, last_block_key: bytes) -> bool:
        prompt = last_block_key, sequence.request.urgency
        if prompt not in self._waiting:
            self._waiting[prompt], self._computing[sequence.request] = [], prompt
            return False
        self._waiting[prompt].append(sequence)
        self.held += 1
        return True

    def release(self, request: Request) -> list[Sequence]:
        """Those that waited for this one, which has computed its prompt or is gone."""
        twins = self._waiting.pop(self._computing.pop(request)) if request in self._computing else []
        self.held -= len(twins)
        return twins
