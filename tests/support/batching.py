"""Makes Triton's batches independent of timing, and reads them from its statistics."""

import queue

from control_plane.triton.configs import set_parameters
from tests.support.clients import eventually


def load_waiting_for(triton, repository, model, rows, **parameters):
    """A batcher that waits for `rows`, so that batches do not depend on timing."""
    config = repository.config(model)
    config.dynamic_batching.preferred_batch_size[:] = [rows]
    config.dynamic_batching.max_queue_delay_microseconds = 60_000_000
    set_parameters(config, **parameters)
    triton.unload(model)
    triton.load(model, config)


def infer_together(triton, model, requests, parameters=None):
    """Each request's result or error. `parameters` has those of each request."""
    replies = [queue.SimpleQueue() for _ in requests]
    for inputs, own, reply in zip(requests, parameters or [None] * len(requests), replies, strict=True):
        triton.client.async_infer(
            model, inputs, lambda result, error, reply=reply: reply.put(error or result), parameters=own
        )
    return [reply.get(timeout=120) for reply in replies]


def batches(triton, model, rows):
    def read():
        (statistics,) = triton.client.get_inference_statistics(model).model_stats
        return {each.batch_size: each.compute_infer.count for each in statistics.batch_stats}

    # Triton counts a batch after it has sent its answers.
    eventually(lambda: sum(size * count for size, count in read().items()) >= rows)
    return read()
