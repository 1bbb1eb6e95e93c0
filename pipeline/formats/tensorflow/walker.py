"""Walks a graph and the functions that it calls, naming and ordering the nodes that are made."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterable, Sequence

from graphkiln.pipeline.formats.tensorflow import checks, dataflow, protos
from graphkiln.pipeline.formats.tensorflow.dataflow import Dataflow, in_order, node_of
from graphkiln.pipeline.formats.tensorflow.nodes import data, make_node, make_token, tokens
from graphkiln.pipeline.formats.tensorflow.protos import Message
from graphkiln.pipeline.formats.tensorflow.scopes import Bound, Scope, Tokens, joined
from graphkiln.pipeline.formats.tensorflow.tensors import AGAIN
from graphkiln.pipeline.formats.tensorflow.validation import check_form
from graphkiln.pipeline.graph import limits
from graphkiln.pipeline.graph.bugs import working_on
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.runtime.errors import ModelError


class Walker(ABC):
    def __init__(self, graph: Message) -> None:
        self.top = Scope(Dataflow(graph.node))
        self.variables: dict[Value, str] = {}  # Handles, which no node may keep.
        self.changes: set[Value] = set()  # The tokens of nodes that change state.
        self._functions = {f.signature.name: f for f in graph.library.function}
        self._names = set[str]()

    @abstractmethod
    def import_node(self, scope: Scope, node: Message) -> Bound: ...

    def walk(self, scope: Scope, edges: Iterable[str]) -> None:
        """Import the nodes behind these edges."""
        order = in_order(map(node_of, edges), lambda name: self._needs(scope, name), scope.bound)
        for name in order:
            node = _with_arguments(scope.flow.nodes[name], scope)
            with working_on(f"{node.op} node {scope.prefix + name!r}"):
                scope.bound[name] = self.import_node(scope, node)

    def call(
        self, outer: Scope, function: Message, name: str, given: Sequence[Value], after: Tokens = ()
    ) -> Bound:
        """Import a function's body into `outer`'s nodes."""
        if function is None or function.name not in self._functions:
            raise ModelError(f"Node {name!r} calls a function that the model lacks.", AGAIN)
        body = self._functions[function.name]
        formals = [argument.name for argument in body.signature.input_arg]
        results = [body.ret.get(argument.name, "") for argument in body.signature.output_arg]
        if len(formals) != len(given) or not all(results):
            raise ModelError(f"Node {name!r} does not fit its function {function.name!r}.", AGAIN)
        depth = limits.check_depth(outer.depth + 1)
        bound = ChainMap({key: Bound([value]) for key, value in zip(formals, given, strict=True)})
        scope = Scope(
            Dataflow(body.node_def), outer.nodes, bound, f"{name}/", depth, function.attr, after
        )
        edges = [*results, *(f"^{node}" for node in sorted(body.control_ret.values()))]
        self.walk(scope, edges)
        return Bound(scope.values(edges), scope.after(edges))

    def name(self, wanted: str) -> str:
        name, number = wanted, 0
        while name in self._names:
            name = f"{wanted}~{(number := number + 1)}"
        self._names.add(name)
        limits.check_nodes(len(self._names))
        return name

    def add(self, scope: Scope, node: Node, after: Tokens, changes: bool | None) -> Tokens:
        """Append a node. One with state `changes` it or not, and takes its turn through tokens."""
        if handle := next((value for value in node.reads if value in self.variables), None):
            raise changed_variable(node.label, self.variables[handle])
        if changes and (flags := data(after)):  # A run that fails a check changes nothing after it.
            after = (*tokens(after), self._token_for(scope, flags, f"{node.name}/checked"))
        scope.nodes.append(node)
        if changes is None:
            return after
        # Reads need no order among themselves.
        node.inputs += [token for token in tokens(after) if changes or token in self.changes]
        node.outputs.append(token := make_token(node.name))
        self.changes.update([token] if changes else [])
        return joined([[t for t in after if t not in node.inputs or not changes], [token]])

    def join(self, scope: Scope, flags: Sequence[Value]) -> Value:
        """Return one flag for these."""
        joint, *others = flags or [checks.passed()]
        both = protos.NodeDef(op="LogicalAnd")
        for flag in others:
            name = self.name(f"{node_of(flag.name)}/and")
            scope.nodes.append(make_node(name, both, [joint, flag], [checks.make_flag(name)]))
            joint = scope.nodes[-1].output
        return joint

    def delay(self, scope: Scope, value: Value, flags: Sequence[Value]) -> Value:
        """Return a value that is there once these checks have passed."""
        if not flags:
            return value
        name = self.name(f"{node_of(flags[-1].name)}/wait")
        flag, same = self.join(scope, flags), Value(f"{name}:0", declared=value.declared)
        scope.nodes.append(make_node(name, protos.NodeDef(op="IdentityN"), [value, flag], [same]))
        return same

    def _token_for(self, scope: Scope, flags: Sequence[Value], wanted: str) -> Value:
        """Return a token that makes an operator with state wait for these checks."""
        flag, name = self.join(scope, flags), self.name(wanted)
        outputs = [Value(f"{name}:0"), make_token(name)]
        scope.nodes.append(make_node(name, protos.NodeDef(op="Identity"), [flag], outputs))
        scope.nodes[-1].unsupported = "an operator with state waits for it"
        return outputs[-1]

    def _needs(self, scope: Scope, name: str) -> Iterable[str]:
        node = scope.flow.find(name)
        if node.op in dataflow.EXITS:
            return scope.flow.loop(node).needs
        if node.op in dataflow.MERGES and node.input[1:]:
            return scope.flow.choice(node).needs
        return map(node_of, checks.needed_edges(node))


def _with_arguments(node: Message, scope: Scope) -> Message:
    """Fill in the attributes that a function leaves to its caller."""
    if not scope.attributes or not any(given.placeholder for given in node.attr.values()):
        return node
    filled = protos.NodeDef.FromString(node.SerializeToString())
    for given in filled.attr.values():
        if given.placeholder and given.placeholder in scope.attributes:
            given.CopyFrom(scope.attributes[given.placeholder])
    check_form(filled)
    return filled


def changed_variable(label: str, variable: str) -> ModelError:
    return ModelError(
        f"{label} may change the variable {variable!r}, and a compiled model keeps no variables.",
        hint="Export the model for inference (training=False), and pass any state that it needs "
        "as inputs and outputs.",
    )
