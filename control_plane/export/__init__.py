"""From a checkpoint to a checked ONNX model in a repository."""
