"""Answers a question from a few notes: embed to find candidates, rerank them, and let the LLM answer.

    headway serve --model chat --model embed --model rerank
    python examples/ask.py "When does the last ferry leave?"

It needs only the standard library. If the gateway has tenants, set HEADWAY_KEY.
"""

import argparse
import json
import os
import sys
import urllib.error
import urllib.request

NOTES = [
    "The number 7 bus leaves the station every ten minutes on weekdays.",
    "The last ferry to the island leaves at 11:30 in the evening.",
    "The first ferry of the day leaves at six in the morning.",
    "A day ticket costs 8 euros and is valid on buses, trams and ferries.",
    "Bicycles ride free on trams, except during the rush hour.",
    "Lost property is kept at the central station for thirty days.",
]
CANDIDATES = 4


def post(url: str, **body: object) -> dict:
    headers = {"content-type": "application/json"}
    if key := os.environ.get("HEADWAY_KEY"):
        headers["authorization"] = f"Bearer {key}"
    try:
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode()}")
    except urllib.error.URLError as error:
        sys.exit(f"cannot reach {url} ({error.reason}): start 'headway serve' first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", nargs="?", default="When does the last ferry leave?")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    arguments = parser.parse_args()
    url, question = arguments.url, arguments.question

    # The vectors have a length of 1, so a dot product is a cosine.
    embedded = post(f"{url}/embeddings", model="embed", input=[question, *NOTES])["data"]
    asked, *vectors = (each["embedding"] for each in embedded)
    cosines = [sum(a * b for a, b in zip(asked, vector, strict=True)) for vector in vectors]
    candidates = [note for _, note in sorted(zip(cosines, NOTES, strict=True), reverse=True)[:CANDIDATES]]

    # A reranker reads the question and a note together: it is slower, and more exact.
    (best,) = post(f"{url}/rerank", model="rerank", query=question, documents=candidates, top_n=1)["results"]
    note = candidates[best["index"]]
    print(f"Source ({best['relevance_score']:.2f}): {note}")

    messages = [{"role": "user", "content": f"{note}\n\nAnswer in one sentence: {question}"}]
    answer = post(f"{url}/chat/completions", model="chat", messages=messages, temperature=0, max_tokens=48)
    print(f"Answer: {answer['choices'][0]['message']['content']}")


if __name__ == "__main__":
    main()
