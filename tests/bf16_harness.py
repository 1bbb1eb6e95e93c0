"""The targets on which the bfloat16 kernels are tested, and NumPy's model of their rounding."""

from dataclasses import replace

import numpy as np
import pytest

from graphkiln.pipeline.engines.cpu.kernels.bf16.call import computes_in_bf16
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.pipeline.graph.dtypes import BFLOAT16
from graphkiln.pipeline.graph.model import Arithmetic
from tests.amx_harness import on_tile_model
from tests.kernel_harness import TARGET

WITH_BF16 = [name for name, each in TARGETS.items() if computes_in_bf16(Arithmetic.BF16, each)]
needs_bf16 = pytest.mark.skipif(TARGET.name not in WITH_BF16, reason="needs bfloat16 instructions")
WITHOUT_BF16 = {"x86_64": "x86-64-v3", "aarch64": "aarch64"}[TARGET.architecture]
UNITS = {"host": TARGET}
if TARGET.may_have("amx_bf16"):
    UNITS["tile model"] = on_tile_model(TARGET)
    if TARGET.name != "x86-64-v4-bf16":  # The host has tiles of its own.
        vectors = tuple(name for name in TARGET.cpu_features if not name.startswith("amx"))
        UNITS["vectors"] = replace(TARGET, cpu_features=vectors)
each_unit = pytest.mark.parametrize("target", UNITS.values(), ids=UNITS)


def rounded(array):
    return stored(array, narrow=True).astype(np.float32)


def stored(array, narrow):
    with np.errstate(invalid="ignore"):  # For a signalling NaN.
        return array.astype(BFLOAT16.numpy if narrow else np.float32)


def assert_rounds_to(actual, expected, slack=0):
    """Allow for fp32 sums, for `slack`, and for half of the last place of a narrow result."""
    finite, got = np.isfinite(expected), actual.astype(float)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    sizes = abs(np.where(finite, expected, 0))
    limit = slack + 1e-5 * sizes.max(initial=0)
    limit += (sizes + limit) * 2.0**-8 * (actual.dtype == BFLOAT16.numpy)
    assert (abs(got - expected) <= limit)[finite].all()
