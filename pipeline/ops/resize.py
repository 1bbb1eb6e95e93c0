"""Resize and Upsample, one axis at a time.

Each axis gets small tables of source positions and weights. Coordinates are worked out in float32,
step for step as ONNX Runtime does it: which pixel is nearest can depend on their rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Invalid, Scalar, Tensor, Unsupported
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, FLOAT64, INT64
from graphkiln.pipeline.ops.operands import take
from graphkiln.pipeline.ops.registry import lowering, require_choice

_EXACT_DENOMINATOR = 64  # A size times a multiple of 1/64 needs no rounding in float32.
_TIE = 1e-6  # A coordinate so near the middle between two pixels is on it, as in ONNX Runtime.
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "simple")


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Dim
    new: Dim
    scale: Scalar
    factor: int | None  # The scale, if it is known to be a whole number.
    transform: str
    region: tuple[Scalar, Scalar] | None

    def source(self, i: Dim) -> Scalar:
        """Return the coordinate in the input of one position in the result."""
        x, last = _real(i), _real(self.old - 1)
        steps, several = _real(dims.maximum(self.new - 1, 1)), _real(self.new) > 1
        centred = (x + 0.5) / self.scale - 0.5
        match self.transform:
            case "half_pixel":
                return centred
            case "pytorch_half_pixel":
                return ir.where(several, centred, 0)
            case "half_pixel_symmetric":
                kept = _real(self.new) / (self.scale * _real(self.old))
                offset = (_real(self.old) / 2 * (1 - kept)).cast(FLOAT64)
                centre = (x.cast(FLOAT64) + 0.5) / self.scale.cast(FLOAT64)
                return (offset + centre - 0.5).cast(FLOAT32)
            case "tf_half_pixel_for_nn":  # An axis that keeps its size is not shifted.
                return ir.where(ir.equal(self.scale, 1), x, (x + 0.5) / self.scale)
            case "asymmetric":
                return x / self.scale
            case "align_corners":
                return x * last / steps
            case "tf_crop_and_resize":
                start, end = self.region or (_real(0), _real(1))
                spread = start * last + x * (end - start) * last / steps
                return ir.where(several, spread, (start + end) * last * 0.5)
        raise Invalid(f"there is no coordinate transformation {self.transform!r}")


@lowering("Upsample", since=7)
def upsample_by_attribute(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return resize_by_scales(x, ir.constant(scales, FLOAT32), mode=mode)


@lowering("Upsample", since=9)
@lowering("Resize", since=10)
def resize_by_scales(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return resize(
        x,
        scales=scales,
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="simple",
    )


@lowering("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    if mode != "nearest" and not x.dtype.is_float:
        raise Unsupported("runtimes disagree on how to round interpolated integers")
    numbers = ir.distinct_axes(axes or range(x.rank), x.rank)
    old = [x.shape[number] for number in numbers]
    targets = _targets(old, scales, sizes, keep_aspect_ratio_policy)
    transform = coordinate_transformation_mode
    regions = _regions(roi, len(old)) if transform == "tf_crop_and_resize" else [None] * len(old)
    changed = [
        _Axis(number, size, *target, transform, region)
        for number, size, target, region in zip(numbers, old, targets, regions, strict=True)
        if region or target[2] != 1
    ]
    # Inner axes are read out of order, which costs least while the tensor is small.
    for axis in sorted(changed, key=lambda a: a.number * dims.typical(a.old - a.new)):
        ir.require(dims.maximum(axis.old - 1, -axis.new), "an empty axis cannot be made longer")
        if mode == "nearest":
            x = _nearest(x, axis, nearest_mode)
        else:
            kernel, reach = (_tent, 1) if mode == "linear" else (partial(_cubic, cubic_coeff_a), 2)
            x = _interpolate(x, axis, kernel, reach, bool(antialias), bool(exclude_outside))
    for axis in changed:
        x = _extrapolate(x, axis, extrapolation_value) if axis.region else x
    return x


_Target = tuple[Dim, Scalar, int | None]


def _targets(
    old: Sequence[Dim], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[_Target]:
    """Return each axis's new size, its scale, and the scale again if it is whole."""
    given = sizes if sizes and sizes.size != 0 else scales
    if given is None:
        raise Invalid("it has neither scales nor sizes")
    given = ir.reshape(given, [len(old)])
    if given.dtype.is_float:
        ir.require_all(given > 0, "a scale is not positive")
        values = ir.known(given)
        return [
            _scaled(size, given[n]) if values is None else _scaled_by(size, float(values[n]))
            for n, size in enumerate(old)
        ]
    new = [ir.as_size(size, "a size") for size in ir.read_ints(given)]
    ratios = [_real(b) / _real(a) for a, b in zip(old, new, strict=True)]
    if policy == "stretch":
        return [(b, ratio, _factor(a, b)) for a, b, ratio in zip(old, new, ratios, strict=True)]
    require_choice("aspect ratio policy", policy, ("not_larger", "not_smaller"))
    scale = reduce(ir.minimum if policy == "not_larger" else ir.maximum, ratios)
    return [(_read_size(scale * _real(size) + 0.5), scale, None) for size in old]


def _scaled_by(size: Dim, scale: float) -> _Target:
    top, bottom = scale.as_integer_ratio()
    if bottom > _EXACT_DENOMINATOR:
        return _scaled(size, _real(scale))
    return size * top // bottom, _real(scale), top if bottom == 1 else None


def _scaled(size: Dim, scale: Scalar) -> _Target:
    return _read_size(scale * _real(size)), scale, None


def _factor(old: Dim, new: Dim) -> int | None:
    factor = 1 if old == new else new // old if old != 0 else None
    return factor if isinstance(factor, int) and factor > 0 and factor * old == new else None


def _regions(roi: Tensor | None, count: int) -> Sequence[tuple[Scalar, Scalar] | None]:
    if roi is None:
        raise Invalid("tf_crop_and_resize needs a region")
    ends = ir.reshape(roi.cast(FLOAT32), [2, count])
    known = ir.known(ends)
    whole = [known is not None and list(known[:, n]) == [0, 1] for n in range(count)]
    return [None if whole[n] else (ends[0, n], ends[1, n]) for n in range(count)]


def _real(value: ir.Number) -> Scalar:
    return ir.scalar(value, FLOAT32)


def _read_size(length: Scalar) -> Dim:
    return ir.read_size(ir.full([], ir.floor(length), FLOAT32))


def _nearest(x: Tensor, axis: _Axis, rounding: str) -> Tensor:
    require_choice("nearest mode", rounding, _ROUNDINGS)
    n = axis.number
    if not axis.factor or axis.transform not in ("asymmetric", *_CENTRED):
        table = ir.Map([axis.new], lambda i: _rounded(axis, axis.source(i), rounding).cast(INT64))
        return take(x, n, table)
    place = partial(_nearest_by_division, axis, axis.factor, rounding)
    return ir.Map(ir.replaced(x.shape, n, axis.new), lambda *i: x[ir.replaced(i, n, place(i[n]))])


def _nearest_by_division(axis: _Axis, factor: int, rounding: str, i: Dim) -> Dim:
    """With a whole factor the result is a view, which fuses into its readers and vectorises."""
    doubled = 2 * i + (1 - factor if axis.transform in _CENTRED else 0)
    lifts = {"ceil": 2 * factor - 1, "round_prefer_floor": factor - 1, "round_prefer_ceil": factor}
    place = (doubled + lifts.get(rounding, 0)) // (2 * factor)
    return place if place == i // factor else dims.clamp(place, 0, axis.old - 1)


def _rounded(axis: _Axis, x: Scalar, rounding: str) -> Scalar:
    if rounding == "simple":  # What Upsample, and Resize of opset 10, do.
        return ir.where(axis.scale < 1, ir.ceil(x), ir.floor(x))
    below = ir.floor(x)
    part = x - below
    past_middle = part - 0.5
    ups = {
        "ceil": part > 0,
        "round_prefer_floor": past_middle > _TIE,
        "round_prefer_ceil": past_middle >= -_TIE,
    }
    return ir.where(ups[rounding], below + 1, below) if rounding in ups else below


def _tent(distance: Scalar) -> Scalar:
    return ir.maximum(1 - distance, 0)


def _cubic(a: float, d: Scalar) -> Scalar:
    near = (d * (a + 2) - (a + 3)) * d * d + 1
    far = ((d * a - 5 * a) * d + 8 * a) * d - 4 * a
    return ir.where(d <= 1, near, ir.where(d < 2, far, 0))


def _interpolate(
    x: Tensor,
    axis: _Axis,
    kernel: Callable[[Scalar], Scalar],
    reach: Dim,
    antialias: bool,
    exclude_outside: bool,
) -> Tensor:
    """Weigh the `reach` neighbours on either side. Beyond the ends, the edge repeats."""
    squeeze = ir.minimum(axis.scale, 1) if antialias else _real(1)
    if antialias:
        reach = _read_size(ir.where(squeeze > 0, ir.ceil(_real(reach) / squeeze), 1))
    sources = ir.Map([axis.new], axis.source)
    grid = [2 * reach, axis.new]
    taps = ir.Map(grid, lambda k, i: ir.floor(sources[i]) + _real(k + 1 - reach))
    weights: Tensor = ir.Map(grid, lambda k, i: kernel(abs(taps[k, i] - sources[i]) * squeeze))
    if exclude_outside:
        weights = ir.where((taps >= 0) & (taps < axis.old), weights, 0)
    if exclude_outside or antialias:
        weights = weights / ir.reduce_sum(weights, 0, keepdims=True)
    places, n = taps.cast(INT64), axis.number

    def term(i: Index, k: Index) -> Scalar:
        place = ir.lookup(places[k[0], i[n]], axis.old)
        return x[ir.replaced(i, n, place)] * weights[k[0], i[n]].cast(x.dtype)

    return ir.reduction("add", ir.replaced(x.shape, n, axis.new), grid[:1], term)


def _extrapolate(x: Tensor, axis: _Axis, value: float) -> Tensor:
    sources = ir.Map([axis.new], axis.source)
    outside = (sources < 0) | (sources > axis.old - 1)
    return ir.Map(x.shape, lambda *i: ir.where(outside[i[axis.number]], value, x[i]))
