"""LangChain and LiteLLM with their defaults, in their own environment. It takes a URL and an audio file."""

import sys
from pathlib import Path
from typing import Literal

import litellm
import pydantic
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAIEmbeddings


class Weather(pydantic.BaseModel):
    """Gets the weather in a city."""

    city: Literal["Oslo", "Lima"]


url, audio = sys.argv[1:]
question = "What is the weather in Oslo?"
for uses_responses in (False, True):
    chat = ChatOpenAI(
        model="chat",
        base_url=url,
        api_key="none",
        max_tokens=60,
        temperature=0,
        use_responses_api=uses_responses,
    )
    assert chat.invoke(question).text and len(list(chat.stream(question))) > 1
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Weather, method=method).invoke(question), Weather)
    asked = chat.bind_tools([Weather], tool_choice="any").invoke(question)
    turns = [HumanMessage(question), asked, ToolMessage("Rain.", tool_call_id=asked.tool_calls[0]["id"])]
    assert chat.bind_tools([Weather]).invoke(turns).usage_metadata["output_tokens"]
embedder = OpenAIEmbeddings(model="embed", base_url=url, api_key="none", check_embedding_ctx_length=False)
assert len(embedder.embed_documents(["a", "b"])) == 2

where = {"api_base": url, "api_key": "none"}
ask = {"model": "openai/chat", "messages": [{"role": "user", "content": question}], "max_tokens": 60, **where}
tools = [{"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}]
assert len(list(litellm.completion(**ask, stream=True))) > 1
Weather.model_validate_json(litellm.completion(**ask, response_format=Weather).choices[0].message.content)
called = litellm.completion(**ask, tools=tools, tool_choice="required").choices[0].message
result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Rain."}
assert litellm.completion(**ask | {"messages": [*ask["messages"], called, result]}, tools=tools).choices
assert litellm.embedding(model="openai/embed", input=["a"], **where).data
with Path(audio).open("rb") as file:
    assert litellm.transcription(model="openai/transcribe", file=file, **where).text is not None
