"""The KServe v2 protocol, which Triton speaks."""
