import itertools

import numpy as np
import pytest

from tests.ops_harness import assert_fails, check_sizes, lines, model_of
from tests.support import assert_same, build, check, normal, reference

GRID_SAMPLE = 'GridSample<mode="{}", padding_mode="{}", align_corners={}>(x, grid)'
PADDINGS = ["zeros", "border", "reflection"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode):
    body = lines(GRID_SAMPLE, itertools.product([mode], PADDINGS, [0, 1]))
    model = model_of("float[n,c,h,w] x, float[n,5,a,2] grid", body)
    check_sizes(model, {"n": 2, "c": 3, "h": 6, "w": 7, "a": 9}, dict.fromkeys("nchwa", 2))


def test_grid_sample_of_volumes_stays_inside_them_whatever_the_grid():
    body = lines(GRID_SAMPLE, itertools.product(["linear"], PADDINGS, [0]))
    model = model_of("float[1,2,3,4,5] x, float[1,2,2,3,3] grid", body)
    feeds = {"x": normal(1, 2, 3, 4, 5), "grid": normal(1, 2, 2, 3, 3)}
    with build(model) as compiled:
        assert_same(compiled.run(feeds), wanted := reference(model, feeds))
        feeds["grid"][0, 0, 0] = [[np.nan] * 3, [np.inf] * 3, [-1e30] * 3]
        got = compiled.run(feeds)
    assert_same(*({name: y[:, :, 1] for name, y in each.items()} for each in (got, wanted)))


def test_deformable_convolution():
    model = model_of(
        "float[n,4,h,7] x, float[n,24,o,6] offsets, float[n,12,o,6] mask",
        """y = DeformConv<group=2, offset_group=2, pads=[1,0,1,1], strides=[2,1], dilations=[1,2]>
            (x, w, offsets, b, mask)""",
        w=normal(6, 2, 3, 2),
        b=normal(6),
    )
    check_sizes(model, {"n": 2, "h": 8, "o": 4}, {"n": 1, "h": 3, "o": 2})


def test_columns_fold_into_an_image():
    model = model_of(
        "float[n,12,l] x, int64[2] size",
        "y = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,0,1]>(x, size, [3, 2])",
    )
    with build(model) as compiled:
        for size, windows in ([7, 6], 15), ([2, 2], 1):
            feeds = {"x": normal(2, 12, windows), "size": np.array(size)}
            assert_same(compiled.run(feeds), reference(model, feeds))
        assert_fails(compiled, feeds | {"size": np.array([9, 9])}, "Col2Im")


def test_max_unpool():
    model = model_of(
        "float[1,2,h,3] x, int64[1,2,h,3] at",
        """y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, at)
        larger = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, at, [1, 2, 5, 7])""",
    )
    feeds = {"x": normal(1, 2, 2, 3), "at": np.arange(12).reshape(1, 2, 2, 3) * 4 + 1}
    check(model, feeds)
    with build(model) as compiled:
        assert_fails(compiled, feeds | {"at": feeds["at"] + 3}, "outside its output")


def test_volumes_fold_with_all_sizes_given_at_run_time():
    model = model_of(
        "float[1,10,12] x, int64[3] size, int64[3] block", "y = Col2Im(x, size, block)"
    )
    check(
        model, {"x": normal(1, 10, 12), "size": np.array([3, 4, 5]), "block": np.array([1, 1, 5])}
    )
