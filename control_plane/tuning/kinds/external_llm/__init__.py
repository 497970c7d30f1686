"""An LLM that shows nothing of its steps, such as vLLM."""
