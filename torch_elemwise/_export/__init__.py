"""Our ops in those of ATen, ONNX and TensorRT."""
