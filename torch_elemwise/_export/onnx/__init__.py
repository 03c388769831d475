"""Our ops in standard ONNX ops."""
