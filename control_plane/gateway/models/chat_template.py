"""Writes a conversation and its tools as a checkpoint's chat template has them."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import pydantic_core

from control_plane.gateway.errors import Invalid
from control_plane.gateway.requests.request import Message

_HOW_TO_CALL = 'Call one of these functions, by answering {"name": NAME, "arguments": ARGUMENTS} in JSON.'


class Conversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    must_call: bool = False
    characters: int = 0  # in all its texts


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        settings_file, template_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        settings = json.loads(settings_file.read_text(encoding="utf-8")) if settings_file.exists() else {}
        written = settings.get("chat_template") or []
        if template_file.exists():
            written = template_file.read_text(encoding="utf-8")
        named = (
            {"default": written} if isinstance(written, str) else {t["name"]: t["template"] for t in written}
        )
        plain, environment = named.get("default"), _environment()
        for_tools = named.get("tool_use", plain)
        self._plain, self._for_tools = (environment.from_string(t) if t else None for t in (plain, for_tools))
        self.knows_tools = "tools" in jinja2.meta.find_undeclared_variables(
            environment.parse(for_tools or "")
        )
        self._tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

    def render(self, conversation: Conversation, defuse: Callable[[str], str]) -> str:
        """`defuse` is applied to every text of the user's."""
        if self.knows_tools:
            messages, tools = list(map(_with_parsed_arguments, conversation.messages)), conversation.tools
        else:
            messages, tools = list(_without_tools(conversation)), ()
        if not (template := self._for_tools if tools else self._plain):
            raise Invalid(
                "the model's checkpoint has no chat template: use /v1/completions", parameter="model"
            )
        given = _mapped({"messages": messages, "tools": list(tools) or None}, defuse)
        try:
            return template.render(**given, add_generation_prompt=True, **self._tokens)
        except (jinja2.TemplateError, TypeError, RecursionError) as error:
            raise Invalid(
                f"the model's chat template refused the messages: {error}", parameter="messages"
            ) from None


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _mapped(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_mapped(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's clients send them as JSON text, and templates expect an object."""
    if "tool_calls" not in message:
        return message
    calls = [call | {"function": _parsed(call["function"])} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _parsed(function: dict[str, str]) -> dict[str, Any]:
    # A model may have written them badly, or been cut off.
    with contextlib.suppress(ValueError):
        return function | {"arguments": pydantic_core.from_json(function["arguments"] or "{}")}
    return function


def _without_tools(conversation: Conversation) -> Iterator[Message]:
    """For a template that would drop or refuse them, calls and their results become plain turns."""
    messages = list(conversation.messages)
    if conversation.must_call:
        listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
        own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        yield {"role": "system", "content": "\n".join([*own, _HOW_TO_CALL, *listed])}
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            yield {"role": "user", "content": "\n".join(f"The result: {one['content']}" for one in group)}
            continue
        for message in group:
            if calls := message.get("tool_calls"):
                written = (json.dumps(_parsed(call["function"]), ensure_ascii=False) for call in calls)
                yield {
                    "role": "assistant",
                    "content": "\n".join(filter(None, [message["content"], *written])),
                }
            else:
                yield message


class _GenerationTag(jinja2.ext.Extension):
    """It marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> jinja2.Environment:
    """A checkpoint's template is a stranger's code. The settings are those that `transformers` uses."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals.update(
        raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment
