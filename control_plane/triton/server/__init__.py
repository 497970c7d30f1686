"""Starting a Triton of our own, and loading its models."""
