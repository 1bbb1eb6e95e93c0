"""TensorFlow as the reference for its own models."""

from collections import defaultdict

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.reference import (
    NARROW_ARITHMETIC,
    Arrays,
    Noise,
    Reference,
    ReferenceFailure,
    Survey,
    coarsest,
)
from graphkiln.pipeline.formats.tensorflow.interface import read_model
from graphkiln.pipeline.formats.tensorflow.nodes import definition_of
from graphkiln.pipeline.formats.tensorflow.operators import load_tensorflow
from graphkiln.pipeline.formats.tensorflow.original import Loaded, Original
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_NAMES, attribute, type_attributes
from graphkiln.pipeline.formats.tensorflow.tensors import kind_of
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.errors import ModelError
from graphkiln.runtime.interrupts import interruptibly
from graphkiln.store import Store

_LOOPING = ("LoopCond", "StatelessWhile", "While")
_MEASURING = ("Rank", "Shape", "ShapeN", "Size")  # Rounding does not reach their results.

# Their results hold the values of their inputs. Keras wraps negative ids around with SelectV2.
_REARRANGING = frozenset(
    ["Cast", "ConcatV2", "ExpandDims", "Pack", "Reshape", "SelectV2", "Squeeze", "StridedSlice"]
) | {"Slice", "Split", "SplitV", "Tile", "Transpose", "Unpack"}


class TensorFlowReference(Reference):
    def __init__(self, source: Source, store: Store, options: Options) -> None:
        try:
            self._gist = load_tensorflow("Verification").gist
        except ModelError:
            raise ReferenceFailure(
                "TensorFlow cannot be imported; pip install 'graphkiln[tensorflow]'"
            ) from None
        model = read_model(source, store, options)
        arithmetic = dict(zip(model.fetches, _arithmetic_of(model.graph), strict=True))
        self.survey = Survey(arithmetic, _index_limits(model.graph), _steering_inputs(model.graph))
        self._original = Original.of(model, source, options, store)
        self._plain = self._load(optimise=False)

    def run(self, feeds: Arrays) -> Arrays:
        return self._run(self._plain, feeds)

    def run_differently(self, feeds: Arrays, weights: Noise | None) -> Arrays:
        return self._run(self._load(optimise=weights is None, noise=weights), feeds)

    def _load(self, optimise: bool, noise: Noise | None = None) -> Loaded:
        try:
            return Loaded(self._original, 1, optimise, noise)
        except Exception as error:
            raise ReferenceFailure(f"TensorFlow cannot load it: {self._gist(error)}") from None

    def _run(self, loaded: Loaded, feeds: Arrays) -> Arrays:
        try:
            return interruptibly(lambda: loaded.run(feeds), stop=loaded.session.close)
        except Exception as error:
            raise ReferenceFailure(f"TensorFlow cannot run it: {self._gist(error)}") from None


def _arithmetic_of(graph: Graph) -> list[str]:
    """Return the coarsest arithmetic upstream of each output. Subgraphs count as a whole."""
    kinds: dict[Value, str] = {}

    def arithmetic(value: Value) -> str:
        return kinds.get(value) or NARROW_ARITHMETIC.get(
            value.dtype.name if value.dtype else "", "fp32"
        )

    for node in graph.nodes:
        if node.op not in _MEASURING:
            nodes = [node, *(inner for body in node.subgraphs for inner in body.all_nodes())]
            types = {name for inner in nodes for name in type_attributes(definition_of(inner))}
            own = [NARROW_ARITHMETIC[name] for name in types & NARROW_ARITHMETIC.keys()]
            kinds |= dict.fromkeys(node.results, coarsest([*own, *map(arithmetic, node.reads)]))
    return [arithmetic(value) for value in graph.outputs]


def _steering_inputs(graph: Graph) -> set[str]:
    """Any integer may set a size. So may any float, if the graph loops or makes one an integer."""

    def lets_floats_steer(node: Node) -> bool:
        definition = definition_of(node)
        read, made, counted = (
            TYPE_NAMES.get(attribute(definition, name, 0), "") for name in ("SrcT", "DstT", "Tidx")
        )
        return node.op in _LOOPING or ("float" in read and "int" in made) or "float" in counted

    is_any = any(map(lets_floats_steer, graph.all_nodes()))
    return {x.name for x in graph.inputs if is_any or "float" not in kind_of(x)}


def _index_limits(graph: Graph) -> dict[str, int]:
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.all_nodes():
        for value in node.reads:
            readers[value].append(node)
    limits: dict[str, int] = {}
    for port in graph.inputs:
        carriers = [port]
        for value in carriers:
            for node in readers[value]:
                if node.op in ("Gather", "GatherV2") and node.inputs[1] is value:
                    table, axis = node.input(0).constant, node.optional_input(2)
                    number = axis.constant.array().item() if axis and axis.constant else 0
                    if table and -len(table.shape) <= number < len(table.shape):
                        length = table.shape[number]
                        limits[port.name] = min(length, limits.get(port.name, length))
                elif node.op in _REARRANGING:
                    carriers += [result for result in node.results if result not in carriers]
    return limits
