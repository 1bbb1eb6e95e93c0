"""PyTorch's exported programs, and models that transformers has saved. Both become ONNX."""
