"""OpenAI's Batch API: files of requests that run on spare capacity, and outlast a restart."""
