"""What goes into each step of an LLM."""
