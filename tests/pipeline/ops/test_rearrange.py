import itertools

import numpy as np
import pytest

from tests.ops_harness import assert_fails, check_sizes, lines, model_of
from tests.support import build, normal

MODES = ["constant", "edge", "reflect", "wrap"]


@pytest.fixture(scope="module")
def padding():
    body = "\n".join(f'{mode} = Pad<mode="{mode}">(x, pads)' for mode in MODES)
    with build(model_of("float[n,m] x, int64[4] pads", body)) as compiled:
        yield compiled


def test_pads_given_at_run_time_crop_and_then_pad(padding):
    x = normal(3, 4)
    for top, left, bottom, right in itertools.product([-1, 0, 1, 5], repeat=4):
        cropped = x[max(-top, 0) : 3 + min(bottom, 0), max(-left, 0) : 4 + min(right, 0)]
        widths = np.maximum([[top, bottom], [left, right]], 0)
        for mode, got in padding.run({"x": x, "pads": [top, left, bottom, right]}).items():
            np.testing.assert_array_equal(got, np.pad(cropped, widths, mode))


@pytest.mark.parametrize("pads", [[-4, 0, 0, 0], [-3, 0, 1, 0], [2**63 - 1] * 4, [-(2**63)] * 4])
def test_impossible_pads_name_the_node(padding, pads):
    assert_fails(padding, {"x": normal(3, 4), "pads": pads}, "Pad")


def test_rearrangements_at_free_sizes():
    body = lines('DepthToSpace<blocksize=2, mode="{}">(x)', ["DCR", "CRD"])
    body += lines("Trilu<upper={}>(x, {})", [(0, -1), (1, 2)])
    body += """twice = Tile(x, [1, 1, 2, 2])
        deep = SpaceToDepth<blocksize=2>(twice)
        none = Tile(x, [1, 0, 1, 1])
        over = Pad(x, [3, -4], 9.0, [1])
        centre = CenterCropPad<axes=[2, 3]>(x, [4, 3])
        back = ReverseSequence<batch_axis=1, time_axis=0>(x, [0, 1, 2, 2])"""
    check_sizes(model_of("float[2,4,h,w] x", body), {"h": 3, "w": 6}, {"h": 7, "w": 1})


def test_pads_as_attributes():
    body = lines('Pad<mode="{}", pads=[1, 0, 2, -1], value=1.5>(x)', MODES[:3])
    check_sizes(model_of("double[n,4] x", body, opset=7), {"n": 3}, {"n": 8})
