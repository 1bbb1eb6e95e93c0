import numpy as np
import pytest

from graphkiln.runtime.errors import GraphKilnError
from tests.ops_harness import assert_fails, lines, model_of
from tests.support import assert_same, build, check, normal, reference


def regions(count):
    """Corners that lie partly outside an image of about 12 pixels."""
    return np.sort(normal(count, 2, 2) * 14 + 12, axis=1).reshape(count, 4)


def test_roi_align():
    cases = [
        f'mode="{mode}", sampling_ratio={ratio}, coordinate_transformation_mode="{shift}"'
        for mode in ("avg", "max")
        for ratio, shift in [(0, "half_pixel"), (2, "output_half_pixel")]
    ]
    node = "RoiAlign<{}, output_height=3, output_width=2, spatial_scale=0.5>(x, rois, images)"
    model = model_of("float[2,c,h,w] x, float[r,4] rois, int64[r] images", lines(node, cases))
    with build(model) as compiled:
        for count, stretch in (0, 1), (30, 1), (4, 40):
            rois = regions(count) * stretch
            feeds = {"x": normal(2, 11, 12, 13), "rois": rois, "images": np.arange(count) % 2}
            assert_same(compiled.run(feeds), reference(model, feeds))
        vast = compiled.run(feeds | {"rois": np.float32([[-1e9, -1e9, 1e9, 1e9]] * 4)})
        assert all(np.isfinite(y).all() for y in vast.values())
        assert_fails(compiled, feeds | {"images": np.arange(4)}, "batch index")
        assert_fails(compiled, feeds | {"rois": rois * np.nan}, "NaN")


def test_max_roi_pool():
    node = "y = MaxRoiPool<pooled_shape=[3,2], spatial_scale=0.5>(x, rois)"
    feeds = (
        {"x": normal(2, 3, 12, 13), "rois": np.float32(np.c_[np.arange(n) % 2, regions(n).round()])}
        for n in (1, 40)
    )
    check(model_of("float[2,c,h,w] x, float[r,5] rois", node), *feeds)


def test_the_older_roi_align_has_no_coordinate_mode():
    inputs = "float[2,3,12,13] x, float[4,4] rois, int64[4] images"
    node = "y = RoiAlign<output_height=3{}>(x, rois, images)"
    feeds = {"x": normal(2, 3, 12, 13), "rois": regions(4), "images": np.arange(4) % 2}
    check(model_of(inputs, node.format(""), opset=10), feeds)
    shifted = node.format(', coordinate_transformation_mode="half_pixel"')
    with pytest.raises(GraphKilnError, match="coordinate_transformation_mode"):
        build(model_of(inputs, shifted, opset=10))
