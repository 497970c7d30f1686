"""A request to OpenAI's Responses API, read as the chat that it stands for."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid
from control_plane.gateway.frontends.openai.bodies import MAX_MESSAGES, BaseBody, Chat, checked_body
from control_plane.gateway.frontends.openai.messages import Json

_LOGPROBS = "message.output_text.logprobs"
# The chat's fields that a client knows by another name.
_NAMES = {"messages": "input", "response_format": "text.format"}


class ResponseBody(BaseBody):
    input: str | Annotated[list[Json], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_logprobs: int = 0
    include: list[str] = Field(default_factory=list)
    tools: list[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    stream_options: Json | None = None
    metadata: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _makes_a_chat(self) -> Self:
        """Now, since a large body is read in another process."""
        _ = self.chat
        return self

    @cached_property
    def chat(self) -> Chat:
        if self.text.get("verbosity") not in (None, "medium"):
            raise Invalid("text.verbosity is not supported: leave it out", parameter="text.verbosity")
        same = {"model", "temperature", "top_p", "parallel_tool_calls", "truncation", "stream"}
        written = self.model_dump(include=same) | {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [_nested(tool, "function") for tool in self.tools],
            "tool_choice": _nested(self.tool_choice, "function"),
            "response_format": _nested(self.text.get("format"), "json_schema"),
        }
        if _LOGPROBS in self.include or self.top_logprobs:
            written |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        try:
            return checked_body(Chat, written)
        except Invalid as error:
            key = error.parameter or ""
            if not (name := _NAMES.get(key.partition(".")[0])):
                raise
            raise Invalid(str(error).replace(key, name, 1), parameter=name) from None

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            match item.get("type", "message"):
                case "message":
                    messages.append({"role": item.get("role"), "content": _parts(item.get("content"))})
                case "function_call":
                    if not messages or messages[-1]["role"] != "assistant":
                        messages.append({"role": "assistant"})
                    messages[-1].setdefault("tool_calls", []).append(
                        {"id": item.get("call_id"), "function": item}
                    )
                case "function_call_output":
                    content = _parts(item.get("output"))
                    messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
                case "reasoning":
                    pass
                case kind:
                    raise Invalid(
                        f"input: items of the type {brief(kind)} are not supported", parameter="input"
                    )
        return messages


def _nested(written: Any, kind: str) -> Any:
    """Chat puts under the type's name what stands beside the type here."""
    return (
        {"type": kind, kind: written}
        if isinstance(written, dict) and written.get("type") == kind
        else written
    )


def _parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [
        part | {"type": "text"}
        if isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
        else part
        for part in content
    ]
