"""An LLM on Headway's own engine, which reports each step."""
