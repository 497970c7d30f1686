"""The parts of a chat request: its messages, its tools, and the format of its answer."""

import re
from collections.abc import Iterator
from typing import Any

from control_plane.errors import brief
from control_plane.gateway.requests.request import Message

Json = dict[str, Any]
MAX_SCHEMA_DEPTH = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")
# Clients send an answer back as they got it, from whichever server. No template needs these.
_ECHOED = ("refusal", "annotations", "parsed", "reasoning", "reasoning_content", "provider_specific_fields")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


def read_message(written: Any) -> Message:
    if not isinstance(written, dict) or written.get("role") not in _ROLES:
        raise ValueError("each message needs a role of system, developer, user, assistant or tool")
    for key in written.keys() - {"role", "content", "name", "tool_calls", "tool_call_id", *_ECHOED}:
        if written[key]:
            raise ValueError(f"{brief(key)} in a message is not supported")
    role, content = written["role"].replace("developer", "system"), written.get("content")
    message = {"role": role, "content": "" if content is None and role == "assistant" else _text(content)}
    message |= {key: written[key] for key in ("name", "tool_call_id") if isinstance(written.get(key), str)}
    if role == "tool" and "tool_call_id" not in message:
        raise ValueError("a tool message needs the tool_call_id of the call that it answers")
    if calls := written.get("tool_calls"):
        if role != "assistant" or not isinstance(calls, list):
            raise ValueError("tool_calls must be a list, in a message of the assistant's")
        message["tool_calls"] = list(map(_call, calls))
    return message


def read_tool(written: Any) -> Json:
    match written:
        case {"type": "function", "function": {"name": str(name)} as function} if _TOOL_NAME.fullmatch(name):
            kept = {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}
            _schema(kept.get("parameters", {}), "parameters")
            if not isinstance(kept.get("description", ""), str):
                raise ValueError("a description must be a string")
            return {"type": "function", "function": kept}
    raise ValueError("only function tools are supported, each with a name of letters, digits and _ - . : /")


def read_format(written: Any) -> Json | None:
    """The schema that an answer must fit."""
    match written:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": dict(named)}:
            return _schema(named.get("schema", {}), "the schema")
    raise ValueError("its type must be text, json_object, or json_schema with a json_schema")


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from texts_in(each)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("each message needs content: a string, or a list of text parts")
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, dict) else part
            raise ValueError(f"content of the type {brief(kind)} is not supported, only text")
    return "\n".join(part["text"] for part in content)


def _call(written: Any) -> Json:
    match written:
        case {"id": str(call_id), "function": {"name": str(name), "arguments": str(arguments)}}:
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    raise ValueError("each tool call needs an id, and a function with a name and its arguments as JSON text")


def _schema(written: Any, name: str) -> Json:
    if not isinstance(written, dict):
        raise ValueError(f"{name} must be a JSON schema, as an object")
    level: list[Any] = [written]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (each for one in level for each in (one.values() if isinstance(one, dict) else one))
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return written
    raise ValueError(f"{name} is nested more deeply than the limit of {MAX_SCHEMA_DEPTH} levels")
