"""Image preprocessing, against the same steps written out in NumPy."""

import numpy as np
import pytest

import graphkiln
from tests.support import build, parse

JPEG = [[256, 0, 359], [256, -88, -183], [256, 454, 0]]
TO_GREY = [[76, 150, 30], [0, 0, 0], [0, 0, 0]]
RNG = np.random.default_rng(0)


def identity(shape, kind="float"):
    return parse(f"g ({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}")


def pixels(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def preprocess(data, channels, format="rgb888", size=(4, 6), crop=None, matrix=None, **more):
    """Return one image as HWC."""
    if format == "yuv420sp":
        luma, chroma = np.split(data.ravel(), [size[0] * size[1]])
        chroma = chroma.reshape(size[0] // 2, -1, 2).repeat(2, axis=0).repeat(2, axis=1)
        chroma = chroma[..., ::-1] if more.get("swap_channels") else chroma
        image = np.dstack([luma.reshape(size), chroma])
    else:
        image = np.roll(data.reshape(*size, -1), -1 if more.get("alpha_first") else 0, axis=2)
        image = image[..., 2::-1] if more.get("swap_channels") else image
    if crop:
        image = image[crop[0] : crop[0] + crop[2], crop[1] : crop[1] + crop[3]]
    if matrix:
        centred = image[..., :3].astype(int) - more.get("input_bias", 0)
        image = np.clip((centred @ np.transpose(matrix) >> 8) + more.get("output_bias", 0), 0, 255)
    image = (image[..., :channels] - np.float32(more.get("mean", 0))) * more.get("scale", 1)
    top, bottom, left, right = more.get("padding", (0, 0, 0, 0))
    fill = more.get("padding_value", 0)
    return np.pad(image, [(top, bottom), (left, right), (0, 0)], constant_values=fill)


# Each gives 4 x 6 pixels: the images' shape, the model's channels, and the settings.
CASES = {
    "plain": ((4, 6, 3), 3, {"mean": [123.5, 116, 103], "scale": [0.017, 0.018, 0.019]}),
    "swapped-crop": ((9, 8, 3), 3, {"size": (9, 8), "crop": (5, 1, 4, 6), "swap_channels": True}),
    "xrgb": ((4, 6, 4), 3, {"format": "xrgb8888", "alpha_first": True, "swap_channels": True}),
    "rgbx": ((4, 6, 4), 4, {"format": "xrgb8888", "mean": [1, 2, 3, 4]}),
    "to-grey": ((4, 6, 3), 1, {"matrix": TO_GREY, "output_bias": [16, 0, 0]}),
    "grey": ((2, 3, 1), 1, {"format": "yuv400", "size": (2, 3), "padding": (2, 0, 1, 2)}),
    "nv21": (
        (9, 8, 1),
        3,
        {
            "format": "yuv420sp",
            "size": (6, 8),
            "swap_channels": True,
            "crop": (1, 3, 3, 4),
            "matrix": JPEG,
            "input_bias": [0, 128, 128],
            "mean": 9,
            "scale": 0.5,
            "padding": (0, 1, 2, 0),
            "padding_value": -7,
        },
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_static_preprocessing_matches_numpy(name):
    shape, channels, settings = CASES[name]
    images = pixels(2, *shape)
    options = {"images": {"x": settings}}
    got = build(identity(f"n,{channels},4,6"), options=options, verify=True).run({"x": images})["y"]
    wanted = np.stack([preprocess(image, channels, **settings) for image in images])
    np.testing.assert_allclose(got, wanted.transpose(0, 3, 1, 2), rtol=1e-6)


def test_the_plain_form_keeps_free_sizes_and_an_nhwc_layout():
    model = build(identity("n,h,w,3"), options={"images.x": "mean:128,scale:0.5"}, verify=True)
    images = pixels(2, 5, 7, 3)
    np.testing.assert_array_equal(model.run({"x": images})["y"], (images - 128.0) / 2)


def test_dynamic_preprocessing_takes_each_image_s_own_settings():
    model = build(
        identity("n,3,4,6"), options={"images": {"x": {"dynamic_bytes": 300}}}, verify=True
    )
    cases = [
        settings | {"size": settings.get("size", (4, 6))}
        for _, channels, settings in CASES.values()
        if channels == 3
    ]
    images = pixels(len(cases), 216)
    got = model.run({"x": images, "x_settings": graphkiln.image_settings(*cases)})["y"]
    shapes = [shape for shape, channels, _ in CASES.values() if channels == 3]
    for result, data, shape, settings in zip(got, images, shapes, cases, strict=True):
        wanted = preprocess(data[: np.prod(shape)], 3, **settings)
        np.testing.assert_allclose(result.transpose(1, 2, 0), wanted, rtol=1e-6)

    too_small = graphkiln.image_settings({"size": (4, 5)})
    too_long = graphkiln.image_settings({"size": (40, 60), "crop": (0, 0, 4, 6)})
    for settings in (too_small, too_long, too_small * np.nan):
        with pytest.raises(graphkiln.GraphKilnError, match="settings do not fit"):
            model.run({"x": images[:1], "x_settings": settings})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": {"x": {"size": (4, 8)}}}, "its width is 6, and the preprocessing gives 8"),
        ({"images": {"x": {"size": (4, 6), "crop": (1, 0, 0, 0)}}}, "does not lie within"),
        ({"images": {"x": {"format": "yuv400"}}}, "3 channels, and the images have 1"),
        ({"images": {"x": {"mean": [1, 2]}}}, "one number, or 3"),
        ({"images": {"z": {}}}, "no input 'z'"),
        ({"images": {"#0": {}}, "input_types": {"x": "float16"}}, "E10034"),
    ],
)
def test_preprocessing_that_does_not_fit_is_refused(options, message):
    with pytest.raises(graphkiln.GraphKilnError, match=message):
        build(identity("1,3,4,6"), options=options)
