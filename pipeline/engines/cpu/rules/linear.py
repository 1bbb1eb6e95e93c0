"""Products with constant matrices."""

from dataclasses import replace

from graphkiln.pipeline.engines.cpu.fused.linear import GatherPacked, Linear, Matrix, Product
from graphkiln.pipeline.engines.cpu.patterns.epilogues import RESHAPES, is_per_channel, match_tail
from graphkiln.pipeline.engines.cpu.patterns.exactness import is_power_of_two, may_sum_exactly
from graphkiln.pipeline.engines.cpu.patterns.quantized import (
    BYTES,
    is_scalar,
    match_requantization,
    refuse_integer_product,
    refuse_overflow,
    scaled_axis,
)
from graphkiln.pipeline.engines.rule import (
    Fuse,
    Refuse,
    data_readers,
    fusion,
    is_op,
    only_reader,
    producer,
)
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from graphkiln.pipeline.graph.model import OWN_DOMAIN, Arithmetic, Node, Value
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from graphkiln.pipeline.ops.matmul import is_tiny
from graphkiln.pipeline.ops.rounded_rows import Smoothing


@fusion("MatMul", "Gemm")
def linear(node: Node) -> Fuse | Refuse | None:
    """Give a product with a constant matrix its bias, its residual and its activation."""
    found = _plain_product(node, zero_points=False)
    return _with_tail(*found) if isinstance(found, tuple) else found


@fusion("MatMul", "Gemm")
def quantized_linear(node: Node) -> Fuse | Refuse | None:
    """Multiply two dequantized operands as integers."""
    dequantize = producer(node.inputs[0], "DequantizeLinear")
    found = _plain_product(node, zero_points=True) if dequantize else None
    if not (dequantize and isinstance(found, tuple)):
        return None
    plain, covers = found
    if not plain.products[0].matrix.scales:
        return None
    x, scale, zero_point = dequantize.input(0), dequantize.input(1), dequantize.optional_input(2)
    integer = replace(plain, x=x, integer=True, x_scale=scale, x_zero_point=zero_point)
    refusal = refuse_integer_product(dequantize, x.shape[-1])
    return refusal or _with_tail(integer, [dequantize, *covers])


@fusion("MatMul", "Gemm")
def row_quantized_linear(node: Node) -> Fuse | Refuse | None:
    """Multiply as integers where calibration has given each row of the input its own scale."""
    rounding = producer(node.inputs[0], f"{OWN_DOMAIN}.RoundRows")
    found = _plain_product(node, zero_points=False) if rounding else None
    if not (rounding and isinstance(found, tuple) and found[0].products[0].matrix.scales):
        return None
    plain, covers = found
    x, factors, shifts = rounding.reads
    integer = replace(plain, x=x, integer=True, smoothing=Smoothing(factors, shifts))
    return refuse_overflow(factors.shape[0]) or _with_tail(integer, [rounding, *covers])


@fusion("MatMulInteger")
def rescaled_integer_linear(node: Node) -> Fuse | Refuse | None:
    """Rescale an integer product in its kernel, and quantize there too if that is dynamic."""
    cast = only_reader(node.output, "Cast")
    rescale = cast and only_reader(cast.output, "Mul")
    if not (cast and rescale and cast.output.dtype is FLOAT32):
        return None
    x, weights = node.input(0), node.input(1)
    x_zero_point, zero_points = node.optional_input(2), node.optional_input(3)
    scales = rescale.input(1 if rescale.inputs[0] is cast.output else 0)
    covers, x_scale = [node, cast, rescale], None
    if not scales.is_weight and (both := producer(scales, "Mul")):
        x_scale, scales = sorted(both.reads, key=lambda value: value.is_weight)
        covers.insert(0, both)
    if weights.rank != 2 or not all(v.is_weight for v in (weights, scales, zero_points) if v):
        return Refuse("its weights are not a constant matrix with constant scales")
    by_column = is_scalar(scales) or is_per_channel(scales, node.output, -1)
    by_tensor = all(is_scalar(value) for value in (x_scale, x_zero_point) if value)
    if not (by_column and by_tensor) or rescale.output.shape != node.output.shape:
        return Refuse("its scales do not go by column")
    quantize = producer(x, "DynamicQuantizeLinear")
    if quantize and quantize.outputs == [x, x_scale, x_zero_point] and x_scale and x_zero_point:
        x, x_scale, x_zero_point, covers = quantize.input(0), None, None, [quantize, *covers]
    product = Product(Matrix(weights, scales=scales, zero_points=zero_points), node.output.shape)
    bare = Linear(x=x, x_scale=x_scale, x_zero_point=x_zero_point, products=[product], integer=True)
    return _with_tail(bare, covers)


def _plain_product(
    node: Node, *, zero_points: bool
) -> tuple[Linear[Value], list[Node]] | Refuse | None:
    x, weights, attributes = node.input(0), node.input(1), node.attributes
    if not weights.is_weight or weights.rank != 2 or x.dtype is not FLOAT32:
        return None
    if is_tiny(*weights.shape) or node.output.shape[-1] == 1:
        return None
    if attributes.get("transA"):
        return Refuse("its left operand is transposed")
    transposed = bool(attributes.get("transB"))
    matrix, covers = _stored_matrix(weights, transposed=transposed, zero_points=zero_points)
    product = Product(matrix, node.output.shape, alpha=attributes.get("alpha", 1.0))
    beta, residual = attributes.get("beta", 1.0), None
    if beta and (term := node.optional_input(2)):
        if is_scalar(term) or is_per_channel(term, node.output, -1):
            product = replace(product, bias=term, beta=beta)
        elif term.shape == node.output.shape and beta == 1:
            residual = term
        else:
            return Refuse("what it adds is neither a bias nor a residual")
    return Linear(x=x, residual=residual, products=[product]), [*covers, node]


def _stored_matrix(
    value: Value, *, transposed: bool, zero_points: bool = False
) -> tuple[Matrix[Value], list[Node]]:
    """Look behind a weight. Zero points other than 0 are taken only if `zero_points` allows."""
    covers: list[Node] = []
    while node := producer(value, "Transpose", "Cast", "DequantizeLinear"):
        source = node.input(0)
        if not source.is_weight:
            break
        if node.op == "Transpose":
            transposed ^= list(node.attributes.get("perm", [1, 0])) == [1, 0]
        elif node.op == "DequantizeLinear":
            zeros = node.optional_input(2)
            centred = source.dtype is INT8 and (zeros is None or zeros.is_zero)
            if not (_is_by_column(node, transposed) and (zero_points or centred)):
                break
            return Matrix(source, transposed, node.input(1), zeros), [node, *covers]
        elif value.dtype is not FLOAT32 or source.dtype not in (FLOAT16, BFLOAT16):
            break
        value, covers = source, [node, *covers]
    return Matrix(value, transposed), covers


def _is_by_column(dequantize: Node, transposed: bool) -> bool:
    if dequantize.input(0).dtype not in BYTES or dequantize.attributes.get("block_size"):
        return False
    if {dequantize.input(1).dtype, dequantize.output.dtype} != {FLOAT32}:
        return False
    constant = all(value.is_weight for value in dequantize.reads)
    return constant and scaled_axis(dequantize) in (None, 0 if transposed else 1)


def _with_tail(bare: Linear[Value], covers: list[Node]) -> Fuse:
    """Give a Linear of one product what follows the nodes that it covers."""
    [product] = bare.products
    tail = match_tail(covers[-1].output, -1, bias=not product.bias, residual=not bare.residual)
    residual, epilogue = bare.residual or tail.residual, tail.epilogue
    product = replace(product, shape=tail.output.shape, bias=product.bias or tail.bias)
    if not residual and _is_movable_factor(epilogue, product.matrix):  # Siblings can then merge.
        product, epilogue = _scaled(product, epilogue.scale), Epilogue()
    x, covers, codes = bare.x, [*covers, *tail.covers], None
    if bare.integer and not residual and (rounding := match_requantization(tail)):
        product, epilogue = _scaled(product, rounding.factor), Epilogue()
        covers, codes = [*covers, rounding.node], rounding.codes
    # Before its rows were flattened, their shape says where the batch items lie.
    while (view := producer(x, *RESHAPES)) and not view.binds:
        if view.input(0).shape[-1:] != x.shape[-1:] or view.input(0).rank <= x.rank:
            break
        x, covers = view.input(0), [view, *covers]
    grown = replace(bare, products=[product], residual=residual, epilogue=epilogue, codes=codes)
    return Fuse(replace(grown, x=x, batch=_batch_size(x)), covers)


def _scaled(product: Product[Value], factor: float) -> Product[Value]:
    return replace(product, alpha=product.alpha * factor, beta=product.beta * factor)


def _is_movable_factor(epilogue: Epilogue, matrix: Matrix[Value]) -> bool:
    if epilogue.activation != Activation.IDENTITY or epilogue.shift or not epilogue.scale:
        return False
    return is_power_of_two(epilogue.scale) or not may_sum_exactly(matrix.weights, matrix.scales)


def _batch_size(value: Value) -> Dim:
    """Return the first size of an input that a value comes from, or 0.

    Larger operands are followed first. Some lead to no input, as a bias of positions does.
    """
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if (node := value.producer) is None:
            if value.rank > 1:
                return value.shape[0]
        elif is_op(node, Linear.op) and (batch := Linear[Value].of(node).batch) != 0:
            return batch
        else:
            varying = [v for v in node.reads if v.constant is None and v.derived_from is None]
            unseen = [v for v in reversed(varying) if v not in seen]
            seen.update(unseen)
            pending += sorted(
                unseen, key=lambda v: (v.elements is None, dims.typical_size(v.shape))
            )
    return 0


@fusion(Linear.op)
def merged_linears(node: Node) -> Fuse | None:
    """Make one product of those that share a left operand, such as queries, keys and values."""
    kind = _kind(node)
    readers = data_readers(node.input(0)) if kind else []
    siblings = [n for n in readers if is_op(n, Linear.op) and _kind(n) == kind]
    if len(siblings) < 2:
        return None
    products = [product for n in siblings for product in Linear[Value].of(n).products]
    merged = replace(Linear[Value].of(node), products=products)
    return Fuse(merged, siblings, [value for n in siblings for value in n.results])


def _kind(node: Node) -> tuple[Linear[Value], DType | None, Arithmetic | None] | None:
    """Return what products must share to merge, or None for one that is better left alone."""
    own = Linear[Value].of(node)
    constant = all(product.bias.is_weight for product in own.products if product.bias)
    if own.residual or not constant or any(value.is_output for value in node.results):
        return None
    return replace(own, products=(), batch=0), own.products[0].matrix.weights.dtype, node.arithmetic


@fusion("Gather")
def tied_embedding(gather: Node) -> Fuse | None:
    """Look embeddings up in the packed copy that a product has of the same table."""
    table, to = gather.input(0), gather.output.dtype
    if not table.is_weight or table.rank != 2 or gather.attributes.get("axis", 0) % 2 or not to:
        return None
    matrix, covers = _stored_matrix(table, transposed=True)
    for node in (n for n in matrix.weights.readers if is_op(n, Linear.op)):
        other, arithmetic = Linear[Value].of(node), node.arithmetic or Arithmetic.FP32
        packed = [(p.matrix.weights, p.matrix.transposed) for p in other.products]
        if not other.integer and packed == [(matrix.weights, matrix.transposed)]:
            operator = GatherPacked(
                replace(matrix, zero_points=None), gather.input(1), to, arithmetic
            )
            return Fuse(operator, [*covers, gather])
    return None
