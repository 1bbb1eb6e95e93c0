"""Products with constant matrices. The operators that these rules make are in ops/linear.py."""

from dataclasses import astuple, dataclass, replace
from typing import Any

from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import Activation, Epilogue
from graphkiln.pipeline.engines.cpu.patterns.epilogues import RESHAPES, is_per_channel, match_tail
from graphkiln.pipeline.engines.cpu.patterns.exactness import is_power_of_two, may_sum_exactly
from graphkiln.pipeline.engines.cpu.patterns.matrices import StoredMatrix, stored_matrix
from graphkiln.pipeline.engines.cpu.patterns.quantised import (
    is_scalar,
    match_requantisation,
    refuse_integer_product,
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
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.ops.matmul import is_tiny

_LINEAR = "graphkiln.Linear"
_LEADING_INPUTS = 4  # Of Linear, before those of its parts.
_PART_ATTRIBUTES = ("transposed", "alphas", "betas", "shapes")


@dataclass(frozen=True)
class _Product:
    covers: list[Node]
    x: Value
    matrix: StoredMatrix
    bias: Value | None = None
    residual: Value | None = None
    alpha: float = 1.0
    beta: float = 1.0
    integer: bool = False
    x_scale: Value | None = None
    x_zero_point: Value | None = None


@fusion(root=("MatMul", "Gemm"), order=7)
def linear(node: Node) -> Fuse | Refuse | None:
    """Give a product with a constant matrix its bias, its residual and its activation."""
    product = _plain_product(node, zero_points=False)
    return _with_tail(product) if isinstance(product, _Product) else product


@fusion(root=("MatMul", "Gemm"), order=6)
def quantized_linear(node: Node) -> Fuse | Refuse | None:
    """Multiply two dequantised operands as integers."""
    dequantize = producer(node.inputs[0], "DequantizeLinear")
    product = _plain_product(node, zero_points=True) if dequantize else None
    if not (dequantize and isinstance(product, _Product) and product.matrix.scales):
        return None
    x, scale = dequantize.input(0), dequantize.input(1)
    if refusal := refuse_integer_product(dequantize, x.shape[-1]):
        return refusal
    covers, zero_point = [dequantize, *product.covers], dequantize.optional_input(2)
    return _with_tail(
        replace(product, covers=covers, x=x, integer=True, x_scale=scale, x_zero_point=zero_point)
    )


@fusion(root="MatMulInteger", order=6)
def rescaled_integer_linear(node: Node) -> Fuse | Refuse | None:
    """Rescale an integer product in its kernel, and quantise there too if that is dynamic."""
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
    matrix = StoredMatrix(weights, False, (), scales, zero_points)
    return _with_tail(
        _Product(covers, x, matrix, integer=True, x_scale=x_scale, x_zero_point=x_zero_point)
    )


def _plain_product(node: Node, *, zero_points: bool) -> _Product | Refuse | None:
    x, weights, attributes = node.input(0), node.input(1), node.attributes
    if not weights.is_weight or weights.rank != 2 or x.dtype is not FLOAT32:
        return None
    if is_tiny(*weights.shape) or node.output.shape[-1] == 1:
        return None
    if attributes.get("transA"):
        return Refuse("its left operand is transposed")
    transposed = bool(attributes.get("transB"))
    matrix = stored_matrix(weights, transposed=transposed, zero_points=zero_points)
    alpha, beta = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
    product = _Product([*matrix.covers, node], x, matrix, alpha=alpha, beta=beta)
    term = node.optional_input(2) if beta else None
    if term is None:
        return replace(product, beta=1.0)
    if is_scalar(term) or is_per_channel(term, node.output, -1):
        return replace(product, bias=term)
    if term.shape == node.output.shape and beta == 1:
        return replace(product, residual=term)
    return Refuse("what it adds is neither a bias nor a residual")


def _with_tail(product: _Product) -> Fuse:
    result, matrix = product.covers[-1].output, product.matrix
    tail = match_tail(result, -1, bias=not product.bias, residual=not product.residual)
    residual, epilogue = product.residual or tail.residual, tail.epilogue
    alpha, beta = product.alpha, product.beta
    if not residual and _is_movable_factor(epilogue, matrix):  # It can then merge with siblings.
        alpha, beta, epilogue = alpha * epilogue.scale, beta * epilogue.scale, Epilogue()
    x, covers, codes = product.x, [*product.covers, *tail.covers], ()
    if product.integer and not residual and (rounding := match_requantisation(tail)):
        alpha, beta, epilogue = alpha * rounding.factor, beta * rounding.factor, Epilogue()
        covers, codes = [*covers, rounding.node], astuple(rounding.codes)
    # Before its rows were flattened, their shape says where the batch items lie.
    while (view := producer(x, *RESHAPES)) and not view.binds:
        if view.input(0).shape[-1:] != x.shape[-1:] or view.input(0).rank <= x.rank:
            break
        x, covers = view.input(0), [view, *covers]
    inputs = [x, product.x_scale, product.x_zero_point, residual]
    inputs += [matrix.weights, matrix.scales, matrix.zero_points, product.bias or tail.bias]
    attributes = {
        "transposed": [int(matrix.transposed)],
        "alphas": [alpha],
        "betas": [beta],
        "shapes": [list(tail.output.shape)],
        "epilogue": epilogue.numbers(),
        "integer": int(product.integer),
        "batch": _batch_size(x),
        "codes": list(codes),
    }
    return Fuse("Linear", covers, inputs, attributes)


def _is_movable_factor(epilogue: Epilogue, matrix: StoredMatrix) -> bool:
    if epilogue.activation != Activation.IDENTITY or epilogue.shift or not epilogue.scale:
        return False
    return is_power_of_two(epilogue.scale) or not may_sum_exactly(matrix.weights, matrix.scales)


def _batch_size(value: Value) -> Dim:
    """Return the first size of an input that a value comes from."""
    while node := value.producer:
        if is_op(node, _LINEAR):
            batch: Dim = node.attributes["batch"]
            return batch
        varying = [v for v in node.reads if v.constant is None and v.derived_from is None]
        if not varying:
            break
        value = max(varying, key=lambda v: (v.elements is None, dims.typical_size(v.shape)))
    return value.shape[0] if value.rank > 1 else 0


@fusion(root=_LINEAR, order=30)
def merged_linears(node: Node) -> Fuse | None:
    """Make one product of those that share a left operand, such as queries, keys and values."""
    kind = _kind(node)
    readers = data_readers(node.input(0))
    siblings = [n for n in readers if is_op(n, _LINEAR) and _kind(n) == kind]
    if kind is None or len(siblings) < 2:
        return None
    inputs = [*node.inputs[:_LEADING_INPUTS]]
    inputs += [value for sibling in siblings for value in sibling.inputs[_LEADING_INPUTS:]]
    attributes = node.attributes | {
        name: [entry for sibling in siblings for entry in sibling.attributes[name]]
        for name in _PART_ATTRIBUTES
    }
    return Fuse("Linear", siblings, inputs, attributes, [v for n in siblings for v in n.results])


def _kind(node: Node) -> tuple[Any, ...] | None:
    """Return what products must share to merge, or None for one that is better left alone."""
    *left, residual = node.inputs[:_LEADING_INPUTS]
    constant = all(value.is_weight for value in node.inputs[_LEADING_INPUTS:] if value)
    if residual or not constant or any(value.is_output for value in node.results):
        return None
    storage = node.input(_LEADING_INPUTS).dtype
    return (*left, storage, *(node.attributes[name] for name in ("integer", "epilogue", "codes")))


@fusion(root="Gather", order=31)
def tied_embedding(gather: Node) -> Fuse | None:
    """Look embeddings up in the packed copy that a product has of the same table."""
    table, to = gather.input(0), gather.output.dtype
    if not table.is_weight or table.rank != 2 or gather.attributes.get("axis", 0) % 2 or not to:
        return None
    matrix = stored_matrix(table, transposed=True)
    for reader in data_readers(matrix.weights):
        attributes = reader.attributes
        if is_op(reader, _LINEAR) and not attributes["integer"]:
            alike = attributes["transposed"] == [matrix.transposed]
            if alike and reader.inputs[_LEADING_INPUTS] is matrix.weights:
                inputs = [matrix.weights, matrix.scales, gather.input(1)]
                own = {"transposed": int(matrix.transposed), "to": to.code}
                return Fuse("GatherPacked", [*matrix.covers, gather], inputs, own)
    return None
