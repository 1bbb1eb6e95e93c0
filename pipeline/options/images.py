"""Image preprocessing to compile into a model, in the order that it runs."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt

from graphkiln.pipeline.options.values import Names

Triple = tuple[int, int, int]
PerChannel = Annotated[list[FiniteFloat], Names, Field(min_length=1, max_length=4)]


class Image(BaseModel):
    """How an input is made from uint8 NHWC images."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    format: Literal["rgb888", "xrgb8888", "yuv420sp", "yuv400"] = "rgb888"
    layout: Literal["auto", "NCHW", "NHWC"] = "auto"
    """Of the source model's input."""
    dynamic_bytes: NonNegativeInt = 0
    """Above 0, each run brings its own settings and images of at most this many bytes."""
    size: Annotated[tuple[PositiveInt, PositiveInt], Names] | None = None
    """The images' height and width. By default, the model's."""
    swap_channels: bool = False
    """Exchange R and B, or U and V."""
    alpha_first: bool = False
    """The unused one of four channels is the first, not the last."""
    crop: (
        Annotated[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt], Names]
        | None
    ) = None
    """Top, left, height and width. A size of 0 is the model's."""
    matrix: tuple[Triple, Triple, Triple] | None = None
    """Colour conversion: (matrix @ (pixel - input_bias) >> 8) + output_bias."""
    input_bias: Triple = (0, 0, 0)
    output_bias: Triple = (0, 0, 0)
    mean: PerChannel = [0.0]
    scale: PerChannel = [1.0]
    """Each channel becomes (value - mean) * scale. One number stands for all channels."""
    padding: Annotated[
        tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt], Names
    ] = (0, 0, 0, 0)
    """Top, bottom, left and right."""
    padding_value: FiniteFloat = 0.0
