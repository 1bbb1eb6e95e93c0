"""ONNX Runtime's own operators, which its optimiser and its quantiser write into models."""

DOMAIN = "com.microsoft"
