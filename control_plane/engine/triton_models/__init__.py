"""The parts of Headway's models that talk to Triton's Python backend."""
