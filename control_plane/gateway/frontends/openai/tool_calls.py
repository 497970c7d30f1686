"""Tool calls in a model's text: the schema that forces one, and a parser that finds them as they are written.

A call is `{"name": NAME, "arguments": {...}}`. Checkpoints differ in what they put around it: Qwen, SmolLM
and Hermes a `<tool_call>` tag, and Mistral a list. Llama calls the arguments `parameters`.
"""

import re
import secrets
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from control_plane.gateway.frontends.openai.messages import Json

_MARKS, _END_MARK = ("<tool_call>", "[TOOL_CALLS]"), "</tool_call>"
_KEYS = ("arguments", "parameters")
_CANDIDATE = re.compile(r"[<\[{]")
_OPENING = re.compile(
    rf'(?:{"|".join(map(re.escape, _MARKS))})?\s*\[?\s*\{{\s*"name"\s*:\s*"([^"]+)"\s*,'
    rf'\s*"(?:{"|".join(_KEYS)})"\s*:\s*(?=\{{)'
)
_LONGEST_OPENING = 400
_CLOSERS = string.whitespace + "}],;"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# Mistral's templates refuse any other form of id.
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9


def call_schema(tools: Sequence[Json], otherwise: Json | None = None) -> Json:
    """For a call to one of these, or else an answer that fits `otherwise`."""
    branches = []
    for index, tool in enumerate(tools):
        function = tool["function"]
        own = _moved(function.get("parameters", _NO_ARGUMENTS), f"#/anyOf/{index}/properties/arguments")
        properties = {"name": {"const": function["name"]}, "arguments": own | {"type": "object"}}
        branches.append(_NO_ARGUMENTS | {"properties": properties, "required": list(properties)})
    return {
        "anyOf": branches if otherwise is None else [*branches, _moved(otherwise, f"#/anyOf/{len(tools)}")]
    }


def _moved(schema: Any, root: str) -> Any:
    """With its references to itself pointing to its new place."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(each, root) for key, each in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = root + target[1:]
    return moved


class CallPiece(NamedTuple):
    """Only a call's first piece has its id and name."""

    number: int
    arguments: str
    call_id: str = ""
    name: str = ""


class CallParser:
    """Text that may begin a call is held back until that is clear."""

    def __init__(self, tools: Sequence[Json], *, is_parallel: bool) -> None:
        self.calls = 0
        self._names, self._is_parallel = {tool["function"]["name"] for tool in tools}, is_parallel
        self._heads = [f'{{"name":"{name}","{key}":' for name in self._names for key in _KEYS]
        self._held = ""
        self._depth = 0  # within a call's arguments
        self._is_in_string = self._is_escaped = self._follows_call = False

    def push(self, text: str, *, is_last: bool = False) -> list[str | CallPiece]:
        self._held += text
        pieces: list[str | CallPiece] = []
        while self._held:
            if self._depth:
                pieces.append(CallPiece(self.calls - 1, self._take_arguments()))
            elif self._follows_call:
                rest = self._held.lstrip(_CLOSERS)
                if _END_MARK.startswith(rest):
                    self._held = "" if rest == _END_MARK else rest
                    break
                self._held, self._follows_call = rest.removeprefix(_END_MARK), rest.startswith(_END_MARK)
            elif (found := _OPENING.match(self._held)) and found[1] in self._names:
                call_id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
                pieces.append(CallPiece(self.calls, "{", call_id, found[1]))
                self._held, self._depth, self._follows_call = self._held[found.end() + 1 :], 1, True
                self.calls += 1
            elif not is_last and self._may_open():
                break
            else:
                following = _CANDIDATE.search(self._held, 1)
                end = following.start() if following else len(self._held)
                pieces.append(self._held[:end])
                self._held = self._held[end:]
        return [one for one in pieces if isinstance(one, str) or self._is_parallel or not one.number]

    def _may_open(self) -> bool:
        if not _CANDIDATE.match(self._held) or len(self._held) > _LONGEST_OPENING:
            return False
        bare = "".join(self._held.split())
        if any(mark.startswith(bare) for mark in _MARKS):
            return True
        bare = next((bare.removeprefix(mark) for mark in _MARKS if bare.startswith(mark)), bare)
        return any(head.startswith(bare.removeprefix("[")) for head in self._heads)

    def _take_arguments(self) -> str:
        taken = 0
        while self._depth and taken < len(self._held):
            character, taken = self._held[taken], taken + 1
            if self._is_escaped:
                self._is_escaped = False
            elif self._is_in_string:
                self._is_escaped, self._is_in_string = character == "\\", character != '"'
            else:
                self._is_in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
        arguments, self._held = self._held[:taken], self._held[taken:]
        return arguments
