"""ONNX Runtime as the reference that a built model is verified against."""
