"""Where a sound implementation of an ONNX graph may round, and where its result is undefined.

A rounded sum is the exact sum of slightly changed operands. So operands are shaken as well as
results, which shows cancellation. What needs no rounding is left alone: that is what lets a count
of zero, or 82 / 41, expose a fault rather than excuse it.
"""

import re
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto

from graphkiln.pipeline.formats.onnx.reference.survey import REARRANGING, reads_of
from graphkiln.pipeline.formats.reference import Arrays, Noise, OutsideDomain

# They choose, compare or move values, and never round one.
_SELECTING = {
    *REARRANGING,
    *("Abs", "ArgMax", "ArgMin", "ArrayFeatureExtractor", "Binarizer", "CastLike", "Ceil", "Clip"),
    *("Compress", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Equal", "Floor"),
    *("GatherElements", "GatherND", "GlobalMaxPool", "Greater", "GreaterOrEqual", "Hardmax"),
    *("Imputer", "IsInf", "IsNaN", "LabelEncoder", "Less", "LessOrEqual", "Max", "MaxPool", "Min"),
    *("Neg", "NonZero", "OneHot", "OneHotEncoder", "Pad", "ReduceMax", "ReduceMin", "Relu"),
    *("Round", "Shape", "Sign", "Size", "SpaceToDepth", "TopK", "Trilu", "Unique", "Where"),
}
# A result of theirs that has few digits needed no rounding.
_ARITHMETIC = {
    *("Add", "Conv", "ConvTranspose", "CumSum", "DequantizeLinear", "Div", "Einsum", "Gemm"),
    *("MatMul", "Mod", "Mul", "Range", "ReduceSum", "Sqrt", "Sub", "Sum"),
}
# Their operands are compared or set sizes. A normalisation must find no spread in a constant row.
_EXACT_OPERANDS = re.compile("TreeEnsemble|Range|Resize|Upsample|(Layer|Instance|Group)Normal")
# Libraries compute these to within a rounding of 1, however small the result.
_SATURATING = re.compile(r"Sigmoid|Softplus|LogSoftmax|Mish|.*(Gelu|Classifier)|[CS]?[Ee]lu")
_SUMMED_ATTRIBUTES = ("class_weights", "target_weights", "coefficients")
# Integers too large for their product to fit are safe with these.
_NO_OVERFLOW = re.compile("Add|Sub|Div|Mod|TreeEnsemble|Scaler|Linear|SVM|Normalizer")


class Rounding:
    """One way for every rounding in a run to fall."""

    def __init__(self, graph: onnx.GraphProto, noise: Noise) -> None:
        self._size = np.float32(noise.size)
        self._rng = np.random.default_rng(noise.seed)
        self._weights = {tensor.name for tensor in graph.initializer}
        # Where the model tests for equality, it relies on equal operands giving equal results.
        self._tested: set[str] = set()
        for node in reversed(graph.node):
            is_needed = not self._tested.isdisjoint(node.output)
            if node.op_type == "Equal" or (is_needed and node.op_type not in ("Shape", "Size")):
                self._tested.update(reads_of(node))

    def shake_node(self, node: NodeProto) -> NodeProto:
        """Trees and linear models hold the terms of their sums as attributes."""
        if node.domain != "ai.onnx.ml":
            return node
        shaken = NodeProto.FromString(node.SerializeToString())
        for item in shaken.attribute:
            if item.name in _SUMMED_ATTRIBUTES:
                item.floats[:] = self._shake(np.array(item.floats, np.float32), node).tolist()
        return shaken

    def shake_operands(self, node: NodeProto, operands: Arrays) -> Arrays:
        if node.op_type in _SELECTING or _EXACT_OPERANDS.match(node.op_type):
            return operands
        return {name: self._shake(value, node) for name, value in operands.items()}

    def shake_results(self, node: NodeProto, results: Arrays) -> Arrays:
        is_lookup = node.op_type == "Gather" and node.input[0] in self._weights  # Perhaps narrow.
        if (node.op_type in _SELECTING and not is_lookup) or _takes_nearest(node):
            return results
        slack = abs(float(self._size)) / 50 if _SATURATING.fullmatch(node.op_type) else 0
        spare = is_lookup or node.op_type in _ARITHMETIC
        return {name: self._shake(value, node, spare, slack) for name, value in results.items()}

    def _shake(self, x: Any, node: NodeProto, spare_short: bool = True, slack: float = 0) -> Any:
        if not _is_real(x):
            return x
        if self._tested.isdisjoint(node.output):
            shares = self._rng.random(x.shape, np.float32) * 2 - 1
        else:
            shares = _scrambled(x, int(self._rng.integers(1 << 31)))
        shaken = x + x * (shares * self._size)
        if slack:
            shaken += np.copysign(slack * shares, x)
        is_kept = ~np.isfinite(shaken)  # Masks hold the lowest float, which must not overflow.
        if spare_short:  # With 16 significant bits at most, as counts and halves have.
            is_kept |= _bits(x) & 0xFF == 0
        return np.where(is_kept, x, shaken).astype(x.dtype, copy=False)


def check_domain(node: NodeProto, operands: Arrays, results: Arrays) -> None:
    """Raise `OutsideDomain` where implementations need not agree on what follows."""
    op, integers = node.op_type, [x for x in results.values() if _is_integer(x)]
    were_finite = op not in ("Constant", "ConstantOfShape") and _are_finite(operands)
    if were_finite and not _are_finite(results):
        raise OutsideDomain(f"{op} makes infinity or NaN")
    if op in ("Cast", "CastLike") and integers:
        x, ends = operands[node.input[0]], np.iinfo(integers[0].dtype)
        if _is_real(x) and not np.all((x > ends.min - 1.0) & (x < ends.max + 1.0)):
            raise OutsideDomain("a float is cast to an integer type that cannot hold it")
    # Noise does not reach the gates inside these, whose last bit a large state would magnify.
    is_gated = op in ("GRU", "LSTM") or any(item.HasField("g") for item in node.attribute)
    if is_gated and any(np.any(abs(x) > 1e3) for x in operands.values() if _is_real(x)):
        raise OutsideDomain(f"{op} gets numbers far beyond the range of a gate")
    # ONNX Runtime wraps in some operators, and saturates or goes through floats in others.
    may_overflow = integers and op not in _SELECTING and not _NO_OVERFLOW.match(op)
    if may_overflow and any(_is_integer(x) and np.any(x >= 1 << 24) for x in operands.values()):
        raise OutsideDomain(f"{op} may overflow")


def _takes_nearest(node: NodeProto) -> bool:
    modes = [item.s for item in node.attribute if item.name == "mode"]
    return node.op_type in ("Resize", "Upsample") and modes in ([], [b"nearest"])


def _is_real(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def _is_integer(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "iu"


def _are_finite(values: Arrays) -> bool:
    return all(np.isfinite(x).all() for x in values.values() if _is_real(x))


def _bits(x: NDArray[Any]) -> NDArray[np.uint32]:
    return x.astype(np.float32, copy=False).view(np.uint32)


def _scrambled(x: NDArray[Any], salt: int) -> NDArray[np.float32]:
    """Return numbers between -1 and 1 that look random, but are equal where `x` is."""
    hashed = (_bits(x) ^ np.uint32(salt)) * np.uint32(0x9E3779B1)  # Knuth's multiplicative hash.
    return np.asarray(hashed, np.float32) / np.float32(1 << 31) - 1
