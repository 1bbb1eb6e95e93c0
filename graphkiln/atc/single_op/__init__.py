"""ATC's single-operator files, each element of which becomes a small ONNX model."""
