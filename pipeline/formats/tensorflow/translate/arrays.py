"""Operators that read shapes, and that move or pick elements."""

from collections.abc import Sequence

from graphkiln.pipeline.codegen.ir import Unsupported
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_CODES
from graphkiln.pipeline.formats.tensorflow.translate.builder import (
    Builder,
    axis_of,
    ints,
    to_first,
    to_last,
)
from graphkiln.pipeline.formats.tensorflow.translate.registry import translation
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import INT32
from graphkiln.pipeline.graph.model import Value

_INT32 = TYPE_CODES["int32"]


@translation("Identity")
def identity(b: Builder, x: Value) -> Value:
    return x


@translation("Shape")
def shape_of(b: Builder, x: Value, *, out_type: int = _INT32) -> Value:
    if b.is_planar(x):  # Its Transpose would otherwise be a second reader of the image.
        sizes = b.op("Gather", b.op("Shape", b.channels_first(x)), to_last(x.rank))
    else:
        sizes = b.op("Shape", x)
    return b.cast(sizes, out_type)


@translation("ShapeN", outputs="N")
def shapes_of(b: Builder, *inputs: Value, out_type: int = _INT32) -> list[Value]:
    return [shape_of(b, x, out_type=out_type) for x in inputs]


@translation("Size")
def size_of(b: Builder, x: Value, *, out_type: int = _INT32) -> Value:
    return b.cast(b.op("Size", x), out_type)


@translation("Rank")
def rank_of(b: Builder, x: Value) -> Value:
    return b.constant(x.rank, INT32)


@translation("Reshape")
def reshape(b: Builder, x: Value, shape: Value) -> Value:
    return b.op("Reshape", x, b.reshape(b.cast(shape), [dims.product(shape.shape)]), allowzero=1)


@translation("ExpandDims")
def expand_dims(b: Builder, x: Value, axis: Value) -> Value:
    return b.op("Unsqueeze", x, [axis_of(axis, x.rank + 1)])


@translation("Squeeze")
def squeeze(b: Builder, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return b.op("Squeeze", x, squeeze_dims or None)


@translation("Transpose")
def transpose(b: Builder, x: Value, order: Value) -> Value:
    return b.transpose(x, [axis_of(axis, x.rank) for axis in ints(order, "order")])


@translation("Fill")
def fill(b: Builder, shape: Value, value: Value) -> Value:
    return broadcast_to(b, b.reshape(value, []), shape)


@translation("BroadcastTo")
def broadcast_to(b: Builder, x: Value, shape: Value) -> Value:
    return b.op("Expand", x, b.cast(shape))


@translation("ZerosLike", "OnesLike")
def filled_like(b: Builder, x: Value) -> Value:
    return b.op("Expand", b.constant(b.node.op == "OnesLike", x.dtype), b.op("Shape", x))


@translation("Range")
def arange(b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    return b.op("Range", start, limit, delta)


@translation("Tile")
def tile(b: Builder, x: Value, counts: Value) -> Value:
    return b.op("Tile", x, b.cast(counts))


@translation("ConcatV2")
def concatenate(b: Builder, *inputs: Value) -> Value:
    *parts, axis = inputs
    number = axis_of(axis, parts[0].rank)
    if not any(map(b.is_planar, parts)):
        return b.op("Concat", *parts, axis=number)
    moved = to_last(parts[0].rank)[number]
    return b.channels_last(b.op("Concat", *map(b.channels_first, parts), axis=moved))


@translation("Concat")
def concatenate_axis_first(b: Builder, axis: Value, *parts: Value) -> Value:
    return concatenate(b, *parts, axis)


@translation("Pack")
def stack(b: Builder, *parts: Value, axis: int = 0) -> Value:
    return b.op("Concat", *(b.op("Unsqueeze", part, [axis]) for part in parts), axis=axis)


@translation("Unpack", outputs="num")
def unstack(b: Builder, x: Value, *, num: int, axis: int = 0) -> list[Value]:
    return [
        b.op("Squeeze", part, [axis]) for part in b.several("Split", num, x, [1] * num, axis=axis)
    ]


@translation("Split", outputs="num_split")
def split(b: Builder, axis: Value, x: Value, *, num_split: int) -> list[Value]:
    number = axis_of(axis, x.rank)
    return _split(b, x, b.sizes([x.shape[number] // num_split] * num_split, x), number, num_split)


@translation("SplitV", outputs="num_split")
def split_by_sizes(
    b: Builder, x: Value, sizes: Value, axis: Value, *, num_split: int
) -> list[Value]:
    number = axis_of(axis, x.rank)
    return _split(b, x, b.own("PartSizes", x, sizes, axis=number), number, num_split)


def _split(b: Builder, x: Value, sizes: Value, axis: int, count: int) -> list[Value]:
    if not b.is_planar(x):
        return b.several("Split", count, x, sizes, axis=axis)
    parts = b.several("Split", count, b.channels_first(x), sizes, axis=to_last(x.rank)[axis])
    return [b.channels_last(part) for part in parts]


@translation("Slice")
def slice_by_sizes(b: Builder, x: Value, begin: Value, sizes: Value) -> Value:
    return b.own("SizedSlice", x, begin, sizes)


@translation("StridedSlice")
def strided_slice(
    b: Builder,
    *inputs: Value,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return b.own("StridedSlice", *inputs, masks=masks)


@translation("ReverseV2")
def reverse(b: Builder, x: Value, axes: Value) -> Value:
    count = len(listed := ints(axes, "axes"))
    return b.op("Slice", x, [-1] * count, [-(2**63)] * count, listed, [-1] * count) if count else x


@translation("ReverseSequence")
def reverse_sequence(
    b: Builder, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0
) -> Value:
    front = [axis_of(batch_dim, x.rank), axis_of(seq_dim, x.rank)]
    order = [*front, *(axis for axis in range(x.rank) if axis not in front)]
    rows = b.op(
        "ReverseSequence", b.transpose(x, order), b.cast(lengths), batch_axis=0, time_axis=1
    )
    return b.transpose(rows, [order.index(axis) for axis in range(x.rank)])


@translation("Pad", "PadV2")
def pad(b: Builder, x: Value, amounts: Value, value: Value | None = None) -> Value:
    listed = ints(amounts, "padding") if amounts.constant else []
    if x.rank > 3 and min(listed, default=-1) >= 0 and not any(listed[:2] + listed[-2:]):
        margins = [listed[2 * axis + side] for side in (0, 1) for axis in to_first(x.rank)]
        return b.channels_last(b.op("Pad", b.channels_first(x), margins, value))
    by_side = b.transpose(b.own("NotNegative", b.cast(amounts), what="a padding"), [1, 0])
    return b.op("Pad", x, b.reshape(by_side, [2 * x.rank]), value)


@translation("MirrorPad")
def mirror_pad(b: Builder, x: Value, amounts: Value, *, mode: str) -> Value:
    return b.own("MirrorPad", x, amounts, repeats_edge=int(mode == "SYMMETRIC"))


@translation("Gather", "GatherV2")
def gather(
    b: Builder, x: Value, indices: Value, axis: Value | int = 0, *, batch_dims: int = 0
) -> Value:
    number, batch = axis_of(axis, x.rank), batch_dims + indices.rank * (batch_dims < 0)
    indices = b.own("NotNegative", indices, what="an index")
    if batch:
        return b.own("BatchGather", x, indices, axis=number, batch_dims=batch)
    return b.op("Gather", x, indices, axis=number)


@translation("GatherNd")
def gather_nd(b: Builder, x: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    return b.op("GatherND", x, _coordinates(b, indices, bad_indices_policy))


@translation("TensorScatterUpdate", "TensorScatterAdd")
def scatter_into(
    b: Builder, x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = ""
) -> Value:
    reduction = "none" if b.node.op == "TensorScatterUpdate" else "add"
    places = _coordinates(b, indices, bad_indices_policy)
    return b.op("ScatterND", x, places, updates, reduction=reduction)


@translation("ScatterNd")
def scatter(
    b: Builder, indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str = ""
) -> Value:
    zeros = fill(b, shape, b.constant(0, updates.dtype))
    return scatter_into(b, zeros, indices, updates, bad_indices_policy=bad_indices_policy)


def _coordinates(b: Builder, indices: Value, policy: str) -> Value:
    if policy not in ("", "DEFAULT", "ERROR"):
        raise Unsupported("it ignores indices that are out of range")
    return b.own("NotNegative", b.cast(indices), what="an index")


@translation("OneHot")
def one_hot(
    b: Builder, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1
) -> Value:
    """An index outside the depth, a negative one too, gives a row that is all off."""
    number = axis_of(axis, indices.rank + 1)
    classes = b.op("Range", 0, b.cast(depth), 1)
    classes = b.reshape(classes, [*classes.shape, *[1] * (indices.rank - number)])
    return b.op(
        "Where", b.op("Equal", b.op("Unsqueeze", b.cast(indices), [number]), classes), on, off
    )


@translation("Where")
def true_places(b: Builder, condition: Value) -> Value:
    return b.transpose(b.op("NonZero", condition), [1, 0])


@translation("MatrixBandPart")
def band(b: Builder, x: Value, below: Value, above: Value) -> Value:
    (lower,), (upper,) = ints(below, "band"), ints(above, "band")
    for count, is_upper in (lower, 1), (upper, 0):
        if count >= 0:
            diagonal = b.cast(b.constant(-count if is_upper else count, INT32))
            x = b.op("Trilu", x, diagonal, upper=is_upper)
    return x


@translation("SpaceToBatchND", "BatchToSpaceND")
def regroup_space(b: Builder, x: Value, block: Value, margins: Value) -> Value:
    return b.own(b.node.op, x, margins, block=tuple(ints(block, "block")))
