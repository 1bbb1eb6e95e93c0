import numpy as np

from tests.ops_harness import model_of
from tests.support import check, normal


def test_determinants_with_pivoting_and_singular_matrices():
    awkward = np.float32([[[0, 1], [2, 0]], [[1, 2], [2, 4]], [[0, 1], [0, 3]]])
    inputs = [awkward, normal(1, 1, 1), normal(4, 7, 7)]
    check(model_of("float[n,m,m] x", "y = Det(x)"), *({"x": x} for x in inputs))
