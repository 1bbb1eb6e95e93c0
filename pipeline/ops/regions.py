"""Pooling over regions of interest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Invalid, Scalar, Tensor, Unsupported
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT64
from graphkiln.pipeline.ops.registry import lowering, require_choice


@dataclass(frozen=True)
class RoiAlign(ir.Problem):
    images: Tensor  # Float32, with the channels last, as in the result.
    image_numbers: Tensor
    starts: Tensor  # [regions, 2]: x and then y, in pixels.
    sizes: Tensor
    bins: tuple[int, int]
    samples: int  # Along each side of a bin. 0 asks for about one to a pixel.
    takes_maximum: bool

    def results(self) -> list[ir.TensorType]:
        return [(FLOAT32, (self.starts.shape[0], *self.bins, self.images.shape[-1]))]


@lowering("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    transform = coordinate_transformation_mode
    require_choice("coordinate mode", transform, ("half_pixel", "output_half_pixel"))
    if x.dtype is not FLOAT32:
        raise Unsupported(f"it is not compiled for {x.dtype}")
    require_choice("mode", mode, ("avg", "max"))
    bins, shifted = (output_height, output_width), transform == "half_pixel"
    regions = regions * spatial_scale
    _check(x, regions, 4, images, bins)
    starts, ends = (ir.narrow(regions - 0.5 if shifted else regions, 1, n, 2) for n in (0, 2))
    sizes = ends - starts if shifted else ir.maximum(ends - starts, 1)
    pixels = ir.move_axis(x, 1, -1)
    pooled = ir.solve(RoiAlign(pixels, images, starts, sizes, bins, sampling_ratio, mode == "max"))
    return ir.move_axis(pooled, -1, 1)


lowering("RoiAlign")(partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@lowering("MaxRoiPool")
def max_roi_pool(
    x: Tensor, regions: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    images = ir.Map(regions.shape[:1], lambda n: regions[n, 0].cast(INT64))
    scaled = regions * spatial_scale
    _check(x, scaled, 5, images, pooled_shape)
    nearest = ir.floor(abs(scaled) + 0.5)
    corners = ir.where(scaled < 0, -nearest, nearest)
    top, height = _bins(corners, 2, pooled_shape[0], x.shape[2])
    left, width = _bins(corners, 1, pooled_shape[1], x.shape[3])
    extents = [
        ir.read_ints(ir.maximum(ir.reduce_max(n), 0), 0, dims.MAX_SIZE)[0] for n in (height, width)
    ]

    def element(index: Index, inner: Index) -> Scalar:
        (n, channel, i, j), (down, across) = index, inner
        # A bin that is smaller than the largest repeats its last pixel.
        row = top[n, i] + ir.minimum(height[n, i] - 1, down)
        column = left[n, j] + ir.minimum(width[n, j] - 1, across)
        image = ir.lookup(images[n], x.shape[0])
        return x[image, channel, ir.lookup(row, x.shape[2]), ir.lookup(column, x.shape[3])]

    ir.require(x.shape[2] * x.shape[3] - 1, "its images are empty")
    shape = (regions.shape[0], x.shape[1], *pooled_shape)
    filled = (ir.unsqueeze(height, 1, 3) > 0) & (ir.unsqueeze(width, 1, 2) > 0)
    return ir.where(filled, ir.reduction("maximum", shape, extents, element), 0)


def _bins(corners: Tensor, column: int, bins: int, pixels: Dim) -> tuple[Tensor, Tensor]:
    """Return, along one axis, the first pixel of each region's bins and their numbers of pixels."""
    start, last = (ir.narrow(corners, 1, n, 1) for n in (column, column + 2))
    size, numbers = ir.maximum(last - start + 1, 1) / bins, ir.arange(bins, corners.dtype)
    first, end = (
        ir.clip((edge + start).cast(INT64), 0, pixels)
        for edge in (ir.floor(numbers * size), ir.ceil((numbers + 1) * size))
    )
    return first, end - first


def _check(x: Tensor, regions: Tensor, columns: int, images: Tensor, bins: Sequence[int]) -> None:
    if (x.rank, regions.rank, images.rank) != (4, 2, 1):
        raise Invalid("it needs a batch of images and a matrix of regions")
    if len(bins) != 2 or min(bins) < 1:
        raise Invalid(f"it cannot pool to the shape {list(bins)}")
    ir.require_equal(regions.shape[1], columns, f"the length of a region and {columns}")
    ir.require_equal(regions.shape[0], images.shape[0], "the numbers of regions and of indices")
    ir.require_all((images >= 0) & (images < x.shape[0]), "a batch index is outside the batch")
    ir.require_all(abs(regions) < 2.0**30, "a region's coordinate is NaN or beyond 2^30")
