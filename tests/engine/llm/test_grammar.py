"""Structured output, from a model whose weights are random, and so would write no JSON by itself."""

import json
import random
import threading

import jsonschema
import pytest

from control_plane.engine.llm.engine import LlmEngine
from control_plane.engine.llm.grammar import Grammars
from control_plane.errors import BadInput
from control_plane.model_contract.hints import SchedulingHints
from control_plane.model_contract.sampling import parse_sampling
from tests.support.clients import greedy


class Answer:
    def __init__(self, engine, **written):
        self.text, self.tokens, self.ending, self.steps = "", [], None, []
        engine.submit([5, 6, 7], parse_sampling(written), SchedulingHints(), self)

    def is_cancelled(self):
        return False

    def output(self, output):
        self.text, self.ending = self.text + output.text, output.finish_reason
        self.tokens.append(output.token)

    def fail(self, error):
        self.ending = error


def drain(engine):
    engine.grammars.close()
    while not engine.idle:
        engine.step()


def schema_of(dice, depth=0):
    low = dice.randint(-50, 50)
    leaves = [
        {"type": "string", "maxLength": dice.randint(0, 9)},
        {"type": "string", "pattern": "^[a-f]{2}-[0-9]{1,3}$"},
        {"type": "string", "format": dice.choice(["date", "uuid"])},
        {"type": "integer", "minimum": low, "maximum": low + dice.randint(0, 500)},
        {"type": "number", "minimum": 0, "maximum": 1},
        {"enum": ["bus", 'a "map"', "é🚌", 3, None]},
        {"type": ["boolean", "null"]},
        {"$ref": "#/$defs/stop"},
    ]
    kind = dice.choice(["object", "array", "any", *["leaf"] * depth]) if depth < 3 else "leaf"
    if kind == "leaf":
        return dice.choice(leaves)
    inner = [schema_of(dice, depth + 1) for _ in range(dice.randint(1, 3))]
    if kind == "array":
        return {"type": "array", "items": inner[0], "minItems": len(inner) - 1, "maxItems": 3}
    if kind == "any":
        return {"anyOf": inner}
    properties = dict(zip(["name", "to town", "ü"], inner, strict=False))
    required = [name for name in properties if dice.random() < 0.7]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


@pytest.mark.parametrize("runtime", ["native", "onnx"])
def test_every_answer_that_finishes_is_valid_and_free_ones_share_its_steps(
    tiny_repository, reference, runtime
):
    engine, dice = LlmEngine(tiny_repository.weights_folder("chat"), {"runtime": runtime}), random.Random(0)
    schemas = [schema_of(dice) | {"$defs": {"stop": {"const": [1, "x"]}}} for _ in range(150)]
    free = Answer(engine, **greedy(40))
    answers = [
        Answer(engine, structured_outputs={"json": schema}, max_tokens=300, seed=seed, temperature=seed % 3)
        for seed, schema in enumerate(schemas)
    ]
    drain(engine)
    assert {answer.ending for answer in answers} <= {"stop", "length"}
    finished = [
        (answer, schema) for answer, schema in zip(answers, schemas, strict=True) if answer.ending == "stop"
    ]
    assert len(finished) > 120
    for answer, schema in finished:
        jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())
    assert free.tokens == reference.greedy([5, 6, 7], 40)
    assert {step[0] for step in free.steps} & {step[0] for answer in answers for step in answer.steps}


def test_a_schema_that_is_slow_or_bad_holds_up_no_other_request(tiny_repository, monkeypatch):
    compile_schema, may_end = Grammars._compile, threading.Event()
    monkeypatch.setattr(Grammars, "_compile", lambda *given: may_end.wait() and compile_schema(*given))
    engine = LlmEngine(tiny_repository.weights_folder("chat"), {})
    slow, *bad = (
        Answer(engine, structured_outputs={"json": schema})
        for schema in (
            {"const": 7},
            {"type": "bus"},
            {"$ref": "#/absent"},
            {"type": "array", "uniqueItems": True},
        )
    )
    free = Answer(engine, **greedy(3))
    while not engine.idle:
        engine.step()
    may_end.set()
    assert (free.ending, slow.tokens) == ("length", [])
    drain(engine)
    assert (slow.text, slow.ending) == ("7", "stop")
    for answer, word in zip(bad, ("bus", "absent", "uniqueItems"), strict=True):
        assert isinstance(answer.ending, BadInput) and word in str(answer.ending)
