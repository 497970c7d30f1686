"""Finding calls in a model's text, and showing it tools."""

import asyncio
import json
import random
import shutil

import pytest
import transformers

from control_plane.gateway.frontends.openai.choices import Delta
from control_plane.gateway.frontends.openai.tool_calls import CallParser
from control_plane.gateway.models.chat_template import Conversation
from control_plane.gateway.models.tokenizer import TextCodec
from tests.support.checkpoints import TOOL_TEMPLATE

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("go", "go_on")]
ODD = '{"to": "a \\"}\\\\", "by": {"bus": [1]}}'


@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        (f'<tool_call>\n{{"name": "go", "arguments": {ODD}}}\n</tool_call>', "", [("go", ODD)]),
        (
            'Off.<tool_call>{"name":"go_on","arguments":{}}</tool_call>\n<tool_call>{"name":"go","arguments":{}}</tool_call>',
            "Off.",
            [("go_on", "{}"), ("go", "{}")],
        ),
        (
            '[TOOL_CALLS] [{"name": "go", "arguments": {}}, {"name": "go", "arguments": {"a": 1}}]',
            "",
            [("go", "{}"), ("go", '{"a": 1}')],
        ),
        ('{\n  "name": "go",\n  "parameters": {"a": 1}\n} Done.', "Done.", [("go", '{"a": 1}')]),
        ('{"name": "go", "arguments": {"cut', "", [("go", '{"cut')]),
        *(
            (plain, plain, [])
            for plain in ('a < b [1] {"name": "stay", "arguments": {}}', '<tool_call>{"name": "go', "[")
        ),
    ],
)
def test_calls_are_found_however_the_text_is_cut(written, text, calls):
    dice = random.Random(0)
    for is_parallel, most in [(False, 5), (True, 1), (True, 999), *[(True, 9)] * 30]:
        parser, pieces, at = CallParser(TOOLS, is_parallel=is_parallel), [], 0
        while at < len(written):
            pieces += parser.push(
                written[at : (at := at + dice.randint(1, most))], is_last=at >= len(written)
            )
        whole = Delta(0, pieces)
        assert whole.text == text
        assert [(call.name, call.arguments) for call in whole.calls] == calls[: None if is_parallel else 1]


def test_plain_text_is_not_held_back():
    assert "".join(CallParser(TOOLS, is_parallel=True).push("if a < b {x")) == "if a < b {x"


def test_tools_and_their_calls_are_written_as_transformers_writes_them(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "checkpoint")
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)

    def messages(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "go", "arguments": arguments}}
        return [
            {"role": "user", "content": "the bus"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "late"},
        ]

    def tokens(arguments, tools):
        return asyncio.run(
            TextCodec(folder).chat_prompt(Conversation(messages(json.dumps(arguments)), tools))
        )[1]

    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages({"to": "é"}), TOOLS, add_generation_prompt=True, return_dict=False
    )
    assert tokens({"to": "é"}, TOOLS) == theirs
    with_marks = tokens(
        {"</s>": "</s>"}, [{"type": "function", "function": {"name": "go", "description": "</s>"}}] * 2
    )
    assert with_marks.count(1) == theirs.count(1)
