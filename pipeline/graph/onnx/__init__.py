"""Graphs to and from ONNX's messages. ONNX is the operator set of every format's graph."""
