"""Turns NodeDefs into nodes: calls inlined, constants and variables as values, no-ops gone.

Only what the outputs need is imported, so the rest of a training graph is never looked at.
"""

from abc import abstractmethod
from dataclasses import replace

import numpy as np

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.tensorflow import checks, dataflow, protos, structures
from graphkiln.pipeline.formats.tensorflow.files import assets, with_content
from graphkiln.pipeline.formats.tensorflow.nodes import definition_of, make_node
from graphkiln.pipeline.formats.tensorflow.operators import Operator
from graphkiln.pipeline.formats.tensorflow.protos import Message, attribute, type_attributes
from graphkiln.pipeline.formats.tensorflow.scopes import Bound, Scope, Tokens
from graphkiln.pipeline.formats.tensorflow.tensors import AGAIN, declare, read_weight
from graphkiln.pipeline.formats.tensorflow.translate import TRANSLATIONS
from graphkiln.pipeline.formats.tensorflow.walker import Walker, changed_variable
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.dtypes import BY_NAME
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.errors import ModelError
from graphkiln.runtime.frameworks import FILE_CONTENT
from graphkiln.store import Store

Literal = Weight | Message
"""Numbers, or a Tensor message of any other type."""

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")

# Each passes its inputs on, and differs from Identity only in training or while debugging.
_PASSING = frozenset(
    [
        *("Identity", "RefIdentity", "IdentityN", "Snapshot", "DeepCopy", "GuaranteeConst", "NoOp"),
        *("StopGradient", "PreventGradient", "PlaceholderWithDefault"),
        *("DebugGradientIdentity", "DisableCopyOnRead", "ControlTrigger"),
        *("Enter", "RefEnter", "NextIteration", "RefNextIteration", "LoopCond"),
    ]
)
_VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
_VARIABLE_READERS = {
    "ReadVariableOp": "Identity",
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
}
_ABSENT_FILE = FILE_CONTENT - 1


class Importer(Walker):
    def __init__(self, meta: Message, source: Source, store: Store) -> None:
        super().__init__(meta.graph_def)
        self.inputs: list[Value] = []
        self.literals: dict[Value, Literal] = {}
        self._meta, self._source, self._store = meta, source, store
        self._assets = assets(meta)
        self._contents: dict[Value, str] = {}  # Of variables.
        self._constant_contents: dict[str, Value] = {}
        self._variable_types: dict[str, int] = {}

    @abstractmethod
    def variable(self, name: str) -> Literal | Graph:
        """Return a variable's content once loaded, or the nodes that compute it from constants."""

    def prepare(self, resource: Node) -> None:
        """Attach what fills a table, or any other resource, to the node that makes it."""

    def literal(self, scope: Scope, name: str, literal: Literal) -> Value:
        if isinstance(literal, Weight):
            value = Value.holding(f"{name}:0", literal)
        else:
            attributes = {"dtype": {"type": literal.dtype}, "value": {"tensor": literal}}
            definition = protos.NodeDef(op="Const", attr=attributes)
            definition = with_content(definition, self._store.map(self._source.model))
            kind = protos.TYPE_NAMES.get(literal.dtype, "unknown")
            value = Value(f"{name}:0", declared=declare(kind))
            scope.nodes.append(make_node(name, definition, [], [value]))
            scope.nodes[-1].unsupported = f"it is a {kind} tensor"
        self.literals[value] = literal
        return value

    def import_node(self, scope: Scope, node: Message) -> Bound:
        if node.op in dataflow.EXITS:
            return structures.raise_loop(self, scope, node)
        if node.op in dataflow.MERGES and node.input[1:]:
            return structures.raise_choice(self, scope, node)
        name = self.name(scope.prefix + node.name)
        if node.op in checks.CHECKS:
            return self._check(scope, name, node)
        inputs, after = scope.values(node.input), scope.after(node.input)
        # What a reference holds depends on when it is read.
        edges = (
            edge for edge, value in zip(node.input, inputs, strict=False) if value.by_reference
        )
        timed = any(after != scope.after([edge]) for edge in edges)
        if node.op in dataflow.SWITCHES:
            return structures.switch(scope, node, inputs, after)
        if node.op in (*_PASSING, *dataflow.MERGES) and not (timed and node.op == "Identity"):
            return Bound(inputs, after)
        if (origin := self._origin(scope, name, node)) is not None:
            return Bound([origin], after)
        if node.op in CALLS:
            return self.call(scope, attribute(node, "f"), name, inputs, after)
        if node.op in self._functions:
            return self._call_by_name(scope, name, node, inputs, after)
        if node.op in structures.FUNCTIONAL:
            return structures.FUNCTIONAL[node.op](self, scope, name, node, inputs, after)
        if inputs and inputs[0] in self.variables:
            return self._use_variable(scope, name, node, inputs, after)
        if timed:
            return self._leftover(scope, name, node, inputs, after, reads_state=True)
        return self._operator(scope, name, node, inputs, after)

    def _check(self, scope: Scope, name: str, node: Message) -> Bound:
        check = checks.make_check(scope, name, node)
        after = self.add(scope, check, scope.after(checks.needed_edges(node)), None)
        *outputs, flag = check.results
        return Bound(outputs, (*after, flag))

    def _call_by_name(
        self, scope: Scope, name: str, node: Message, inputs: list[Value], after: Tokens
    ) -> Bound:
        """Import a node whose operator is a function. Its results keep their own names."""
        called = protos.NodeDef(attr={"f": {"func": {"name": node.op, "attr": node.attr}}})
        results = [argument.name for argument in self._functions[node.op].signature.output_arg]
        bound = self.call(scope, attribute(called, "f"), name, inputs, after)
        return replace(bound, arguments=results)

    def _origin(self, scope: Scope, name: str, node: Message) -> Value | None:
        """Return the value of a constant, an asset, an input or a variable."""
        if not scope.prefix and node.name in self._assets:
            return self.literal(scope, name, self._asset(self._assets[node.name]))
        if node.op in ("Const", "HostConst"):
            tensor = attribute(node, "value", protos.Tensor())
            if not isinstance(tensor, protos.Tensor) or not tensor.dtype:
                raise ModelError(f"The Const node {name!r} has no value.", AGAIN)
            weight = read_weight(tensor, name, self._source.model, self._store)
            return self.literal(scope, name, weight or tensor)
        if node.op in PLACEHOLDERS:
            self.inputs.append(Value(f"{name}:0"))
            return self.inputs[-1]
        if node.op == "VarHandleOp":
            self.variables[handle := Value(f"{name}:0")] = node.name
            self._variable_types[node.name] = attribute(node, "dtype", 0)
            return handle
        return self._content(scope, node.name) if node.op in _VARIABLES else None

    def _asset(self, file: str) -> Message:
        """Return a string constant that holds a file's content in place of its name.

        An absent file is only marked: many SavedModels name one that no output needs.
        """
        key, string = self._source.files.get(file), protos.TYPE_CODES["string"]
        content = self._store.get(key) if key else file.encode()
        mark = FILE_CONTENT if key else _ABSENT_FILE
        return protos.Tensor(dtype=string, string_val=[content], version_number=mark)

    def _content(self, scope: Scope, variable: str) -> Value:
        if variable in self._constant_contents:
            return self._constant_contents[variable]
        content = self.variable(variable)
        if isinstance(content, Graph):
            copy = edit.clone(content)
            for node in copy.all_nodes():
                node.name = self.name(node.name)
            scope.nodes.extend(copy.nodes)
            (value,) = copy.outputs
        else:
            value = self.literal(scope, self.name(f"{variable}/value"), content)
        self._contents[value] = variable
        return self._constant_contents.setdefault(variable, value) if value.constant else value

    def _use_variable(
        self, scope: Scope, name: str, node: Message, inputs: list[Value], after: Tokens
    ) -> Bound:
        variable = self.variables[inputs[0]]
        inputs = [self._content(scope, variable), *inputs[1:]]
        if node.op == "VarIsInitializedOp":
            return Bound([self.literal(scope, name, Weight.of(np.array(True)))], after)
        if node.op not in _VARIABLE_READERS:
            raise changed_variable(f"{node.op} node {name!r}", variable)
        if node.op == "ReadVariableOp":
            return Bound(inputs, after)
        kept = {k: node.attr[k] for k in ("Tindices", "batch_dims", "out_type") if k in node.attr}
        plain = protos.NodeDef(op=_VARIABLE_READERS[node.op], attr=kept)
        plain.attr["T" if plain.op == "Shape" else "Tparams"].type = self._variable_types[variable]
        if plain.op == "GatherV2":
            axis = np.array(attribute(node, "batch_dims", 0), np.int32)
            inputs.append(Value.holding(f"{name}/axis", Weight.of(axis)))
            plain.attr["Taxis"].type = protos.TYPE_CODES["int32"]
        return self._operator(scope, name, plain, inputs, after)

    def _operator(
        self, scope: Scope, name: str, node: Message, inputs: list[Value], after: Tokens
    ) -> Bound:
        translation = TRANSLATIONS.get(node.op)
        if translation is None or not type_attributes(node) <= BY_NAME.keys():
            return self._leftover(scope, name, node, inputs, after)
        arguments = translation.outputs(node)
        outputs = [Value(f"{name}:{position}") for position in range(len(arguments))]
        after = self.add(scope, make_node(name, node, inputs, outputs), after, None)
        return Bound(outputs, after, arguments)

    def _leftover(
        self,
        scope: Scope,
        name: str,
        definition: Message,
        inputs: list[Value],
        after: Tokens,
        reads_state: bool = False,
    ) -> Bound:
        """Import a node that only TensorFlow can run."""
        operator = Operator(definition, name)
        outputs = [
            Value(f"{name}:{n}", declared=declare(slot.kind), by_reference=slot.by_reference)
            for n, slot in enumerate(operator.outputs)
        ]
        node = make_node(name, definition, inputs, outputs)
        for value, slot in zip(inputs, operator.inputs, strict=False):
            if slot.by_reference and value in self._contents:
                raise changed_variable(node.label, self._contents[value])
            if slot.by_reference and value in self.literals:
                raise ModelError(
                    f"{node.label} changes its input {slot.argument!r}, but that is the constant "
                    f"{value.name!r}.",
                    hint="Freeze the graph for inference, with is_training off.",
                )
        other_types = sorted(type_attributes(definition) - BY_NAME.keys())
        if node.op in TRANSLATIONS:
            node.unsupported = f"it works on {(other_types or ['reference'])[0]} tensors"
        else:
            node.unsupported = f"the operator {node.op} has no translation"
        if library := self._library_for(definition):
            node.attributes["library"] = library
        if not inputs and "shared_name" in operator.defaults:
            self.prepare(node)
        has_state = operator.has_state or reads_state
        after = self.add(scope, node, after, not operator.only_reads if has_state else None)
        return Bound(outputs, after, [slot.argument for slot in operator.outputs])

    def _library_for(self, node: Message) -> bytes:
        """Return the functions that a node's attributes name, and those that they call."""
        library, nodes, data = protos.Library(), [node], self._store.map(self._source.model)
        for user in nodes:
            named = (f.name for a in user.attr.values() for f in (a.func, *a.list.func))
            known = {function.signature.name for function in library.function}
            for name in sorted(({user.op, *named} & self._functions.keys()) - known):
                library.function.append(function := self._functions[name])
                del library.function[-1].node_def[:]
                library.function[-1].node_def.extend(
                    with_content(n, data) for n in function.node_def
                )
                nodes += function.node_def
        serialised: bytes = library.SerializeToString(deterministic=True)
        return serialised


def require_assets(graph: Graph) -> None:
    """Refuse a pruned graph that still reads an absent file."""
    for node in (node for node in graph.all_nodes() if node.op == "Const"):
        tensor = attribute(definition_of(node), "value")
        if tensor.version_number == _ABSENT_FILE:
            raise ModelError(
                f"The SavedModel's file {tensor.string_val[0].decode()} does not exist, and the "
                "outputs need it.",
                hint="Copy the SavedModel's whole folder again, or export the model again.",
            )
