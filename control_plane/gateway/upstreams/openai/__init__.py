"""Servers that speak OpenAI's protocol: vLLM, llama.cpp's server, SGLang, or a hosted API."""
