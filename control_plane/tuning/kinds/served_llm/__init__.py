"""An LLM behind an OpenAI-compatible server, which Headway starts or finds running."""
