"""Reads a user's YAML or JSON file into a settings class, or says what to fix."""

import json
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from control_plane.errors import BadInput, brief, suggest
from control_plane.spec.text import decode_text, read_bytes

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH = 16
MAX_VALUES = 100_000


class Settings(BaseModel):
    """Frozen, and strict about keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, written: Any) -> Any:
        if isinstance(written, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in written:
                if ":" in str(key):
                    # What follows the colon is not quoted: it may be a secret.
                    raise ValueError(f"{brief(str(key).partition(':')[0])} needs a space after the colon")
                if key not in known:
                    raise ValueError(f"unknown key {brief(key)}: {suggest(str(key), known)}")
        return written

    @classmethod
    def from_mapping(cls, written: dict[str, Any], source: object) -> Self:
        try:
            return cls.model_validate(written)
        except ValidationError as error:
            raise BadInput(f"{source}: {_explain(error)}") from None


def read_mapping(path: Path) -> dict[str, Any]:
    return parse_mapping(read_bytes(path, MAX_FILE_BYTES), str(path))


def parse_mapping(content: bytes, source: str) -> dict[str, Any]:
    if len(content) > MAX_FILE_BYTES:
        raise BadInput(f"{source}: is larger than the limit of 1 MB for a settings file")
    # Editors leave trailing tabs, and web pages no-break spaces; YAML takes neither as a space.
    lines = decode_text(content).replace("\u00a0", " ").split("\n")
    try:
        written = _parse("\n".join(line.rstrip() for line in lines))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise BadInput(f"{source}: {line}not valid YAML ({error.problem}); {_yaml_fix(error)}") from None
    except yaml.YAMLError:
        raise BadInput(f"{source}: holds control characters; save it as plain UTF-8 text") from None
    except ValueError as error:
        raise BadInput(f"{source}: {error}") from None
    if not isinstance(written, dict):
        found = (
            "is empty" if written is None else "holds a list" if isinstance(written, list) else "has no keys"
        )
        raise BadInput(f"{source}: {found}; write one 'key: value' a line, with a space after the colon")
    return written


def _parse(text: str) -> Any:
    try:
        # JSON may be indented with tabs, which YAML forbids.
        json.loads(text)
        text = text.replace("\t", " ")
    except (ValueError, RecursionError):
        pass
    _check_size(text)
    return yaml.load(text, _Loader)


def _check_size(text: str) -> None:
    """Bounds nesting, and what aliases expand to, before anything is built."""
    values = 0
    opened: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = opened.pop()
            anchored[anchor] = values - values_before
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"is nested deeper than the limit of {MAX_DEPTH} levels")
        if values > MAX_VALUES:
            raise ValueError(f"holds more than the limit of {MAX_VALUES:,} values")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise ValueError(f"line {line}: {brief(key.value)} is set twice; keep one")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _decimal(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 010 as 8 and 1:30 as 90, which nobody means."""
    digits = node.value.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _decimal)


def _yaml_fix(error: yaml.MarkedYAMLError) -> str:
    if "\\t" in (error.problem or ""):
        return "use spaces, not tabs"
    return "check the indentation, brackets and quotes"


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    key = ".".join(str(part)[:60] for part in first["loc"])
    if first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        problem = "is missing; add it"
    elif first["type"] in ("model_type", "dict_type"):
        # The value is not quoted: it may be a key in the wrong place.
        problem = "should be a mapping of 'key: value'"
    else:
        problem = f"{first['msg'].removeprefix('Input ')}, not {brief(first['input'])}"
    return f"{key}: {problem}" if key else problem


Item = TypeVar("Item")


def one_or_many(written: Item | list[Item]) -> list[Item] | list[str]:
    """Lets a list of names be written as `a`, `a, b` or `[a, b]`."""
    if isinstance(written, str):
        return [name.strip() for name in written.split(",")]
    return written if isinstance(written, list) else [written]


def not_a_flag(written: object) -> object:
    """Pydantic would read `yes` as the number 1."""
    if isinstance(written, bool):
        raise ValueError(f"should be a number, not {written}")
    return written


def lower_case(written: object) -> object:
    return written.strip().lower() if isinstance(written, str) else written
