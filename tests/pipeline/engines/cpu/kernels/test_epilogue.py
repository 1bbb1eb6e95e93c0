import ctypes

import numpy as np
import pytest

from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import epilogue_fields
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from tests.kernel_harness import build, guarded, pointer
from tests.matmul_harness import activate, normal, structure_of


def finish(block, activation, columns):
    """Activate the first columns of a block."""
    result = guarded(block)
    epilogue = structure_of("kiln_epilogue", epilogue_fields(Epilogue(activation, 0.25, 0.5), ""))
    sizes = map(ctypes.c_int64, (block.shape[1], 0, 0, len(block), columns))
    build("epilogue").kiln_epilogue_finish(epilogue, pointer(result), *sizes)
    return result


@pytest.mark.parametrize("activation", Activation)
def test_a_block_of_any_shape_is_activated_and_nothing_beside_it(activation):
    for rows, columns, stride in [(1, 1, 1), (5, 3, 3), (7, 16, 20), (150, 9, 11), (3, 141, 150)]:
        block = normal(rows, stride) * 4
        result = finish(block, activation, columns)
        expected = activate(block[:, :columns].astype(float), activation, 0.25, 0.5)
        np.testing.assert_allclose(result[:, :columns], expected, rtol=1e-6, atol=6e-7)
        np.testing.assert_array_equal(result[:, columns:], block[:, columns:])


@pytest.mark.parametrize("activation", Activation)
def test_an_activation_passes_nan_on_and_reaches_its_limits(activation):
    x = np.array([[np.nan, np.inf, -np.inf, 1e30, -1e30, 400, -400, 0]], np.float32)
    with np.errstate(all="ignore"):
        expected = activate(x.astype(float), activation, 0.25, 0.5)
    np.testing.assert_allclose(finish(x, activation, x.size), expected, rtol=1e-6, atol=1e-12)


def test_a_small_sigmoid_keeps_its_relative_precision():
    x = np.linspace(-80, 30, 50_001, dtype=np.float32)[None]
    expected = activate(x.astype(float), Activation.SIGMOID)
    np.testing.assert_allclose(finish(x, Activation.SIGMOID, x.size), expected, rtol=2e-6)
