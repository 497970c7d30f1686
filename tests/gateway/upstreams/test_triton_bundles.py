"""A step's tokens come from Headway's LLM in one response, and each reaches its own call once, in order."""

import asyncio
import json
import random
from contextlib import ExitStack

import pytest

from control_plane.engine.triton_models.bundles import BundledText, Bundles
from control_plane.gateway.requests.request import Generation, SubRequest
from control_plane.gateway.upstreams import triton as upstream_module
from control_plane.gateway.upstreams.triton import TritonUpstream
from control_plane.gateway.upstreams.triton_bundles import BundleReader
from control_plane.gateway.upstreams.upstream import Call
from control_plane.model_contract.hints import SchedulingHints
from control_plane.triton.connection import Address
from tests.support.clients import greedy

PROMPTS = ["the bus", "riders who come late", "a long gap", "read a map", "the next one", "wait"]


class Carrier:
    def __init__(self, is_withdrawn=False):
        self.is_withdrawn, self.bundles = is_withdrawn, []

    def carry(self, bundle):
        self.bundles.append(bundle)


@pytest.mark.parametrize("lost_share", [0, 0.2])
@pytest.mark.parametrize("seed", range(10))
def test_tokens_are_passed_on_once_and_in_order_however_bundles_are_overtaken_or_lost(seed, lost_share):
    dice, bundles, reader, wire = random.Random(seed), Bundles(), BundleReader(), Carrier()
    answers = {name: BundledText(bundles, reader.key, name) for name in "abcd"}
    written, read = ({name: [] for name in answers} for _ in range(2))
    for step in range(30):
        for name in dice.sample(list(answers), dice.randint(0, 4)):
            written[name].append(dice.choice(["", '"\\\n', "é🚌", str(step)]))
            answers[name].add(wire, written[name][-1])
        bundles.send()
    with ExitStack() as stack:
        # Nobody waits for the last.
        for name in "abc":
            stack.enter_context(reader.expecting(name, read[name].append))
        late = dice.sample(wire.bundles, len(wire.bundles))
        for _ in range(round((1 - lost_share) * len(late))):
            reader.read(late.pop())
        assert all(read[name] == written[name][: len(read[name]) if late else None] for name in "abc")
        for bundle in [*(answer.whole() for answer in answers.values()), *late]:
            reader.read(bundle)
    assert read == written | {"d": []}


def test_a_bundle_goes_on_a_stream_of_its_own_gateway_that_is_still_read():
    bundles, gone, first, second, other = Bundles(), Carrier(True), Carrier(), Carrier(), Carrier()
    for key, name, carrier in ("k", "gone", gone), ("k", "a", first), ("o", "c", other), ("k", "b", second):
        BundledText(bundles, key, name).add(carrier, name.upper())
    bundles.send()
    bundles.send()
    assert gone.bundles == second.bundles == []
    assert list(map(json.loads, first.bundles)) == [{"a": [0, ["A"]], "b": [0, ["B"]]}]
    assert list(map(json.loads, other.bundles)) == [{"c": [0, ["C"]]}]


@pytest.mark.parametrize("is_understood", [True, False])
def test_answers_are_whole_and_a_token_at_a_time_though_a_mate_is_cancelled(
    backend, reference, monkeypatch, is_understood
):
    if not is_understood:
        monkeypatch.setattr(upstream_module, "BUNDLE", "unknown_to_an_older_engine")
    responses, bundle_in = [], upstream_module.bundle_in
    monkeypatch.setattr(upstream_module, "bundle_in", lambda one: responses.append(one) or bundle_in(one))

    async def answers():
        upstream = TritonUpstream(Address.parse(backend.grpc_address))
        model, chunks = await upstream.describe("chat"), [[] for _ in range(len(PROMPTS) + 1)]

        def start(prompt, count, own):
            request = SubRequest(None, Generation(prompt.encode(), None, greedy(count)), 1, 1, streams=True)
            return asyncio.create_task(
                upstream.infer(Call(model, request, SchedulingHints(), (), own.append))
            )

        oldest = start("the", 4000, chunks[-1])
        others = [start(prompt, 100, own) for prompt, own in zip(PROMPTS, chunks, strict=False)]
        while not (chunks[0] or others[0].done()):
            await asyncio.sleep(0.001)
        oldest.cancel()
        await asyncio.gather(*others)
        await upstream.close()
        return chunks[:-1]

    for prompt, chunks in zip(PROMPTS, asyncio.run(answers()), strict=True):
        assert "".join(chunk.text for chunk in chunks) == reference.text(reference.greedy(prompt, 100))
        assert [(one.tokens, one.finish_reason) for one in chunks] == [(1, None)] * 99 + [(1, "length")]
        assert chunks[-1].prompt_tokens == len(reference.tokenizer(prompt).input_ids)
    assert any(len(json.loads(bundle_in(one) or "{}")) > 1 for one in responses) == is_understood
