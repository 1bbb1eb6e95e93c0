"""What each TensorFlow operator is in ONNX-level nodes."""

from graphkiln.pipeline.formats.tensorflow.translate import (
    arrays,  # noqa: F401
    checks,  # noqa: F401
    control,  # noqa: F401
    lists,  # noqa: F401
    maths,  # noqa: F401
    nn,  # noqa: F401
)
from graphkiln.pipeline.formats.tensorflow.translate.registry import TRANSLATIONS, translate_node

__all__ = ["TRANSLATIONS", "translate_node"]
