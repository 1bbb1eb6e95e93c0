"""Image preprocessing: from uint8 pixels to a model's input, in one loop."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import BY_CODE, FLOAT32, INT64, DType
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.request import image_settings as at
from graphkiln.pipeline.request.images import FORMATS

_RGB, _XRGB, _YUV420, _GREY = range(len(FORMATS))
_LARGEST_SIDE = 1 << 15


@lowering("Image", domain=OWN_DOMAIN, widen=False)
def static_image(
    images: Tensor, *, settings: Sequence[float], shape: Sequence[Dim], channels_last: int, to: int
) -> Tensor:
    """`shape` is the result's, as N, H, W and C."""
    table = ir.constant(np.array(settings), FLOAT32)
    whole = [int(number) for number in settings[: at.FILL]]
    is_padded = any(whole[at.BEFORE : at.AFTER + 2])

    def element(n: Dim, y: Dim, x: Dim, c: Dim) -> Scalar:
        place = [y - whole[at.BEFORE], x - whole[at.BEFORE + 1]]
        spans = list(zip(place, whole[at.WINDOW : at.WINDOW + 2], strict=True))
        if is_padded:
            place = [dims.clamp(index, 0, length - 1) for index, length in spans]
        row, column = place[0] + whole[at.CORNER], place[1] + whole[at.CORNER + 1]
        pixel = [images[n, row, column, k] for k in range(dims.low(images.shape[3]))]
        if whole[at.FORMAT] == _YUV420:
            row, column = images.shape[1] // 3 * 2 + row // 2, column // 2 * 2
            pixel += [images[n, row, column + k, 0] for k in range(2)]
        value = _channel(pixel, c, table.__getitem__, BY_CODE[to])
        if not is_padded:
            return value
        inside = reduce(and_, [ir.within(*span) for span in spans])
        return ir.where(inside, value, table[at.FILL].cast(value.dtype))

    return _laid_out(shape, channels_last, element)


@lowering("DynamicImage", domain=OWN_DOMAIN, widen=False)
def dynamic_image(
    images: Tensor, settings: Tensor, *, shape: Sequence[Dim], channels_last: int, to: int
) -> Tensor:
    """Each row of `images` starts with an image's bytes, which its row of `settings` describes."""
    ir.require_all(
        ir.Map(shape[:1], lambda n: _are_sound(lambda k: settings[n, k], shape, images.shape[1])),
        "its settings do not fit the images, or do not give the model's height and width",
    )

    def element(n: Dim, y: Dim, x: Dim, c: Dim) -> Scalar:
        def whole(position: int) -> Scalar:
            return settings[n, position].cast(INT64)

        down, across = (ir.scalar(i, INT64) - whole(at.BEFORE + a) for a, i in enumerate([y, x]))
        inside = (down >= 0) & (down < whole(at.WINDOW))
        inside &= (across >= 0) & (across < whole(at.WINDOW + 1))
        row, column = down + whole(at.CORNER), across + whole(at.CORNER + 1)
        kind, width = whole(at.FORMAT), whole(at.SIZE + 1)
        step = ir.where(
            ir.equal(kind, _RGB),
            ir.scalar(3, INT64),
            ir.where(ir.equal(kind, _XRGB), ir.scalar(4, INT64), 1),
        )
        first = (row * width + column) * step
        chroma = (whole(at.SIZE) + row / 2) * width + column / 2 * 2
        second = ir.where(ir.equal(kind, _YUV420), chroma, first + step / 3)
        places = [first, second, second + 1 - ir.equal(kind, _GREY).cast(INT64), first + step - 1]
        pixel = [images[n, ir.lookup(place, images.shape[1])] for place in places]
        value = _channel(pixel, c, lambda position: settings[n, position], BY_CODE[to])
        return ir.where(inside, value, settings[n, at.FILL].cast(value.dtype))

    return _laid_out(shape, channels_last, element)


def _channel(
    pixel: Sequence[Scalar], channel: Dim, setting: Callable[[Dim], Scalar], dtype: DType
) -> Scalar:
    total = setting(at.OFFSET + channel)
    for k, byte in enumerate(pixel):
        total += setting(at.MATRIX + 4 * channel + k) * byte.cast(FLOAT32)
    value = ir.clip(ir.floor(total * (1 / 256)), 0, 255)
    if dtype.is_float:  # As in GraphEngine, integers are not normalised.
        value = (value - setting(at.MEAN + channel)) * setting(at.SCALE + channel)
    return value.cast(dtype)


def _are_sound(setting: Callable[[int], Scalar], shape: Sequence[Dim], length: Dim) -> Scalar:
    numbers = [setting(position) for position in range(at.FILL)]
    checks = [(n >= 0) & (n <= _LARGEST_SIDE) & ir.equal(n, ir.floor(n)) for n in numbers]
    whole = [number.cast(INT64) for number in numbers]
    kind = whole[at.FORMAT]
    for axis in range(2):
        size, window = whole[at.SIZE + axis], whole[at.WINDOW + axis]
        padded = whole[at.BEFORE + axis] + window + whole[at.AFTER + axis]
        checks += [whole[at.CORNER + axis] + window <= size, ir.equal(padded, shape[1 + axis])]
        checks.append(~ir.equal(kind, _YUV420) | ir.equal(size & 1, 0))
    half_bytes = ir.from_dims([6, 8, 3, 2])[ir.lookup(kind, len(FORMATS))]
    checks += [kind < len(FORMATS), whole[at.SIZE] * whole[at.SIZE + 1] * half_bytes <= 2 * length]
    return reduce(and_, checks)


def _laid_out(shape: Sequence[Dim], channels_last: int, element: Callable[..., Scalar]) -> Tensor:
    result = ir.Map(shape, element)
    return result if channels_last else ir.transpose(result, [0, 3, 1, 2])
