"""ONNX Runtime's own operators, which its optimiser and its quantizer write into models."""

DOMAIN = "com.microsoft"
