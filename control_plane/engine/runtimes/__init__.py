"""What computes a model: Headway's native step, ONNX Runtime or TensorRT."""
