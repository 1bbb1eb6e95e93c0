import numpy as np
import pytest

from tests.kernel_harness import SIXTEEN_LANES, TARGET, guarded
from tests.matmul_harness import assert_close, call, normal, strides


def laid_out(array, random):
    """Return the same values with their axes in a random order in memory."""
    order = random.permutation(array.ndim)
    return guarded(array.transpose(order)).transpose(np.argsort(order))


@pytest.mark.parametrize("target", [TARGET, SIXTEEN_LANES], ids=["host", "sixteen-lanes"])
def test_any_shapes_and_strides_are_right(target):
    random = np.random.default_rng(0)
    for _ in range(200):
        rows, depth, columns = map(int, random.choice([0, 1, 1, 2, 5, 19, 70, 261], 3))
        a = np.broadcast_to(laid_out(normal(2, 1, rows, depth), random), (2, 3, rows, depth))
        b = np.broadcast_to(laid_out(normal(3, depth, columns), random), (2, 3, depth, columns))
        c = guarded(np.full((2, 3, rows, columns), np.nan, np.float32))
        fields = {"rows": rows, "depth": depth, "columns": columns, "a": a, "b": b, "c": c}
        fields |= {"batch_rank": 2, "batches": (2, 3), "c_stride": columns}
        fields |= {f"{name}_batch_strides": strides(fields[name])[:2] for name in "abc"}
        fields["a_row_stride"], fields["a_step_stride"] = strides(a)[2:]
        fields["b_step_stride"], fields["b_column_stride"] = strides(b)[2:]
        call("matmul", fields, threads=2, target=target)
        assert_close(c, a.astype(float) @ b)
