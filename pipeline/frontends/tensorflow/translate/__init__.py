"""What each TensorFlow operator is in ONNX-level nodes."""

from graphkiln.pipeline.frontends.tensorflow.translate import arrays, control, lists, maths, nn
from graphkiln.pipeline.frontends.tensorflow.translate.registry import (
    TRANSLATIONS,
    find_translation,
    translate_node,
)

__all__ = [
    "TRANSLATIONS",
    "arrays",
    "control",
    "find_translation",
    "lists",
    "maths",
    "nn",
    "translate_node",
]
