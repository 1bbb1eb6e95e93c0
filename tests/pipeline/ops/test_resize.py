import itertools

import numpy as np
import onnxruntime
import pytest

from tests.ops_harness import assert_fails, check_sizes, lines, model_of
from tests.support import build, check, normal

TRANSFORMS = (
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "asymmetric",
    "align_corners",
)
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
IMAGE = "float[1,2,h,w] x"
SIZES = [{"h": 5, "w": 10}, {"h": 2, "w": 3}]


def test_nearest_picks_the_same_pixels_as_onnx_runtime():
    node = 'Resize<coordinate_transformation_mode="{}", nearest_mode="{}">(x, , {})'
    targets = ["[1., 1., 2., 3.]", "[1., 1., 0.7, 1.5]"]
    model = model_of(IMAGE, lines(node, itertools.product(TRANSFORMS, ROUNDINGS, targets)))
    check_sizes(model, *SIZES, tolerance=0)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_nearest_breaks_ties_as_onnx_runtime_for_every_pair_of_sizes(transform):
    node = 'Resize<coordinate_transformation_mode="{}", nearest_mode="{}">(x, , , size)'
    model = model_of(
        "float[n] x, int64[1] size", lines(node, itertools.product([transform], ROUNDINGS))
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with build(model, threads=1) as compiled:
        for old, new in itertools.product(range(1, 64), repeat=2):
            feeds = {"x": np.arange(old, dtype=np.float32), "size": np.array([new])}
            got = list(compiled.run(feeds).values())
            assert np.array_equal(got, session.run(None, feeds)), (old, new)


@pytest.mark.parametrize("target", ["[1., 1., 0.3, 0.3]", ", [1, 1, 6, 6]"])
def test_a_tie_between_fixed_sizes(target):
    body = f'y = Resize<nearest_mode="round_prefer_ceil">(x, , {target})'
    x = np.arange(400, dtype=np.int32).reshape(1, 1, 20, 20)
    with build(model_of("int32[1,1,20,20] x", body)) as compiled:
        assert compiled.run({"x": x})["y"][0, 0, 4, 4] == x[0, 0, 15, 15]


def test_interpolation_matches_onnx_runtime():
    node = 'Resize<coordinate_transformation_mode="{}", {}>(x, , [1., 1., 0.6, 2.5])'
    modes = ['mode="linear"', 'mode="cubic", exclude_outside=1']
    body = lines(node, itertools.product(TRANSFORMS, modes))
    body += lines('Resize<mode="{}", antialias=1>(x, , , [1, 2, 2, 4])', ["linear", "cubic"])
    body += lines(
        'Resize<mode="linear", axes=[3, 2], keep_aspect_ratio_policy="{}">(x, , , [7, 6])',
        ["stretch", "not_larger", "not_smaller"],
    )
    check_sizes(model_of(IMAGE, body), *SIZES)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, 'Upsample<mode="{}", scales=[1., 1., 2., 1.5]>(x)'),
        (9, 'Upsample<mode="{}">(x, [1., 1., 3., 2.5])'),
        (10, 'Resize<mode="{}">(x, [1., 1., 0.6, 2.5])'),
        (
            11,
            'Resize<mode="{}", coordinate_transformation_mode="tf_half_pixel_for_nn">'
            "(x, [], [], [1, 2, 7, 4])",
        ),
    ],
)
def test_old_opsets(opset, node):
    check_sizes(model_of(IMAGE, lines(node, ["nearest", "linear"]), opset), *SIZES)


def test_a_whole_factor_fuses_into_its_reader():
    model = model_of(IMAGE, "big = Resize(x, , [1., 1., 2., 2.])\n y = Relu(big)")
    assert len(check_sizes(model, *SIZES).tasks) == 1


def test_scales_and_regions_may_arrive_at_run_time():
    crop = 'coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=7.0'
    model = model_of(
        "float[1,2,4,5] x, float[4] scales, float[8] roi",
        f"""y = Resize<mode="linear">(x, , scales)
            z = Resize<mode="linear", {crop}>(x, roi, , [1, 2, 3, 6])""",
    )
    roi = np.float32([0, 0, 0.4, -0.3, 1, 1, 1.2, 0.8])
    feeds = {"x": normal(1, 2, 4, 5), "scales": np.float32([1, 1, 1.7, 0.5]), "roi": roi}
    check(model, feeds)
    with build(model) as compiled:
        for bad in -1, np.nan, 1e30:
            assert_fails(compiled, feeds | {"scales": np.float32([1, 1, bad, 1])}, "Resize")


def test_a_free_axis_that_keeps_its_size_is_not_shifted():
    form = 'mode="linear", coordinate_transformation_mode="tf_half_pixel_for_nn"'
    model = model_of("float[1,2,h,w] x", f"y = Resize<{form}>(x, , , [1, 2, 7, 4])")
    check(model, {"x": normal(1, 2, 7, 7)})
