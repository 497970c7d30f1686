"""Headway in front of a real vLLM, and inside it."""
