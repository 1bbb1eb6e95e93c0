"""What each TensorFlow operator is in ONNX-level nodes."""

from graphkiln.pipeline.frontends.tensorflow.translate import (  # noqa: F401  (they register)
    arrays,
    checks,
    control,
    lists,
    maths,
    nn,
)
from graphkiln.pipeline.frontends.tensorflow.translate.registry import TRANSLATIONS, translate_node

__all__ = ["TRANSLATIONS", "translate_node"]
