"""Batches on a real Triton, and the files that they read."""

import openai
import pytest

from tests.support.batches import CHAT, ended, lines_of, results, start
from tests.support.checkpoints import reference_embeddings
from tests.support.clients import eventually, greedy

TENANTS = {"us": {"key": "ours", "requests_per_minute": 1, "slas": ["chat"]}, "them": {"key": "theirs"}}
LINE = lines_of([{"model": "chat", "messages": [{"role": "user", "content": "é"}], "max_tokens": 1}])


@pytest.fixture(scope="module")
def front(in_front):
    models = {"chat": {"aliases": ["gpt-4o-mini"], "max_in_flight": 2}}
    with in_front({"tenants": TENANTS, "models": models, "batches": {"storage": "20MB"}}) as started:
        yield started


def test_a_batch_through_its_whole_life(front):
    """Its tenant has a quota of one request a minute, and may use only the most urgent class."""
    client = front.openai("ours")
    bodies = [
        {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": f"stop {at}"}], "stream": True}
        | greedy(5)
        for at in range(20)
    ]
    bodies[7]["max_tokens"], bodies[9]["temperature"] = 9999, -1
    made = start(client, lines_of(bodies), metadata={"job": "<b>é"})
    assert (made.status, made.expires_at - made.created_at) == ("validating", 86_400)
    batch = ended(client, made)
    openai.types.Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.model, batch.metadata) == ("completed", "chat", {"job": "<b>é"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    output, errors = results(client, batch)
    assert {at: row["response"]["status_code"] for at, row in errors.items()} == {7: 400, 9: 400}
    assert errors[7]["response"]["body"]["error"]["code"] == "context_length_exceeded"
    for at in (0, 19):
        direct = front.request(CHAT, bodies[at] | {"stream": False}, key="theirs").json()
        assert output[at]["response"]["body"]["choices"] == direct["choices"]
    prompts = sum(row["response"]["body"]["usage"]["prompt_tokens"] for row in output.values())
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (prompts, 90)
    assert front.metric("headway_requests_total", tenant="us", sla="batch", outcome="ok") >= 18

    file = client.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.bytes) == ("batch_output", len(client.files.content(file.id).content))
    assert file.expires_at - file.created_at == 30 * 86_400
    assert client.files.content(batch.input_file_id).text == lines_of(bodies)
    with pytest.raises(openai.BadRequestError, match="it is completed"):
        client.batches.cancel(batch.id)
    assert client.files.delete(file.id).deleted and not (front.folder / "batches" / file.id).exists()
    assert not list((front.folder / "batches").glob(f"{batch.id}*"))


def test_embeddings_and_responses(front, tiny_bert):
    client, texts = front.openai("theirs"), [f"the bus {'waits ' * count}" for count in range(100)]
    content = lines_of([{"model": "embed", "input": text} for text in texts], "/v1/embeddings")
    output, _ = results(client, ended(client, start(client, content, "/v1/embeddings")))
    for at, vector in enumerate(reference_embeddings(tiny_bert, texts)):
        assert output[at]["response"]["body"]["data"][0]["embedding"] == pytest.approx(vector, abs=1e-5)
    content = lines_of([{"model": "chat", "input": "a", "max_output_tokens": 1}], "/v1/responses")
    assert ended(client, start(client, content, "/v1/responses")).usage.output_tokens == 1


def test_lines_that_begin_alike_run_together(front):
    """In the order of the file, the prefix cache would have lost each beginning before it came again."""
    client, url = front.openai("theirs"), "/v1/completions"
    bodies = [{"model": "chat", "prompt": [20 + at % 12] * 1024 + [at + 40]} | greedy(1) for at in range(120)]
    batch = ended(client, start(client, lines_of(bodies, url), url))
    assert batch.usage.input_tokens_details.cached_tokens == (120 - 12) * 1024


def test_a_tenant_sees_only_its_own(front):
    ours, theirs = front.openai("ours"), front.openai("theirs")
    batches = [ended(ours, start(ours, LINE)) for _ in range(3)]
    assert [one.id for one in ours.batches.list(limit=2)][:3] == [one.id for one in reversed(batches)]
    outputs = [file.id for file in ours.files.list(purpose="batch_output", order="asc", limit=1)]
    assert outputs[-3:] == [one.output_file_id for one in batches]
    batch_id, file_id = batches[0].id, batches[0].input_file_id
    assert not {batch_id, file_id} & {one.id for one in (*theirs.batches.list(), *theirs.files.list())}
    for call in (
        lambda: theirs.batches.retrieve(batch_id),
        lambda: theirs.batches.cancel(batch_id),
        lambda: theirs.batches.create(input_file_id=file_id, endpoint=CHAT, completion_window="24h"),
        *(
            lambda name=name: getattr(theirs.files, name)(file_id)
            for name in ("retrieve", "content", "delete")
        ),
    ):
        with pytest.raises(openai.NotFoundError):
            call()
    assert [
        front.request(path).status for path in ("/v1/files", "/v1/batches", f"/v1/files/{file_id}/content")
    ] == [401] * 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(front, encoding):
    client, text = front.openai("theirs"), "\n" + LINE + " \n\n" + LINE.replace('"0"', '"1"').rstrip()
    batch = ended(client, start(client, text.replace("\n", "\r\n").encode(encoding)))
    assert len(results(client, batch)[0]) == 2


def test_each_bad_line_is_named_and_none_is_run(front):
    client, second = front.openai("theirs"), LINE.replace('"0"', '"1"')
    bad = {
        "invalid_json_line": LINE[:-9] + "\n",
        "duplicate_custom_id": LINE,
        "invalid_custom_id": LINE.replace('"0"', "0"),
        "invalid_method": second.replace("POST", "GET"),
        "mismatched_endpoint": second.replace("chat/", ""),
        "mismatched_model": second.replace('"chat"', '"embed"'),
        "missing_required_parameter": second.replace("body", "bus"),
    }
    batch = ended(
        client, start(client, (LINE + "\n" + "".join(bad.values())).encode() + second.encode("latin-1"))
    )
    assert (batch.status, batch.output_file_id) == ("failed", None)
    assert [(error.line, error.code) for error in batch.errors.data] == list(
        enumerate([*bad, "invalid_encoding"], 3)
    )
    many = lines_of([{"model": "chat"}] * 50_001)
    for content, code in (
        ("\n", "empty_file"),
        (LINE.replace('"chat"', '"gpt"'), "model_not_found"),
        (many, "too_many_tasks"),
    ):
        assert [error.code for error in ended(client, start(client, content)).errors.data] == [code]


def test_uploads_are_checked_limited_and_expire(front):
    files = front.openai("ours").files
    with pytest.raises(openai.BadRequestError, match="purpose must be batch"):
        files.create(file=b"{}", purpose="vision")
    assert front.request("/v1/files", {}, key="ours").status == 400
    large = files.create(file=bytes(12_000_000), purpose="batch")
    assert (large.bytes, files.content(large.id).content) == (12_000_000, bytes(12_000_000))
    with pytest.raises(openai.APIStatusError, match="20,000,000 bytes of storage") as refusal:
        files.create(file=bytes(12_000_000), purpose="batch")
    assert refusal.value.status_code == 413 and files.delete(large.id).deleted
    brief = files.create(
        file=bytes(12_000_000), purpose="batch", expires_after={"anchor": "created_at", "seconds": 1}
    )
    eventually(lambda: brief.id not in [file.id for file in files.list()])
    assert not (front.folder / "batches" / brief.id).exists()
