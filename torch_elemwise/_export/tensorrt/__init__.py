"""Our ops on TensorRT's native layers. rules.py and report.py work without TensorRT."""
