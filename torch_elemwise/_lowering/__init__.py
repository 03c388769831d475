"""Our ops in terms of the primitives that ATen, ONNX and TensorRT all have."""
