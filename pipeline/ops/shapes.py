"""Operators that read or change shapes and leave the elements alone."""

from collections.abc import Sequence

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor, Unsupported
from graphkiln.pipeline.codegen.ir.knowledge import is_computed_size
from graphkiln.pipeline.codegen.ir.trace import current_trace
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import BOOL, INT64
from graphkiln.pipeline.graph.terms import replace
from graphkiln.pipeline.ops.registry import lowering


def read_shape(shape: Tensor) -> list[Dim]:
    return [ir.as_size(size, "a size") for size in ir.read_ints(shape)]


@lowering("Identity", widen=False)
@lowering("OptionalGetElement", since=18, widen=False)
def identity(x: Tensor) -> Tensor:
    return x


@lowering("OptionalHasElement", since=18, widen=False)
def is_given(x: Tensor | None = None) -> Tensor:
    return ir.full([], x is not None, BOOL)


@lowering("Shape", widen=False)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return ir.from_dims(x.shape[start:end])


@lowering("Size", widen=False)
def size_of(x: Tensor) -> Tensor:
    return ir.full([], x.size, INT64)


@lowering("Reshape", widen=False)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes, open_axes = ir.read_ints(shape), []
    feeds_kernel = current_trace().node.feeds_kernel
    # A -1 makes up for whatever a 0 copies, so a size of 0 then need not mean an empty tensor.
    has_open_axis = -1 in sizes
    exact = has_open_axis and not feeds_kernel
    for axis, size in enumerate(sizes):
        plain = _is_factor(size, x) or (feeds_kernel and _is_at_least(int(has_open_axis), size, x))
        ir.require(size + (not plain), "a size is below -1")
        if not allowzero:
            copied = x.shape[axis] if axis < x.rank else None
            sizes[axis] = _unless_zero(size, copied, plain and not exact)
        open_axes.append(0 if plain else dims.holds(-1 - size))
    ir.require(1 - dims.total(open_axes), "more than one size is -1")
    if all(flag == 0 for flag in open_axes):
        return ir.reshape(x, sizes)
    # With -1 counted as 1, the product is that of the other sizes.
    given = [
        size if flag == 0 else dims.maximum(size, -size)
        for size, flag in zip(sizes, open_axes, strict=True)
    ]
    rest = dims.product(given)
    ir.require(rest - dims.total(open_axes), "a size of -1 cannot be worked out beside a size of 0")
    chosen = (
        dims.choose(flag, x.size // rest, size) for flag, size in zip(open_axes, given, strict=True)
    )
    return ir.reshape(x, [ir.as_size(size, "a size") for size in chosen])


def _is_factor(size: Dim, x: Tensor) -> bool:
    """A computed factor of the tensor's size is never -1, and is 0 only if the tensor is empty."""
    return _is_computed(size) and x.size % size == 0


def _is_at_least(least: int, size: Dim, x: Tensor) -> bool:
    """Tell whether a size follows from the tensor's own, and reaches `least` unless one is 0."""
    symbols = set(dims.symbols_in([size]))
    if not (_is_computed(size) and symbols <= set(dims.symbols_in(x.shape))):
        return False
    return dims.proves(replace(size - least, {s: s + 1 for s in symbols}))


def _is_computed(size: Dim) -> bool:
    return not isinstance(size, int) and is_computed_size(size) and dims.high(size) > 0


def _unless_zero(size: Dim, copied: Dim | None, as_it_stands: bool) -> Dim:
    """In a Reshape, 0 stands for the input's size on that axis."""
    if size == copied or dims.low(size) > 0 or dims.high(size) < 0:
        return size
    if copied is not None and not as_it_stands:
        return size + dims.equals(size, 0) * copied
    # Kernels and fusions need sizes that are seen to be equal, so the run is checked instead.
    agrees = 0 if copied is None else dims.equals(copied, 0)
    ir.require(agrees - dims.equals(size, 0), "a computed size is 0, which would copy another")
    return size


@lowering("Flatten", widen=False)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else ir.normal_axis(axis, x.rank)
    return ir.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@lowering("Squeeze", widen=False)
def squeeze_by_attribute(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    if not axes and any(dims.low(size) <= 1 and not isinstance(size, int) for size in x.shape):
        raise Unsupported("without axes, the rank of its result depends on a free dimension")
    dropped = {ir.normal_axis(axis, x.rank) for axis in axes}
    dropped = dropped or {axis for axis, size in enumerate(x.shape) if size == 1}
    for axis in sorted(dropped):
        ir.require_equal(x.shape[axis], 1, f"the size of axis {axis} and 1")
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    return ir.Map(
        [x.shape[axis] for axis in kept],
        lambda *i: x[[0 if axis in dropped else i[kept.index(axis)] for axis in range(x.rank)]],
    )


@lowering("Squeeze", since=13, widen=False)
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze_by_attribute(x, axes=ir.constant_ints(axes, "axes") if axes else ())


@lowering("Unsqueeze", widen=False)
def unsqueeze_by_attribute(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return ir.unsqueeze(x, *axes)


@lowering("Unsqueeze", since=13, widen=False)
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return ir.unsqueeze(x, *ir.constant_ints(axes, "axes"))


@lowering("Transpose", widen=False)
def transpose(x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return ir.transpose(x, perm or range(x.rank)[::-1])


@lowering("Expand", widen=False)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return ir.expand(x, read_shape(shape))


@lowering("Concat", widen=False)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return ir.concat(parts, axis)


@lowering("Split", widen=False)
def split_by_attribute(
    x: Tensor, *, axis: int = 0, split: Sequence[Dim] = (), output_count: int
) -> list[Tensor]:
    size = x.shape[ir.normal_axis(axis, x.rank)]
    sizes = split or [size // output_count] * output_count
    if len(sizes) != output_count:
        raise Invalid(f"it has {len(sizes)} sizes for {output_count} outputs")
    ir.require_equal(dims.total(sizes), size, "the sum of its parts and the size of its axis")
    counts = [ir.as_size(count, "a part's size") for count in sizes]
    return [ir.narrow(x, axis, dims.total(counts[:n]), count) for n, count in enumerate(counts)]


@lowering("Split", since=13, widen=False)
def split(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    output_count: int,
) -> list[Tensor]:
    counts = ir.read_ints(sizes) if sizes else []
    if num_outputs and not counts:
        size = x.shape[ir.normal_axis(axis, x.rank)]
        most = dims.ceil_div(size, num_outputs)
        counts = [*[most] * (num_outputs - 1), size - most * (num_outputs - 1)]
    return split_by_attribute(x, axis=axis, split=counts, output_count=output_count)
