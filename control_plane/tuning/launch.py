"""A command that starts an OpenAI-compatible server, and the flags that a tune puts into it."""

import itertools
import math
import re
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from control_plane.errors import BadInput, brief

Flags = tuple[tuple[str, str], ...]
SEQUENCES_FLAG, TOKENS_FLAG, SCHEDULER_FLAG = "--max-num-seqs", "--max-num-batched-tokens", "--scheduler-cls"
# The values of a flag that takes none.
PRESENT, ABSENT = "present", "absent"
# Each is started and profiled once.
MAX_COMBINATIONS = 16
_PORT = "{port}"
_SHELL_WORD = re.compile(r"[|&;<>]+|\d>.*")
_SECRET_FLAG = re.compile(r"--[\w-]*(key|token|secret|password)")


@dataclass(frozen=True)
class Launch:
    words: tuple[str, ...]
    # From `--set`: each flag with the values to try.
    choices: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @classmethod
    def parse(cls, command: str, choices: Mapping[str, tuple[str, ...]]) -> Self:
        try:
            words = tuple(shlex.split(command.replace("\\\n", " ")))
        except ValueError as error:
            raise BadInput(f"--launch: the command cannot be read: {str(error).lower()}") from None
        if not any(_PORT in word for word in words):
            raise BadInput("--launch: write {port} where the port goes, as in 'vllm serve M --port {port}'")
        if re.match(r"\w+=", words[0]) or any(map(_SHELL_WORD.fullmatch, words)):
            raise BadInput(
                "--launch: it runs without a shell, so put 'env' before variables, and redirect nothing"
            )
        if not shutil.which(words[0]):
            raise BadInput(f"--launch: there is no program {brief(words[0], 200)} on the PATH")
        for flag in choices:
            if not re.fullmatch(r"-{0,2}\w[\w.-]*", flag) or _dashed(flag) in ("--port", "--host"):
                raise BadInput(f"--set: {brief(flag)} is not a flag that can be tuned")
        launch = cls(words, tuple((_dashed(flag), (*dict.fromkeys(own),)) for flag, own in choices.items()))
        if (count := math.prod(len(values) for _, values in launch.other_choices)) > MAX_COMBINATIONS:
            raise BadInput(
                f"--set: {count} combinations would each need a start; the limit is {MAX_COMBINATIONS}"
            )
        return launch

    @property
    def is_vllm(self) -> bool:
        return any(
            (Path(word).name, after) == ("vllm", "serve") or word.startswith("vllm.entrypoints.")
            for word, after in itertools.pairwise(self.words)
        )

    @property
    def other_choices(self) -> list[tuple[str, tuple[str, ...]]]:
        """Those whose effect cannot be simulated, and so must be measured."""
        known = (SEQUENCES_FLAG, TOKENS_FLAG) if self.is_vllm else ()
        return [(flag, values) for flag, values in self.choices if _plain(flag) not in known]

    def combinations(self) -> list[Flags]:
        return list(itertools.product(*([(flag, one) for one in own] for flag, own in self.other_choices)))

    def numbers_for(self, flag: str) -> tuple[int, ...]:
        """That `--set` allows it. Empty if it is not named."""
        values = next((values for named, values in self.choices if _plain(named) == flag), ())
        return tuple(_number(flag, value) for value in values)

    def number(self, flag: str) -> int | None:
        return None if (value := self.value(flag)) is None else _number(flag, value)

    def value(self, flag: str) -> str | None:
        spans = self._spans(flag)
        return (
            self.words[spans[-1][-1]].removeprefix(f"{self.words[spans[-1][0]].partition('=')[0]}=")
            if spans
            else None
        )

    def with_flags(self, flags: Flags) -> "Launch":
        """Each takes the place of any that the command has of that name."""
        dropped = {index for flag, _ in flags for span in self._spans(flag) for index in span}
        words = [word for index, word in enumerate(self.words) if index not in dropped]
        for flag, value in flags:
            words += [] if value == ABSENT else [flag] if value == PRESENT else [flag, value]
        return Launch(tuple(words), self.choices)

    def on_loopback(self, port: int) -> list[str]:
        """Unless it is told otherwise, vLLM listens on every address."""
        has_host = self.is_vllm or self.value("--host") is not None
        own = self.with_flags((("--host", "127.0.0.1"),)) if has_host else self
        return [word.replace(_PORT, str(port)) for word in own.words]

    def shown(self, port: int) -> str:
        """For a report, so without its secrets."""
        words = [word.replace(_PORT, str(port)) for word in self.words]
        for index, word in enumerate(self.words):
            name, equals, _ = word.partition("=")
            if equals and _SECRET_FLAG.fullmatch(f"--{name.lower().lstrip('-')}"):
                words[index] = f"{name}=..."
            elif _SECRET_FLAG.fullmatch(word) and index + 1 < len(words) and words[index + 1][:1] != "-":
                words[index + 1] = "..."
        return shlex.join(words)

    def _spans(self, flag: str) -> list[range]:
        """Where it stands in the command, with its value."""
        spans = []
        for index, (word, after) in enumerate(itertools.pairwise([*self.words, "--"])):
            if _plain(word.partition("=")[0]) == _plain(flag):
                has_next = "=" not in word and not re.match(r"-[^\d]", after)
                spans.append(range(index, index + 1 + has_next))
        return spans


def _dashed(flag: str) -> str:
    return flag if flag.startswith("-") else f"--{flag}"


def _plain(flag: str) -> str:
    """vLLM takes an underscore for a dash."""
    return flag.replace("_", "-")


def _number(flag: str, written: str) -> int:
    """As vLLM reads it, where 8k is 8,000 and 8K is 8,192."""
    if not (found := re.fullmatch(r"([1-9]\d{0,8})([kK]?)", written)):
        raise BadInput(f"{flag}: {brief(written)} should be a whole number")
    return int(found[1]) * {"": 1, "k": 1000, "K": 1024}[found[2]]
