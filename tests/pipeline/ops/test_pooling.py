import numpy as np
import pytest

from tests import support
from tests.ops_harness import check_sizes, lines, model_of

WINDOWS = [
    "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]",
    "kernel_shape=[3, 2], strides=[2, 3], pads=[0, 1, 1, 1], ceil_mode=1",
    "kernel_shape=[4, 3], dilations=[1, 2], pads=[1, 2, 0, 1]",
    'kernel_shape=[2, 2], auto_pad="SAME_UPPER"',
    'kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_LOWER"',
]


@pytest.mark.parametrize(
    "node", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<p=3, "]
)
def test_windows_at_free_sizes(node):
    model = model_of("float[n,3,h,w] x", lines(node + "{}>(x)", WINDOWS))
    check_sizes(model, {"n": 2, "h": 9, "w": 12}, {"n": 1, "h": 4, "w": 5})


def test_global_pools_and_other_ranks():
    body = lines("{}(x)", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
    body += "a = MaxPool<kernel_shape=[2, 2, 3]>(x) \n b = AveragePool<kernel_shape=[5]>(line)"
    support.check(model_of("float[2,3,4,5,6] x, float[1,2,20] line", body))


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_finds_the_first_of_equal_maxima(order):
    body = f"y, where = MaxPool<{WINDOWS[0]}, storage_order={order}>(x)"
    support.check(model_of("int8[2,3,7,6] x", body))


def test_max_pool_keeps_nan_and_ignores_the_padding():
    x = np.array([[[-5, -4, np.nan, -2, -np.inf]]], np.float32)
    model = model_of("float[1,1,5] x", "y = MaxPool<kernel_shape=[2], pads=[1, 1]>(x)")
    with support.build(model) as compiled:
        y = compiled.run({"x": x})["y"]
    np.testing.assert_array_equal(y.ravel(), [-5, -4, np.nan, np.nan, -2, -np.inf])


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("MaxPool<", 20),
        ("LpPool<", 20),
        ("AveragePool<", 17),
        ("AveragePool<count_include_pad=1, ", 17),
        ("AveragePool<count_include_pad=1, ", 20),
    ],
)
def test_windows_longer_than_the_input(node, opset):
    windows = [
        "kernel_shape=[3, 2], strides=[3, 2]",
        "kernel_shape=[5, 3], strides=[3, 2], pads=[1, 0, 1, 0]",
        "kernel_shape=[4, 2], strides=[2, 1]",  # It leaves no rows.
        "kernel_shape=[64, 64], strides=[64, 64], ceil_mode=1",
    ]
    model = model_of("float[1,3,h,w] x", lines(node + "{}>(x)", windows), opset)
    check_sizes(model, {"h": 2, "w": 8}, {"h": 1, "w": 1}, {"h": 7, "w": 2})
