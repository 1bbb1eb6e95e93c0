"""Strings and maps as numbers, so that a classical model needs no framework.

Such a model only moves strings about and looks them up. So each string that it mentions gets a
number, its *code*, and the runtime converts at the ports. All other strings share one code.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto

from graphkiln.pipeline.engines.pins import left_to_framework
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT64
from graphkiln.pipeline.graph.model import GearGraph, Node, RawAttribute, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.ops.ml import DOMAIN
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.shapes import GearShapes

_FIRST = slice(1)
_MOVES = {  # The inputs whose elements each passes on.
    **dict.fromkeys(["Expand", "Flatten", "Gather", "GatherElements", "Identity"], _FIRST),
    **dict.fromkeys(["Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"], _FIRST),
    **dict.fromkeys(["Unsqueeze", f"{DOMAIN}.ArrayFeatureExtractor"], _FIRST),
    "Concat": slice(None),
    "Where": slice(1, None),
}
_INTEGER_LABELS = {
    f"{DOMAIN}.LinearClassifier": "classlabels_ints",
    f"{DOMAIN}.SVMClassifier": "classlabels_ints",
    f"{DOMAIN}.TreeEnsembleClassifier": "classlabels_int64s",
}
_DEFAULT_STRING = "_Unused"  # LabelEncoder's.


class _NeedsText(Exception):
    """Some node does more with a string than codes can."""


def code_strings(gear: GearGraph, shapes: GearShapes, options: Options) -> None:
    """Replace all strings by codes, or none. Call it before shapes are inferred."""
    graph = gear.graph
    if options.dump or any(left_to_framework(node, options) for node in graph.nodes):
        return  # The user asks for the source's own tensors, or for its runtime.
    edit.prune(graph)
    read = {value for node in graph.nodes for value in node.reads}
    inputs = [v for v in graph.inputs if v in read and _is_text(v) and shapes.inputs.get(v.name)]
    coder = _Coder(inputs)
    try:
        nodes = [part for node in graph.nodes for part in coder.rewrite(node)]
    except (_NeedsText, UnicodeDecodeError):
        return
    if not coder.open.isdisjoint(graph.outputs):
        return
    graph.nodes, gear.strings = nodes, [*coder.codes]
    symbols = {symbol.name: symbol for symbol in gear.dimensions}
    for value in coder.coded:
        value.declared = onnx.helper.make_tensor_type_proto(INT64.code, None).SerializeToString()
    for value, codes in coder.constants.items():
        value.constant, value.dtype, value.shape = Weight.of(codes, None), INT64, codes.shape
    for value in inputs:
        sizes = shapes.inputs[value.name] or ()
        value.dtype = INT64
        value.shape = tuple(size if isinstance(size, int) else symbols[size] for size in sizes)
    ports = [*((v.name, v) for v in inputs), *zip(gear.output_names, graph.outputs, strict=True)]
    gear.coded = {name: ("string", ()) for name, value in ports if value in coder.coded}


def code_maps(gear: GearGraph, options: Options) -> None:
    """Leave to the runtime each ZipMap that only makes an output. Shapes must be known."""
    graph = gear.graph
    makers = {node.output: node for node in graph.nodes if _name(node) == f"{DOMAIN}.ZipMap"}
    for index, value in enumerate(graph.outputs):
        node = makers.get(value)
        if node is None or options.dump or left_to_framework(node, options):
            continue
        try:
            texts = _texts(node, "classlabels_strings")
        except UnicodeDecodeError:
            continue
        numbers, table = _numbers(node, "classlabels_int64s"), node.input(0)
        keys = texts or numbers
        if table.dtype is FLOAT32 and table.shape[1:] == (len(keys),) == (len(set(keys)),):
            codes = {text: code for code, text in enumerate(dict.fromkeys([*gear.strings, *texts]))}
            kind = f"seq(map({'string' if texts else 'int64'},tensor(float)))"
            columns = tuple([codes[text] for text in texts] or numbers)
            gear.coded[gear.output_names[index]] = kind, columns
            gear.strings, graph.outputs[index] = [*codes], table
    if makers:
        edit.prune(graph)


class _Coder:
    """It changes nothing in the graph, since a later node may yet need the text."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self.codes: dict[str, int] = {}
        self.coded = set(inputs)
        self.open = set(self.coded)  # These may hold the code that all other strings share.
        self.constants: dict[Value, Any] = {}

    def rewrite(self, node: Node) -> list[Node]:
        name, reads_codes = _name(node), not self.coded.isdisjoint(node.reads)
        if name in (f"{DOMAIN}.LabelEncoder", f"{DOMAIN}.CategoryMapper"):
            return [self._look_up(node, reads_codes)]
        if not reads_codes:
            if name == "Constant":
                return self._constant(node)
            return self._classify(node) if name in _INTEGER_LABELS else [node]
        if name == f"{DOMAIN}.OneHotEncoder" and (texts := _texts(node, "cats_strings")):
            return [_with(node, ["cats_strings"], cats_int64s=self._code(texts))]
        if name in _MOVES and self.coded.issuperset(node.inputs[_MOVES[name]]):
            self.coded.update(node.results)
            self.open.update(() if self.open.isdisjoint(node.reads) else node.results)
        elif name == "Equal":
            if not self.coded.issuperset(node.reads) or self.open.issuperset(node.reads):
                raise _NeedsText
        elif name not in ("Shape", "Size"):
            raise _NeedsText
        return [node]

    def _look_up(self, node: Node, reads_codes: bool) -> Node:
        if any(name.endswith("_tensor") for name in node.attributes):
            raise _NeedsText  # It falls back, and ONNX Runtime has few such kernels for integers.
        if node.op == "CategoryMapper" and reads_codes:
            renamed = {"keys_strings": "cats_strings", "values_int64s": "cats_int64s"}
            table = {new: node.attributes.get(old) for new, old in renamed.items()}
            table["default_int64"] = node.attributes.get("default_int64", -1)
            node = replace(node, op="LabelEncoder", version=2, attributes=table)
        if reads_codes:
            if not (keys := _texts(node, "keys_strings")):
                raise _NeedsText
            node = _with(node, ["keys_strings"], keys_int64s=self._code(keys))
        if values := _texts(node, "values_strings"):
            [default] = self._code(_texts(node, "default_string") or [_DEFAULT_STRING])
            old = "values_strings", "default_string"
            node = _with(node, old, values_int64s=self._code(values), default_int64=default)
            self.coded.add(node.output)
        return node

    def _classify(self, node: Node) -> list[Node]:
        """Number the classes from 0: ONNX Runtime gives two classes no other labels faithfully."""
        if len(labels := _texts(node, "classlabels_strings")) < 2 or not node.outputs[0]:
            return [node]
        places, place = [*range(len(labels))], Value(f"{node.output.name}~place")
        numbered = _with(node, ["classlabels_strings"], **{_INTEGER_LABELS[_name(node)]: places})
        numbered.outputs = [place, *node.outputs[1:]]
        table = {"keys_int64s": places, "values_int64s": self._code(labels)}
        name, version = f"{node.name}~label", max(node.version, 2)
        self.coded.add(node.output)
        return [
            numbered,
            Node("LabelEncoder", [place], [node.output], table, name, DOMAIN, version),
        ]

    def _constant(self, node: Node) -> list[Node]:
        tensor = _attribute(node, "value").t
        if tensor.data_type != TensorProto.STRING:
            return [node]
        codes = self._code([text.decode() for text in tensor.string_data])
        self.constants[node.output] = np.array(codes, np.int64).reshape(tensor.dims)
        self.coded.add(node.output)
        return []

    def _code(self, texts: Iterable[str]) -> list[int]:
        return [self.codes.setdefault(text, len(self.codes)) for text in texts]


def _name(node: Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _is_text(value: Value) -> bool:
    return onnx.TypeProto.FromString(value.declared).tensor_type.elem_type == TensorProto.STRING


def _with(node: Node, dropped: Sequence[str], **added: Any) -> Node:
    kept = {name: value for name, value in node.attributes.items() if name not in dropped}
    return replace(node, attributes=kept | added)


def _attribute(node: Node, name: str) -> AttributeProto:
    raw = node.attributes.get(name)
    return AttributeProto.FromString(raw.data if isinstance(raw, RawAttribute) else b"")


def _texts(node: Node, name: str) -> list[str]:
    """Return an attribute of one string or of several, or nothing."""
    if isinstance(plain := node.attributes.get(name), str):
        return [plain]
    attribute = _attribute(node, name)
    return [text.decode() for text in ([attribute.s] if attribute.s else attribute.strings)]


def _numbers(node: Node, name: str) -> list[Any]:
    return numbers if isinstance(numbers := node.attributes.get(name), list) else []
