"""An LLM's step on the CPU, in one call to the C library in `c/`."""
