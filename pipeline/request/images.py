"""Image preprocessing to compile into a model: what is asked, and how it fits an input."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt

from graphkiln.pipeline.request.values import Names
from graphkiln.runtime.description import Size

FORMATS = {"rgb888": 3, "xrgb8888": 4, "yuv420sp": 1, "yuv400": 1}
"""The bytes of a pixel; for yuv420sp, those of its first plane."""

Triple = tuple[int, int, int]
Four = Annotated[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt], Names]
PerChannel = Annotated[list[FiniteFloat], Names, Field(min_length=1, max_length=4)]


class Image(BaseModel):
    """How an input is made from uint8 images. The fields apply in their order."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal["rgb888", "xrgb8888", "yuv420sp", "yuv400"] = "rgb888"
    layout: Literal["auto", "NCHW", "NHWC"] = "auto"
    """Of the source model's input."""
    dynamic_bytes: NonNegativeInt = 0
    """Above 0, each run brings its own settings, and images of at most this many bytes."""
    size: Annotated[tuple[PositiveInt, PositiveInt], Names] | None = None
    """The images' height and width. By default, the model's."""
    swap_channels: bool = False
    """Exchange R and B, or U and V."""
    alpha_first: bool = False
    """The unused one of four channels is the first, not the last."""
    crop: Four | None = None
    """Top, left, height and width. A size of 0 is the model's."""
    matrix: tuple[Triple, Triple, Triple] | None = None
    """Colour conversion: (matrix @ (pixel - input_bias) >> 8) + output_bias, within 0 to 255."""
    input_bias: Triple = (0, 0, 0)
    output_bias: Triple = (0, 0, 0)
    mean: PerChannel = [0.0]
    scale: PerChannel = [1.0]
    """Each channel becomes (value - mean) * scale. One number stands for all channels."""
    padding: Four = (0, 0, 0, 0)
    """Top, bottom, left and right."""
    padding_value: FiniteFloat = 0.0


class Misfit(ValueError):
    """Completes "The image preprocessing of 'x' does not fit it: ..."."""


@dataclass(frozen=True)
class Geometry:
    channels_last: bool
    result: tuple[Size, Size, Size, Size]  # The source model's input, as N, H, W and C.
    images: tuple[Size, ...]  # What the compiled model takes instead; dynamic ones, only N.
    window: tuple[Size, Size]  # The height and width taken from each image.


def settings_name(input_name: str) -> str:
    """Name the input that carries dynamic settings."""
    return f"{input_name}_settings"


def fit_image(image: Image, shape: tuple[Size, ...] | None) -> Geometry:
    """Work out the shapes for an input of the source model, or raise `Misfit`."""
    if shape is None or len(shape) != 4:
        raise Misfit("it must have 4 dimensions")
    last = image.layout == "NHWC" or (
        image.layout == "auto" and shape[1] not in (1, 3, 4) and shape[3] in (1, 3, 4)
    )
    batch, height, width, channels = shape if last else (shape[0], *shape[2:], shape[1])
    most = 4 if image.dynamic_bytes else {"xrgb8888": 4, "yuv400": 1}.get(image.format, 3)
    channels = channels if isinstance(channels, int) else min(most, 3)
    if not 1 <= channels <= most:
        raise Misfit(f"it has {channels} channels, and the images have {most}")
    if image.dynamic_bytes:
        if image != Image(dynamic_bytes=image.dynamic_bytes, layout=image.layout):
            raise Misfit("with dynamic_bytes, all other settings come with each run")
        if isinstance(height, str) or isinstance(width, str):
            raise Misfit("dynamic preprocessing needs a fixed height and width")
        return Geometry(last, (batch, height, width, channels), (batch,), (height, width))
    _check_colours(image, channels)
    (rows, tall, height), (columns, wide, width) = _axis(image, 0, height), _axis(image, 1, width)
    if image.format == "yuv420sp":
        if not isinstance(rows, int) or not isinstance(columns, int) or rows % 2 or columns % 2:
            raise Misfit("yuv420sp needs a fixed, even height and width")
        rows += rows // 2
    images = (batch, rows, columns, FORMATS[image.format])
    return Geometry(last, (batch, height, width, channels), images, (tall, wide))


def _check_colours(image: Image, channels: int) -> None:
    if any(1 < len(values) < channels for values in (image.mean, image.scale)):
        raise Misfit(f"mean and scale need one number, or {channels}")
    if image.matrix is None and any((*image.input_bias, *image.output_bias)):
        raise Misfit("input_bias and output_bias need a matrix")
    if image.alpha_first and image.format != "xrgb8888":
        raise Misfit("alpha_first needs the format xrgb8888")
    if image.format == "yuv400" and (image.matrix or image.swap_channels):
        raise Misfit("yuv400 has no colours to convert or swap")


def _axis(image: Image, axis: int, wanted: Size) -> tuple[Size, Size, Size]:
    """Return an image's length on one axis, that of its window, and that of the result."""
    what = ("height", "width")[axis]
    padding = sum(image.padding[2 * axis : 2 * axis + 2])
    if image.size is None:
        if image.crop or any(image.padding):
            raise Misfit("crop and padding need the images' size")
        return wanted, wanted, wanted
    length = window = image.size[axis]
    if image.crop:
        inner = wanted - padding if isinstance(wanted, int) else 0
        window = image.crop[2 + axis] or inner
        if window <= 0 or image.crop[axis] + window > length:
            raise Misfit(f"the crop's {what} does not lie within the images' {length}")
    if isinstance(wanted, int) and window + padding != wanted:
        raise Misfit(f"its {what} is {wanted}, and the preprocessing gives {window + padding}")
    return length, window, window + padding
