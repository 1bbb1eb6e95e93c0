"""Image preprocessing in NumPy, which gives the reference what a compiled model makes itself."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.formats.reference import ReferenceFailure
from graphkiln.pipeline.request import image_settings as at
from graphkiln.pipeline.request.images import FORMATS, Geometry, Image


def preprocess(
    images: NDArray[np.uint8], image: Image, rows: Any, geometry: Geometry, dtype: np.dtype[Any]
) -> NDArray[Any]:
    """`rows` are the settings of a dynamic model's run, or else None."""
    if rows is None:
        height = images.shape[1] * 2 // 3 if image.format == "yuv420sp" else images.shape[1]
        size = height, images.shape[2]
        row = at.settings_row(image, size, geometry.window if image.crop else size)
        rows = np.array([row] * len(images), np.float32)
    normalise = "float" in dtype.name
    try:
        made = [_one_image(x.ravel(), row, normalise) for x, row in zip(images, rows, strict=True)]
        result = np.stack(made)
    except (ValueError, IndexError):
        raise ReferenceFailure("the images are empty, or do not fit their settings") from None
    result = result[..., : int(geometry.result[3])].astype(dtype)
    return result if geometry.channels_last else np.ascontiguousarray(result.transpose(0, 3, 1, 2))


def make_dynamic_images(
    count: int, image: Image, geometry: Geometry
) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Return random images as large as are allowed, and settings that pad them to the model's."""
    height, width, channels = map(int, geometry.result[1:])
    kind = {1: "yuv400", 4: "xrgb8888"}.get(channels, "rgb888")
    pixels = max(image.dynamic_bytes // FORMATS[kind], 1)
    columns = min(width, pixels)
    rows = min(height, pixels // columns)
    fields = {"format": kind, "size": (rows, columns), "mean": 128, "scale": 1 / 64}
    fields["padding"] = (0, height - rows, 0, width - columns)
    shape = count, rows * columns * FORMATS[kind]
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return images, at.image_settings(*[fields] * count)


def _one_image(data: NDArray[np.uint8], row: NDArray[np.float32], normalise: bool) -> NDArray[Any]:
    kind, height, width, top, left, tall, wide, *pads = map(int, row[: at.FILL])
    name, stride = list(FORMATS.items())[kind]
    pixels = np.zeros((height, width, 4))
    pixels[..., : 4 if stride == 1 else stride] = data[: height * width * stride].reshape(
        height, width, -1
    )
    if name == "yuv420sp":
        chroma = data[height * width :][: height * width // 2].reshape(height // 2, width // 2, 2)
        pixels[..., 1:3] = chroma.repeat(2, 0).repeat(2, 1)
    pixels = pixels[top : top + tall, left : left + wide]
    mapped = pixels @ row[at.MATRIX : at.OFFSET].reshape(4, 4).T + row[at.OFFSET : at.MEAN]
    values = np.clip(mapped // 256, 0, 255).astype(np.float32)
    if normalise:
        values = (values - row[at.MEAN : at.SCALE]) * row[at.SCALE :]
    return np.pad(values, [pads[::2], pads[1::2], [0, 0]], constant_values=row[at.FILL])
