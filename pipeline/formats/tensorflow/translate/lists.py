"""Tensor lists, as tensors with one more axis.

A list is always the result of a TensorListFromTensor or a TensorListReserve node. Those stay
TensorFlow's: each reader that is translated looks through them, and once all are, they are pruned.
"""

from collections.abc import Sequence

from graphkiln.pipeline.codegen.ir import Unsupported
from graphkiln.pipeline.formats.tensorflow.nodes import definition_of
from graphkiln.pipeline.formats.tensorflow.protos import attribute
from graphkiln.pipeline.formats.tensorflow.tensors import declare, dtype_of
from graphkiln.pipeline.formats.tensorflow.translate.arrays import gather
from graphkiln.pipeline.formats.tensorflow.translate.builder import LIST_MAKERS, Builder
from graphkiln.pipeline.formats.tensorflow.translate.registry import translation
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import INT32, DType
from graphkiln.pipeline.graph.model import Node, Value


@translation(*LIST_MAKERS)
def make_list(b: Builder, *inputs: Value) -> Value:
    raise Unsupported("it makes a tensor list for an operator that runs in TensorFlow")


def as_list(b: Builder, tensor: Value, dtype: DType | None, result: Value | None = None) -> Node:
    result = result or Value(b.name(), declared=declare("variant"))
    inputs = [tensor, b.constant(-1, INT32)]
    return b.untranslated(LIST_MAKERS[0], inputs, result, element_dtype=dtype, shape_type=INT32)


def add_list(b: Builder, tensor: Value) -> Value:
    b.add(node := as_list(b, tensor, tensor.dtype))
    return node.output


def element_type(b: Builder, items: Value) -> DType | None:
    return dtype_of(attribute(definition_of(_maker(b, items)), "element_dtype", 0))


def as_tensor(
    b: Builder, items: Value, shape: Value | None = None, like: Value | None = None
) -> Value:
    """Return a list's elements, stacked. As in TensorFlow, those never set are zeros.

    The shape of those is the list's own, or else `shape`, or else that of the rows of `like`.
    """
    maker = _maker(b, items)
    if maker.op == "TensorListFromTensor":
        return maker.input(0)
    if like is not None:
        sizes = b.op("Shape", like, start=1)
    elif whole := next((s for s in (maker.input(0), shape) if s and _is_whole(s)), None):
        sizes = b.cast(whole)
    else:
        raise Unsupported("the shape of a list's elements is not known")
    length = b.reshape(b.cast(maker.input(1)), [1])
    return b.op(
        "Expand", b.constant(0, element_type(b, items)), b.op("Concat", length, sizes, axis=0)
    )


def with_rows(b: Builder, items: Value, places: Value, rows: Value) -> Value:
    """Return a list with some elements set. Of two for one place, the later wins."""
    indices = b.op("Unsqueeze", b.own("NotNegative", b.cast(places), what="an index"), [1])
    return add_list(b, b.op("ScatterND", as_tensor(b, items, like=rows), indices, rows))


@translation("TensorListStack")
def stack(b: Builder, items: Value, shape: Value, *, num_elements: int = -1) -> Value:
    return as_tensor(b, items, shape)


@translation("TensorListGetItem", "TensorListGather")
def get_items(b: Builder, items: Value, indices: Value, shape: Value) -> Value:
    return gather(b, as_tensor(b, items, shape), indices)


@translation("TensorListSetItem")
def set_item(
    b: Builder,
    items: Value,
    index: Value,
    item: Value,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> Value:
    if resize_if_index_out_of_bounds:
        raise Unsupported("its list grows as it is written")
    return with_rows(b, items, b.reshape(index, [1]), b.op("Unsqueeze", item, [0]))


@translation("TensorListLength")
def length_of(b: Builder, items: Value) -> Value:
    maker = _maker(b, items)
    if maker.op == "TensorListReserve":
        return maker.input(1)
    return b.cast(b.reshape(b.op("Shape", maker.input(0), end=1), []), INT32)


def _maker(b: Builder, items: Value) -> Node:
    maker = b.list_maker(items)
    if maker is None or any(value.dtype is None for value in maker.reads):
        raise Unsupported("it reads a tensor list that TensorFlow makes")
    return maker


def _is_whole(shape: Value) -> bool:
    sizes: Sequence[Dim | None] | None = shape.elements
    if shape.constant:
        sizes = [int(size) for size in shape.constant.array().flat]
    return (
        shape.rank == 1
        and sizes is not None
        and all(s is not None and dims.proves(s) for s in sizes)
    )
