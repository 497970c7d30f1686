"""The LLM engine. It knows nothing of Triton, and leaves the arithmetic to a `Runtime`."""
