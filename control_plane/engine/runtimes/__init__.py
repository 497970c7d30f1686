"""What computes a model: ONNX Runtime or TensorRT."""
