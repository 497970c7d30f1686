"""Starting Triton, talking to it, and its model repository."""
