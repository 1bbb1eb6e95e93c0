import numpy as np
import pytest

from tests.kernel_harness import SIXTEEN_LANES, TARGET, guarded
from tests.matmul_harness import assert_close, call, normal


@pytest.mark.parametrize("target", [TARGET, SIXTEEN_LANES], ids=["host", "sixteen-lanes"])
@pytest.mark.parametrize("rows", [1, 23])
def test_nibbles_times_bytes_stay_inside_their_arrays(rows, target):
    depth, block, columns, panel = 96, 32, 37, target.panel
    stored = columns + -columns % panel
    codes = np.random.default_rng(0).integers(0, 256, (stored, depth // 2), np.uint8)
    scales = normal(stored, depth // block)
    a = np.rint(normal(rows, depth) * 30).clip(-127, 127)
    a[:, ::block] = 127  # So that each block's scale is 1, and rounding changes nothing.

    def in_panels(x):
        return guarded(x.reshape(-1, panel, x.shape[1]).swapaxes(1, 2))

    c = guarded(np.zeros((rows, columns), np.float32))
    fields = {"rows": rows, "depth": depth, "columns": columns, "block": block}
    fields |= {"a": guarded(a), "a_stride": depth, "c": c, "c_stride": columns}
    fields |= {"codes": in_panels(codes.view(np.uint32)), "scales": in_panels(scales)}
    call("nibble_gemm", fields, threads=2, target=target)
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(stored, depth)
    assert_close(c, a @ ((nibbles - 8.0) * scales.repeat(block, 1))[:columns].T)
