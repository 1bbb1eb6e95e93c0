"""Writes nodes as TensorFlow functions again, alike each time."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from graphkiln.pipeline.formats.tensorflow import protos
from graphkiln.pipeline.formats.tensorflow.checks import CHECKS
from graphkiln.pipeline.formats.tensorflow.files import valid_name
from graphkiln.pipeline.formats.tensorflow.nodes import data, definition_of, is_token, tokens
from graphkiln.pipeline.formats.tensorflow.operators import Operator
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_CODES, TYPE_NAMES, Message
from graphkiln.pipeline.formats.tensorflow.tensors import kind_of, write_tensor
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.runtime.frameworks import CALL_NODE, SETUP_NODE

# Fixed, so that a function's bytes do not depend on the TensorFlow that is installed.
_PRODUCER = 22

# Across a function's boundary a token is a flag, and a tensor list is serialised.
_CROSSING = {"control": "bool", "variant": "string"}


@dataclass(frozen=True)
class _Edge:
    text: str
    kind: str

    @property
    def control(self) -> str:
        return f"^{self.text.partition(':')[0]}"


def write_function(graph: Graph) -> bytes:
    """Return a graph that has a Placeholder for each input, and one call of one function."""
    whole = protos.GraphDef(versions={"producer": _PRODUCER})
    kinds = [_CROSSING.get(kind := kind_of(value), kind) for value in graph.inputs]
    body = _Body(whole.library)
    for value, kind in zip(graph.inputs, kinds, strict=True):
        edge = body.edges[value] = body.argument(kind)
        if kind_of(value) == "variant":
            body.edges[value] = body.helper("ParseTensor", "output", [edge], out_type="variant")
    body.add_all(graph.nodes)
    function = body.finish([body.leaving(value) for value in graph.outputs])
    inputs = [f"input_{n}" for n in range(len(kinds))]
    for name, kind in zip(inputs, kinds, strict=True):
        whole.node.add(name=name, op="Placeholder", attr={"dtype": {"type": TYPE_CODES[kind]}})
    whole.node.add(name=CALL_NODE, op=function, input=inputs)
    for n, setup in enumerate(map(_setup, graph.all_nodes())):
        if setup.node:
            _merge(whole.library, setup.library.function)
            whole.node.add(name=f"{SETUP_NODE}_{n}", op=setup.node[-1].op)
    serialised: bytes = whole.SerializeToString(deterministic=True)
    return serialised


def write_node(node: Node) -> tuple[bytes, dict[str, Value]]:
    """Return a graph that ends with this node, and the value for each of its Placeholders."""
    whole = protos.GraphDef()
    body = _Body(whole.library)
    inputs = {f"input_{n}": value for n, value in enumerate(dict.fromkeys(node.reads))}
    for name, value in inputs.items():
        kind = "bool" if is_token(value) else kind_of(value)
        whole.node.add(name=name, op="Placeholder", attr={"dtype": {"type": TYPE_CODES[kind]}})
        body.edges[value] = _Edge(name, kind)
    body.add(node)
    whole.node.extend(body.function.node_def)
    whole.node[-1].name = CALL_NODE
    return whole.SerializeToString(), inputs


def operator_types(graph: Graph) -> tuple[str, ...]:
    """Return the operators that TensorFlow must have to run the nodes, and to prepare them."""
    nodes, functions = list(graph.all_nodes()), protos.Library()
    for node in nodes:
        functions.MergeFromString(node.attributes.get("library", b""))
        functions.MergeFrom(_setup(node).library)
    ops = {n.op for n in nodes} | {n.op for f in functions.function for n in f.node_def}
    return tuple(sorted(ops - {function.signature.name for function in functions.function}))


def _setup(node: Node) -> Message:
    weight = node.attributes.get("setup")
    return protos.GraphDef.FromString(weight.array().tobytes() if weight else b"")


@dataclass
class _Body:
    library: Message
    function: Message = field(default_factory=protos.FunctionDef)
    edges: dict[Value, _Edge] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)

    def argument(self, kind: str) -> _Edge:
        name = valid_name(f"argument_{len(self.function.signature.input_arg)}", self.names)
        self.function.signature.input_arg.add(name=name, type=TYPE_CODES[kind])
        return _Edge(name, kind)

    def edge(self, value: Value) -> _Edge:
        if value not in self.edges and value.constant:
            self.edges[value] = self._literal(write_tensor(value.constant.array()))
        return self.edges[value]

    def helper(self, op: str, result: str, inputs: Sequence[_Edge], **types: str) -> _Edge:
        name = valid_name(op, self.names)
        attributes = {key: {"type": TYPE_CODES[kind]} for key, kind in types.items()}
        self.function.node_def.add(
            name=name, op=op, input=[e.text for e in inputs], attr=attributes
        )
        return _Edge(f"{name}:{result}:0", types.get("out_type", "string"))

    def leaving(self, value: Value) -> _Edge:
        edge = self.edge(value)
        if edge.kind == "variant":
            return self.helper("SerializeTensor", "serialized", [edge], T="variant")
        return self._flag(edge) if is_token(value) else edge

    def add_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            added = self.add(node)
            if node.op in CHECKS and (flag := node.outputs[-1]):
                self.edges[flag] = self._flag(added)

    def finish(self, results: Sequence[_Edge], effects: Sequence[Value] = ()) -> str:
        """Add the function to the library, and return its name."""
        signature = self.function.signature
        for n, edge in enumerate(results):
            signature.output_arg.add(name=f"result_{n}", type=TYPE_CODES[edge.kind])
            self.function.ret[f"result_{n}"] = edge.text
        for n, token in enumerate(effects):
            signature.control_output.append(f"effect_{n}")
            self.function.control_ret[f"effect_{n}"] = self.edges[token].control[1:]
        signature.is_stateful = True  # So that TensorFlow never folds a call or merges two.
        digest = hashlib.sha256(self.function.SerializeToString(deterministic=True))
        signature.name = f"kiln_{digest.hexdigest()[:16]}"
        _merge(self.library, [self.function])
        return str(signature.name)

    def _literal(self, tensor: Message) -> _Edge:
        name = valid_name(f"constant_{len(self.names)}", self.names)
        attributes = {"dtype": {"type": tensor.dtype}, "value": {"tensor": tensor}}
        self.function.node_def.add(name=name, op="Const", attr=attributes)
        return _Edge(f"{name}:output:0", TYPE_NAMES[tensor.dtype])

    def _flag(self, *after: _Edge) -> _Edge:
        """Add a constant that is true once these nodes have run."""
        flag = self._literal(write_tensor(np.array(True)))
        self.function.node_def[-1].input.extend(edge.control for edge in after)
        return flag

    def add(self, node: Node) -> _Edge:
        """Add a node, and return the edge by which others wait for it."""
        definition = definition_of(node)
        for key in [key for key in definition.attr if key.startswith("_")]:
            del definition.attr[key]
        inputs = [self.edge(value) for value in data(node.inputs)]
        if node.subgraphs:
            inputs = self._with_functions(definition, node, inputs)
        elif node.op == "Identity":  # The importer's own have no type until now.
            definition.attr["T"].type = TYPE_CODES[inputs[0].kind]
        elif node.op == "IdentityN":
            definition.attr["T"].list.type.extend(TYPE_CODES[edge.kind] for edge in inputs)
        elif node.op == "Assert":
            string, message = TYPE_CODES["string"], definition.attr["message"].s
            inputs.append(self._literal(protos.Tensor(dtype=string, string_val=[message])))
            definition = protos.NodeDef(op=node.op, attr={"T": {"list": {"type": [string]}}})
        _merge(
            self.library, protos.Library.FromString(node.attributes.get("library", b"")).function
        )
        name = definition.name = valid_name(node.name, self.names)
        definition.input.extend(edge.text for edge in inputs)
        definition.input.extend(dict.fromkeys(self.edges[t].control for t in tokens(node.inputs)))
        self.function.node_def.append(definition)
        self.edges.update(dict.fromkeys(tokens(node.outputs), _Edge(name, "control")))
        slots = Operator(definition, node.name).outputs
        for value, slot in zip(node.outputs, slots, strict=False):
            if value is not None and not is_token(value):
                self.edges[value] = _Edge(f"{name}:{slot.argument}:{slot.position}", slot.kind)
        return _Edge(name, "control")

    def _with_functions(self, definition: Message, node: Node, own: list[_Edge]) -> list[_Edge]:
        """Make a node's subgraphs its functions, and what they read outside its last inputs."""
        outer = dict.fromkeys(v for graph in node.subgraphs for v in graph.outer_values())
        captured = [value for value in outer if not value.constant and not is_token(value)]
        inputs = [*own, *map(self.edge, captured)]
        looping = node.op == "While"
        passed = inputs if looping else inputs[1:]
        names = []
        for graph in node.subgraphs:
            body = _Body(self.library)
            arguments = [body.argument(edge.kind) for edge in passed]
            body.edges.update(zip([*graph.inputs, *captured], arguments, strict=True))
            # The node itself has waited for these.
            body.edges.update({v: body._flag() for v in outer if is_token(v)})
            body.add_all(graph.nodes)
            results = [body.edge(value) for value in data(graph.outputs)]
            results += arguments[len(own) :] if graph is node.attributes.get("body") else []
            names.append(body.finish(results, tokens(graph.outputs)))
        attributes = definition.attr
        attributes["T" if looping else "Tin"].list.SetInParent()
        attributes["T" if looping else "Tin"].list.type.extend(TYPE_CODES[e.kind] for e in passed)
        if looping:
            attributes["cond"].func.name, attributes["body"].func.name = names
            return inputs
        attributes["Tout"].list.SetInParent()
        attributes["Tout"].list.type.extend(TYPE_CODES[edge.kind] for edge in results)
        if node.op == "Case":
            for name in names:
                attributes["branches"].list.func.add(name=name)
        else:
            attributes["Tcond"].type = TYPE_CODES[own[0].kind]
            attributes["else_branch"].func.name, attributes["then_branch"].func.name = names
        return inputs


def _merge(library: Message, functions: Sequence[Message]) -> None:
    known = {function.signature.name for function in library.function}
    library.function.extend(f for f in functions if f.signature.name not in known)
