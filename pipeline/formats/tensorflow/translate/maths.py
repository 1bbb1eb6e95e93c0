"""Pointwise arithmetic, reductions and matrix products."""

import math
from collections.abc import Sequence
from functools import reduce

from graphkiln.pipeline.codegen.ir import Unsupported
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_CODES
from graphkiln.pipeline.formats.tensorflow.translate.builder import (
    Builder,
    axis_of,
    ints,
    is_float,
    to_last,
)
from graphkiln.pipeline.formats.tensorflow.translate.registry import translation
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import INT32
from graphkiln.pipeline.graph.model import OWN_DOMAIN, Value

_SAME_NAME = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Div Elu
    Erf Exp Expm1 Floor Greater IsInf Less Log Log1p Neg Reciprocal Relu Selu Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Sub Tan Tanh
"""
_ONE_NODE = {
    **{name: name for name in _SAME_NAME.split()},
    "AddV2": "Add",
    "RealDiv": "Div",
    "Inv": "Reciprocal",
    "Rint": "Round",
    "IsNan": "IsNaN",
    "Maximum": "Max",
    "Minimum": "Min",
    "SelectV2": "Where",
    "Invert": "BitwiseNot",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
    "LogicalNot": "Not",
}
_REDUCTIONS = {
    **{name: f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    "All": "ReduceMin",
    "Any": "ReduceMax",
    "EuclideanNorm": "ReduceL2",
}


@translation(*_ONE_NODE, pointwise=True)
def onnx_operator(b: Builder, *inputs: Value) -> Value:
    return b.op(_ONE_NODE[b.node.op], *inputs)


@translation("FloorDiv", "FloorMod", "Erfc", pointwise=True)
def own_operator(b: Builder, *inputs: Value) -> Value:
    return b.own(b.node.op, *inputs)


@translation("Mul", pointwise=True)
def multiply(b: Builder, x: Value, y: Value) -> Value:
    if features := _gelu_argument(b, x, y):
        return b.op("Gelu", features)
    return y if _number(x) == 1 and x.rank == 0 else b.op("Mul", x, y)


def _gelu_argument(b: Builder, half: Value, tail: Value) -> Value | None:
    """tf.nn.gelu spells itself (0.5 * x) * erfc(-x * sqrt(0.5))."""
    erfc, halving = b.maker(tail, "Erfc", domain=OWN_DOMAIN), b.maker(half, "Mul")
    scaling = erfc and b.maker(erfc.inputs[0], "Mul")
    negation = scaling and b.maker(scaling.inputs[0], "Neg")
    if not (halving and scaling and negation) or halving.inputs[1] is not negation.inputs[0]:
        return None
    factors = halving.input(0), scaling.input(1)
    fits = _number(factors[0]) == 0.5 and abs(_number(factors[1]) - math.sqrt(0.5)) < 1e-7
    return negation.input(0) if fits and not any(factor.rank for factor in factors) else None


def _number(x: Value) -> float:
    return float(x.constant.array().item()) if x.constant and x.constant.size == 1 else math.nan


@translation("Pow", pointwise=True)
def power(b: Builder, x: Value, y: Value) -> Value:
    return b.op("Pow", x, y if is_float(y) else b.own("NotNegative", y, what="an integer exponent"))


@translation("TruncateDiv", pointwise=True)
def truncate_divide(b: Builder, x: Value, y: Value) -> Value:
    if is_float(x):
        raise Unsupported("it truncates floats")
    return b.op("Div", x, y)


@translation("Mod", "TruncateMod", pointwise=True)
def truncate_mod(b: Builder, x: Value, y: Value) -> Value:
    return b.op("Mod", x, y, fmod=1)


@translation("Round", pointwise=True)
def round_even(b: Builder, x: Value) -> Value:
    return b.op("Round", x) if is_float(x) else x


@translation("Square", pointwise=True)
def square(b: Builder, x: Value) -> Value:
    return b.op("Mul", x, x)


@translation("SquaredDifference", pointwise=True)
def squared_difference(b: Builder, x: Value, y: Value) -> Value:
    return square(b, b.op("Sub", x, y))


@translation("Rsqrt", pointwise=True)
def reciprocal_root(b: Builder, x: Value) -> Value:
    return b.op("Reciprocal", b.op("Sqrt", x))


@translation("DivNoNan", "MulNoNan", pointwise=True)
def zero_where_zero(b: Builder, x: Value, y: Value) -> Value:
    return b.op(
        "Where",
        b.op("Equal", y, 0),
        b.constant(0, x.dtype),
        b.op(b.node.op.removesuffix("NoNan"), x, y),
    )


@translation("AddN", pointwise=True)
def add_all(b: Builder, *terms: Value) -> Value:
    return reduce(lambda total, term: b.op("Add", total, term), terms)


@translation("Equal", pointwise=True)
def equal(b: Builder, x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    result = b.op("Equal", x, y)
    if not incompatible_shape_error and b.nodes[-1].checks:
        raise Unsupported("the rank of its result depends on whether its shapes broadcast")
    return result


@translation("NotEqual", pointwise=True)
def not_equal(b: Builder, x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    return b.op("Not", equal(b, x, y, incompatible_shape_error=incompatible_shape_error))


@translation("IsFinite", pointwise=True)
def is_finite(b: Builder, x: Value) -> Value:
    return b.op("Less", b.op("Abs", x), math.inf)


@translation("Select")
def select(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    if condition.rank == 1 and x.rank > 1:  # A vector chooses whole rows.
        condition = b.op("Unsqueeze", condition, range(1, x.rank))
    return b.op("Where", condition, x, y)


@translation("Relu6", pointwise=True)
def relu6(b: Builder, x: Value) -> Value:
    return b.op("Clip", x, 0, 6)


@translation("LeakyRelu", pointwise=True)
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.2) -> Value:
    return b.op("LeakyRelu", x, alpha=alpha)


@translation("ClipByValue", pointwise=True)
def clip(b: Builder, x: Value, least: Value, most: Value) -> Value:
    return b.op("Max", b.op("Min", x, most), least)


@translation("Cast", pointwise=True)
def cast(b: Builder, x: Value, *, DstT: int, Truncate: bool = False) -> Value:
    if Truncate:
        raise Unsupported("it truncates where a cast rounds")
    return b.cast(x, DstT)


@translation("Bucketize")
def bucketize(b: Builder, x: Value, *, boundaries: Sequence[float]) -> Value:
    if not is_float(x) or not boundaries:
        raise Unsupported("only floats are sorted into buckets, and into two or more")
    below = b.op("Less", b.op("Unsqueeze", x, [-1]), b.constant(boundaries, x.dtype))
    return b.op("ReduceSum", b.cast(b.op("Not", below), INT32), [-1], keepdims=0)


@translation(*_REDUCTIONS)
def reduction(b: Builder, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    op = _REDUCTIONS[b.node.op]
    listed = sorted({axis_of(axis, x.rank) for axis in ints(axes, "axes")})
    if op in ("ReduceMean", "ReduceL2") and not (is_float(x) and listed):
        raise Unsupported("it needs floats, and an axis to reduce")
    if not listed:
        return x
    if not b.is_planar(x):
        return b.op(op, x, listed, keepdims=int(keep_dims))
    moved = [to_last(x.rank)[axis] for axis in listed]
    result = b.channels_last(b.op(op, b.channels_first(x), moved, keepdims=1))
    return result if keep_dims else b.op("Squeeze", result, listed)


@translation("ArgMax", "ArgMin")
def position_of_extreme(
    b: Builder, x: Value, axis: Value, *, output_type: int = TYPE_CODES["int64"]
) -> Value:
    return b.cast(b.own(f"First{b.node.op[3:]}", x, axis=axis_of(axis, x.rank)), output_type)


@translation("Cumsum")
def running_sum(
    b: Builder, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return b.op("CumSum", x, axis, exclusive=int(exclusive), reverse=int(reverse))


@translation("TopKV2", outputs=("values", "indices"))
def top_k(
    b: Builder, x: Value, k: Value, *, sorted: bool = True, index_type: int = TYPE_CODES["int32"]
) -> list[Value]:
    if not sorted:
        raise Unsupported("only TensorFlow knows the order of its unsorted results")
    values, indices = b.several("TopK", 2, x, b.reshape(b.cast(k), [1]))
    return [values, b.cast(indices, index_type)]


@translation("MatMul")
def matrix_product(
    b: Builder, x: Value, y: Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    return batched_product(b, x, y, adj_x=transpose_a, adj_y=transpose_b)


@translation("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batched_product(
    b: Builder, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False, Tout: int = 0
) -> Value:
    def flipped(m: Value) -> Value:
        return b.transpose(m, [*range(m.rank - 2), m.rank - 1, m.rank - 2])

    if min(x.rank, y.rank) < 2:
        raise Unsupported("its operands are not matrices")
    x, y = (b.cast(m, Tout or m.dtype) for m in (x, y))
    return b.op("MatMul", flipped(x) if adj_x else x, flipped(y) if adj_y else y)


@translation("Einsum")
def einsum(b: Builder, *operands: Value, equation: str) -> Value:
    """Make a plain contraction a MatMul, where the rules for linear layers and attention see it."""
    sides, _, result = equation.replace(" ", "").partition("->")
    terms = sides.split(",")
    plain = len(terms) == 2 and all(len(set(t)) == len(t) and t.isalpha() for t in (*terms, result))
    if not plain or not set(terms[0]) ^ set(terms[1]) <= set(result) <= set(sides):
        return b.op("Einsum", *operands, equation=equation)
    (left, x), (right, y) = zip(terms, operands, strict=True)
    if x.is_weight or (result[-1] not in right and not y.is_weight):
        (left, x), (right, y) = (right, y), (left, x)
    size = dict(zip(left, x.shape, strict=True)) | dict(zip(right, y.shape, strict=True))
    batch = [c for c in result if c in left and c in right]
    summed = [c for c in left if c not in result]
    rows, columns = ([c for c in result if c not in other] for other in (right, left))
    if any(x.shape[left.index(c)] != size[c] for c in summed):
        return b.op("Einsum", *operands, equation=equation)

    def arranged(m: Value, labels: str, groups: Sequence[Sequence[str]]) -> Value:
        m_size = dict(zip(labels, m.shape, strict=True))
        m = b.transpose(m, [labels.index(c) for group in groups for c in group])
        return b.reshape(m, [dims.product(m_size[c] for c in group) for group in groups])

    # With no batch, the rows keep their axes, as in a linear layer.
    row_groups = [*rows] if rows and not batch else [rows]
    product = b.op(
        "MatMul",
        arranged(x, left, [*batch, *row_groups, summed]),
        arranged(y, right, [*batch, summed, columns]),
    )
    shape = [*product.shape[: len(batch)], *(size[c] for c in rows + columns)]
    made = batch + rows + columns
    return b.transpose(b.reshape(product, shape, x, y), [made.index(c) for c in result])
