"""OpenAI's requests and errors. An option that would change the answer is honoured, or refused by name."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from control_plane.errors import brief
from control_plane.gateway.errors import Invalid, NotFound, RequestError
from control_plane.gateway.frontends.json_text import utf8
from control_plane.gateway.frontends.openai.messages import (
    Json,
    read_format,
    read_message,
    read_tool,
    texts_in,
)
from control_plane.gateway.models.chat_template import Conversation
from control_plane.gateway.models.tokenizer import BYTES_PER_TOKEN
from control_plane.gateway.requests.request import Message
from control_plane.model_contract.sampling import MAX_LOGPROBS

MAX_CHOICES = 128
MAX_INPUTS = 2048
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_TEXT_CHARACTERS = 4_000_000
PRIORITIES = {"priority": 1, "fast": 1, "default": 2, "flex": 3}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Options that are not supported, or not on every route, with the values at which they change nothing.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "background": (False,),
}
# Options that never affect an answer.
_IGNORED = frozenset(
    (
        "user",
        "metadata",
        "store",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "parallel_tool_calls",
        "prediction",
    )
)
_SAMPLED = {
    *("temperature", "top_p", "top_k", "min_p", "stop", "ignore_eos", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
}
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Likeliest = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
# As in vLLM, -1 is the model's own limit.
_Truncation = Annotated[int, Field(ge=-1)]


class BaseBody(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    model: str
    service_tier: Literal["auto", "scale", "priority", "fast", "default", "flex"] = "auto"

    @property
    def priority(self) -> int:
        return PRIORITIES.get(self.service_tier, 0)

    @model_validator(mode="before")
    @classmethod
    def _supported_options_only(cls, written: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in written.items() if value is not None}
        for key in given.keys() - cls.model_fields.keys() - _IGNORED:
            # A logprobs of 0 does ask for something.
            if given[key] not in _HARMLESS.get(key, ()) and not (key == "logprobs" and given[key] is False):
                raise Invalid(f"the option {brief(key)} is not supported: leave it out", parameter=key[:60])
        return given


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerationBody(BaseBody):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: int | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    stop: (
        Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] | None
    ) = None
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @property
    def likeliest(self) -> int | None:
        """How many tokens' logprobs are wanted beside the chosen one's, if any are."""
        raise NotImplementedError

    def options(self, max_tokens: int | None) -> dict[str, Any]:
        chosen = self.model_dump(include=_SAMPLED, exclude_defaults=True)
        if self.top_p == 0:
            chosen |= {"top_p": 1.0, "temperature": 0}
        if self.likeliest is not None:
            chosen["logprobs"] = self.likeliest
        return chosen | {"max_tokens": max_tokens}


def _check_texts(texts: list[Any], name: str, copies: int = 1, counted: str = "in all its choices") -> None:
    """Each is a string, or a list of token ids."""
    size = sum(len(text) if isinstance(text, str) else BYTES_PER_TOKEN * len(text) for text in texts)
    if size * copies > MAX_TEXT_CHARACTERS:
        raise Invalid(
            f"{name}, {counted}, is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters",
            parameter=name,
        )
    for text in texts:
        if isinstance(text, str):
            utf8(text, name)


class Chat(GenerationBody):
    messages: Annotated[
        list[Annotated[Message, BeforeValidator(read_message)]], Field(min_length=1, max_length=MAX_MESSAGES)
    ]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    logprobs: bool = False
    top_logprobs: _Likeliest = 0
    tools: Annotated[list[Annotated[Json, BeforeValidator(read_tool)]], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None

    @field_validator("response_format")
    @classmethod
    def _is_a_format(cls, written: Json) -> Json:
        read_format(written)
        return written

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise Invalid("top_logprobs needs logprobs to be true", parameter="top_logprobs")
        if self.must_call and not self.callable_tools:
            raise Invalid(
                "tool_choice asks for a call, but tools has no such function", parameter="tool_choice"
            )
        _ = self.conversation
        return self

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def answer_schema(self) -> Json | None:
        return read_format(self.response_format) if self.response_format else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> list[Json]:
        match self.tool_choice:
            case "none":
                return []
            case "auto" | "required":
                return self.tools
            case {"type": "function", "function": {"name": name}}:
                return [tool for tool in self.tools if tool["function"]["name"] == name][:1]
        raise Invalid("tool_choice must be none, auto, required or a function", parameter="tool_choice")

    @cached_property
    def conversation(self) -> Conversation:
        """A model that may not call a tool is not shown it."""
        texts = list(texts_in([self.messages, self.tools, self.response_format]))
        _check_texts(texts, "messages", self.n)
        return Conversation(self.messages, self.callable_tools, self.must_call, sum(map(len, texts)))

    @property
    def chat_fields(self) -> Json:
        names = ["tools", "tool_choice", "parallel_tool_calls"] if self.tools else []
        return {
            name: getattr(self, name) for name in (*names, "response_format") if name in self.model_fields_set
        }


def _several(written: Any) -> Any:
    """One text, or one list of token ids, becomes a list of them."""
    is_ids = isinstance(written, list) and written and type(written[0]) is int
    items = [written] if isinstance(written, str) or is_ids else written
    if not isinstance(items, list) or not 0 < len(items) <= MAX_INPUTS:
        raise ValueError(f"must be a string, a list of token ids, or a list of 1 to {MAX_INPUTS} of either")
    for item in items:
        if not (
            isinstance(item, str)
            or (isinstance(item, list) and all(type(t) is int and 0 <= t < 2**31 for t in item))
        ):
            raise ValueError("must hold strings, or lists of token ids")
        if not item:
            raise ValueError("must not be empty")
    return items


Texts = Annotated[list[Any], BeforeValidator(_several)]


class Completion(GenerationBody):
    prompt: Texts
    echo: bool = False
    logprobs: _Likeliest | Literal[False] = False

    @property
    def likeliest(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    @model_validator(mode="after")
    def _few_enough(self) -> Self:
        if self.echo and self.likeliest is not None:
            raise Invalid("the logprobs of a prompt are not supported: leave echo out", parameter="echo")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"prompts times n must be at most {MAX_CHOICES}")
        _check_texts(self.prompt, "prompt", self.n)
        return self


class Embeddings(BaseBody):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: _Truncation = 0

    @model_validator(mode="after")
    def _valid_text(self) -> Self:
        _check_texts(self.input, "input")
        return self


def _document(written: Any) -> str:
    text = written["text"] if isinstance(written, dict) and written.keys() == {"text"} else written
    if not isinstance(text, str):
        raise ValueError('must be a string, or an object with only a "text"')
    if not text:
        raise ValueError("must not be empty")
    return text


class Rerank(BaseBody):
    """Not OpenAI's own, but the shape that Cohere, Jina and vLLM share."""

    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[
        list[Annotated[str, BeforeValidator(_document)]], Field(min_length=1, max_length=MAX_INPUTS)
    ]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 means all
    return_documents: bool = True
    truncate_prompt_tokens: _Truncation = 0

    @model_validator(mode="after")
    def _valid_text(self) -> Self:
        texts = [self.query] * len(self.documents) + self.documents
        _check_texts(texts, "documents", counted="with the query once for each")
        return self


class Transcription(BaseBody):
    """The fields of a form, so all but the file are strings."""

    file: bytes
    language: str = ""
    response_format: Literal["json", "verbose_json", "text"] = "json"
    temperature: str = "0"
    stream: str = "false"

    @model_validator(mode="after")
    def _greedy_and_whole(self) -> Self:
        if self.temperature.strip("0") not in ("", "."):
            raise Invalid(
                "a temperature other than 0 is not supported: leave it out", parameter="temperature"
            )
        if self.stream.lower() != "false":
            raise Invalid("the option 'stream' is not supported: leave it out", parameter="stream")
        return self


Body = TypeVar("Body", bound=BaseBody)
Checked = TypeVar("Checked", bound=BaseModel)


def checked_body(kind: type[Checked], written: dict[str, Any]) -> Checked:
    try:
        return kind.model_validate(written)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        problem = str(first["ctx"]["error"]) if first["type"] == "value_error" else first["msg"]
        raise Invalid(f"{key}: {problem}" if key else problem, parameter=key or None) from None


def error_body(error: RequestError) -> dict[str, Any]:
    if error.body is not None:
        return error.body
    kind = _ERROR_TYPES.get(
        error.http_status, "invalid_request_error" if error.http_status < 500 else "server_error"
    )
    code = "model_not_found" if isinstance(error, NotFound) and error.parameter == "model" else error.reason
    return {"error": {"message": str(error), "type": kind, "param": error.parameter, "code": code}}
