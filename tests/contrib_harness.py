"""Models of ONNX Runtime's own operators, and quantized data."""

import ml_dtypes
import numpy as np
from onnx import helper

from tests.ops_harness import model_of
from tests.support import build, reference


def contrib_model(inputs, body, **constants):
    """Like `model_of`, with `ms.` for the domain com.microsoft."""
    model = model_of(inputs, body.replace("ms.", "com.microsoft."), **constants)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def assert_nearly_same_codes(model, feeds):
    """Float arithmetic in another order may round a near tie the other way, but only rarely."""
    with build(model) as compiled:
        got = compiled.run(feeds)
    for name, wanted in reference(model, feeds).items():
        assert (got[name].dtype, got[name].shape) == (wanted.dtype, wanted.shape), name
        errors = abs(got[name].astype(int) - wanted)
        assert errors.max() <= 1, name
        assert errors.mean() < 0.01, name
