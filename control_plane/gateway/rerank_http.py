"""`/v1/rerank`, in the shape that Cohere, Jina and vLLM share."""

import math
import uuid
from functools import partial

from control_plane.gateway import json_tensors, openai_http, openai_work, tensors
from control_plane.gateway.frontends.exchange import Exchange, to_json
from control_plane.gateway.openai_requests import Rerank

# Past this, the exponential overflows.
_MAX_LOGIT = 700


async def rerank(exchange: Exchange) -> None:
    body = await openai_http.read(exchange, Rerank)
    with await openai_http.submit(exchange, body, partial(openai_work.rerank_work, body)) as reply:
        events = await reply.collect()
    logits: list[float] = []
    for event in sorted(events, key=lambda each: each.part):
        tensor = next(output for output in event.response.outputs if output.name == "score")
        logits += json_tensors.decode_values(
            tensors.raw_output(event.response, "score") or b"", tensor.datatype
        )
    # By logit, since the relevance of good documents rounds to 1.
    ranked = sorted(range(len(body.documents)), key=lambda index: -logits[index])
    results = [
        {"index": index, "relevance_score": 1 / (1 + math.exp(min(-logits[index], _MAX_LOGIT)))}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in ranked[: body.top_n or None]
    ]
    source = reply.flight.source
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(source.prompt_tokens))
    answer = {"id": f"rerank-{uuid.uuid4().hex}", "model": source.model, "results": results, "usage": usage}
    await exchange.respond(to_json(answer), headers=reply.headers)
