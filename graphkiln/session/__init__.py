"""A stand-in for ONNX Runtime's InferenceSession, which compiles its model on first use."""
