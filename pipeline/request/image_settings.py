"""Image preprocessing as a row of numbers: built into a model, or given with each run.

Models that are already built read this layout, so it must not change.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from graphkiln.pipeline.request.faults import problem_of
from graphkiln.pipeline.request.images import FORMATS, Image, Misfit, fit_image
from graphkiln.runtime.errors import InputError

FORMAT = 0  # Its position in `FORMATS`.
SIZE, CORNER, WINDOW, BEFORE, AFTER = 1, 3, 5, 7, 9  # Each is vertical, then horizontal.
FILL = 11
# Swaps and colour conversion are one map: floor((matrix @ pixel + offset) / 256), in 0..255.
MATRIX, OFFSET, MEAN, SCALE = 12, 28, 32, 36
LENGTH = 40


def image_settings(*images: Mapping[str, Any]) -> NDArray[np.float32]:
    """Return the settings input of a model with dynamic image preprocessing.

    Give one mapping for each image of the batch, with the fields of the `images` option.
    `size` is required, and so are the height and width of a `crop`.
    """
    rows = []
    for fields in images:
        try:
            image = Image.model_validate(fields)
            if image.size is None:
                raise Misfit("size is missing")
            geometry = fit_image(image, (1, "channels", "height", "width"))
        except (ValidationError, Misfit) as error:
            details = error.errors()[0] if isinstance(error, ValidationError) else None
            cause = (
                f"{'.'.join(map(str, details['loc']))}: {problem_of(details)}" if details else error
            )
            raise InputError(
                f"The image settings are wrong: {cause}.",
                'Give for example {"size": (480, 640), "crop": (0, 0, 224, 224)}.',
            ) from None
        rows.append(settings_row(image, image.size, geometry.window))
    return np.array(rows, np.float32).reshape(-1, LENGTH)


def settings_row(image: Image, size: tuple[Any, Any], window: tuple[Any, Any]) -> list[float]:
    """Sizes that are not known at compile time are written as 0."""
    order = [1, 2, 3, 0] if image.alpha_first else [0, 1, 2, 3]
    if image.swap_channels:
        first = 1 if image.format == "yuv420sp" else 0
        order[first], order[2] = order[2], order[first]
    convert = 256 * np.eye(4)
    if image.matrix:
        convert[:3, :3] = image.matrix
    offset = 256 * np.array([*image.output_bias, 0]) - convert @ [*image.input_bias, 0]
    top, bottom, left, right = image.padding
    return [
        float(number) if not isinstance(number, str) else 0.0
        for number in (
            list(FORMATS).index(image.format),
            *(*size, *(image.crop or (0, 0))[:2], *window, top, left, bottom, right),
            image.padding_value,
            *(convert @ np.eye(4)[order]).flat,
            *offset,
            *(image.mean * 4)[:4],
            *(image.scale * 4)[:4],
        )
    ]
