"""The numeric operators of classical machine learning."""

DOMAIN = "ai.onnx.ml"
