"""The Batch API, through the official SDK."""

import json

from tests.support.clients import eventually

CHAT = "/v1/chat/completions"


def lines_of(bodies, url=CHAT):
    rows = (
        {"custom_id": str(at), "method": "POST", "url": url, "body": body} for at, body in enumerate(bodies)
    )
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def start(client, content, url=CHAT, window="24h", **more):
    raw = content if isinstance(content, bytes) else content.encode()
    file = client.files.create(file=("nightly.jsonl", raw), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window=window, **more)


def once(client, batch, condition):
    return eventually(lambda: condition(seen := client.batches.retrieve(batch.id)) and seen)


def ended(client, batch):
    return once(client, batch, lambda seen: seen.status in ("completed", "failed", "expired", "cancelled"))


def results(client, batch):
    """The lines of its output file and of its error file, by number. Each line is there once."""
    files = [
        [json.loads(line) for line in client.files.content(file_id).content.splitlines()] if file_id else []
        for file_id in (batch.output_file_id, batch.error_file_id)
    ]
    counts = batch.request_counts
    assert sorted(int(row["custom_id"]) for rows in files for row in rows) == list(range(counts.total))
    assert list(map(len, files)) == [counts.completed, counts.failed]
    return [{int(row["custom_id"]): row for row in rows} for rows in files]
