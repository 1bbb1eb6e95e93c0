"""The values that an ONNX model treats specially, traced back to the inputs that supply them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from graphkiln.pipeline.formats.reference import Column, Survey

Columns = list[Column]
"""What each position of a tensor's last axis holds, or one entry for the whole tensor."""

_CATEGORIES = {
    "CategoryMapper": ("cats_strings", "cats_int64s"),
    "DictVectorizer": ("string_vocabulary", "int64_vocabulary"),
    "LabelEncoder": ("keys_strings", "keys_int64s", "keys_floats", "keys_tensor"),
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
_SAME_COLUMNS = {"Cast", "Flatten", "Identity", "Imputer", "Reshape", "Squeeze", "Unsqueeze"}
_SAME_VALUES = {"Expand", "Split", "StringNormalizer", "Tile", "Tokenizer", "Transpose"}
_COMPARING = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_DISCRETE = {"Cast", "Ceil", "Floor", "Round", *_COMPARING}
_IN_SET = 6  # TreeEnsemble numbers its modes, where the older operators name them.
_MEMBERSHIP = ("BRANCH_EQ", "BRANCH_NEQ", 4, 5, _IN_SET)
_MOST_COLUMNS = 4096
_LARGEST_CONSTANT = 1 << 22


class Landmarks:
    """The part of a survey that is `found` by one pass over the main graph."""

    def __init__(
        self, graph: onnx.GraphProto, read: Callable[[onnx.TensorProto], NDArray[Any]]
    ) -> None:
        self.found = Survey(categories=defaultdict(list), thresholds=defaultdict(list))
        self._read = read
        self._constants: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        ports = [port for port in graph.input if port.name not in self._constants]
        self._columns = {port.name: _columns_of(port) for port in ports}
        self._ranks = {port.name: len(port.type.tensor_type.shape.dim) for port in ports}
        self._discrete = {name for n in graph.node if n.op_type in _DISCRETE for name in n.input}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute:
                self._constants[node.output[0]] = onnx.helper.get_attribute_value(node.attribute[0])
            elif node.input and node.output:
                self._note_sizes_and_divisors(node)
                if any(name in self._columns for name in node.input):
                    self._visit(node, self._attributes(node))

    def _visit(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> None:
        columns = self._columns.get(node.input[0], [])
        if node.op_type in _CATEGORIES:
            listed = [attributes[name] for name in _CATEGORIES[node.op_type] if name in attributes]
            for column in columns:
                self.found.categories[column] += [value for values in listed for value in values]
        elif node.op_type.startswith("TreeEnsemble"):
            for feature, is_category, values in _splits(attributes):
                lists = self.found.categories if is_category else self.found.thresholds
                for column in _pick(columns, [feature]):
                    lists[column] += values
        elif node.op_type == "Binarizer":
            self._note_comparison(columns, np.array(attributes.get("threshold", 0.0)))
        elif node.op_type in _COMPARING:
            for name, other in zip(node.input, reversed(node.input), strict=True):
                self._note_comparison(self._columns.get(name, []), self._constant(other))
        elif node.op_type in ("MatMul", "Gemm") and len(columns) > 1:
            self._note_ignored(columns, self._constant(node.input[1]), attributes.get("transB", 0))
        elif passed := self._pass_on(node, columns, attributes):
            self._columns |= dict.fromkeys(node.output, passed)

    def _pass_on(self, node: onnx.NodeProto, columns: Columns, attributes: Any) -> Columns:
        """Return the columns of a node's result, if it holds its inputs' values."""
        last = (-1, self._ranks.get(columns[0].input, 0) - 1) if columns else ()
        operands = [self._constant(name) for name in node.input[1:4]]
        match node.op_type, operands:
            case "ArrayFeatureExtractor", [np.ndarray() as indices]:
                return _pick(columns, indices.ravel().tolist())
            case "Gather", [np.ndarray() as indices] if attributes.get("axis", 0) in last:
                return _pick(columns, indices.ravel().tolist())
            case "Slice", [np.ndarray() as starts, np.ndarray() as ends, np.ndarray() as axes]:
                is_cut = len(columns) > 1 and axes.size and axes[-1] in last
                return columns[starts[-1] : ends[-1]] if is_cut else columns
            case "Concat", _ if all(name in self._columns for name in node.input):
                return [column for name in node.input for column in self._columns[name]]
            case "Gather" | "Slice", _:
                return columns
        if node.op_type in _SAME_VALUES:
            return list(dict.fromkeys(Column(column.input) for column in columns))
        return columns if node.op_type in _SAME_COLUMNS else []

    def _note_comparison(self, columns: Columns, constant: NDArray[Any] | None) -> None:
        if constant is None or not 0 < constant.size <= _MOST_COLUMNS:
            return
        values = constant.ravel().tolist()
        found = self.found.categories if constant.dtype == object else self.found.thresholds
        for position, column in enumerate(columns):
            found[column] += [values[position]] if len(values) == len(columns) else values

    def _note_ignored(self, columns: Columns, weights: NDArray[Any] | None, flip: int) -> None:
        if weights is not None and weights.ndim == 2:
            zeros = np.count_nonzero(weights == 0, axis=0 if flip else 1)
            if len(zeros) == len(columns) and zeros.any():
                self.found.ignored.append(columns[zeros.argmax()])

    def _note_sizes_and_divisors(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Mod" or (node.op_type == "Div" and node.output[0] in self._discrete):
            if (divisors := self._constant(node.input[-1])) is not None:
                self.found.divisors += [
                    float(x) for x in divisors.ravel()[:8] if 0 < abs(x) < np.inf
                ]
        elif node.op_type == "Resize" and len(node.input) == 4:
            sizes = self._constant(node.input[3])
            if sizes is not None and self._attributes(node).get("mode", "nearest") == "nearest":
                self.found.resized_to += sizes[-2:].tolist()

    def _constant(self, name: str) -> NDArray[Any] | None:
        value = self._constants.get(name)
        if isinstance(value, onnx.TensorProto):
            return self._read(value) if np.prod(value.dims) <= _LARGEST_CONSTANT else None
        return np.array(value) if isinstance(value, int | float | list) else None

    def _attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        """Return a node's attributes, with text as `str` and tensors as lists."""

        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return self._read(value).ravel().tolist()
            if isinstance(value, list):
                return [plain(item) for item in value]
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return {item.name: plain(onnx.helper.get_attribute_value(item)) for item in node.attribute}


def _columns_of(port: onnx.ValueInfoProto) -> Columns:
    sizes = port.type.tensor_type.shape.dim
    if len(sizes) > 1 and 0 < sizes[-1].dim_value <= _MOST_COLUMNS:
        return [Column(port.name, position) for position in range(sizes[-1].dim_value)]
    return [Column(port.name)]


def _pick(columns: Columns, positions: list[int]) -> Columns:
    if len(columns) == 1:
        return columns
    return [columns[n] for n in positions if -len(columns) <= n < len(columns)]


def _splits(tree: dict[str, Any]) -> Iterator[tuple[int, bool, list[float]]]:
    """Yield each branch's feature, whether that is a category, and the values that it names."""
    names = ("nodes_values", "nodes_values_as_tensor", "nodes_splits")
    thresholds: list[float] = next((tree[name] for name in names if name in tree), [])
    members = iter(tree.get("membership_values", []))  # A NaN ends each set.
    branches = tree.get("nodes_featureids", []), thresholds, tree.get("nodes_modes", [])
    for feature, value, mode in zip(*branches, strict=False):
        if mode in _MEMBERSHIP:
            listed = list(takewhile(math.isfinite, members)) if mode == _IN_SET else [value]
            yield feature, True, [*listed, max(listed, default=0) + 1]
        elif mode != "LEAF":
            yield feature, False, [value]
