"""What TensorFlow would do on loading a model: restore its variables and fill its tables."""

import zlib
from functools import cached_property
from itertools import zip_longest

import numpy as np

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.tensorflow import files, protos
from graphkiln.pipeline.formats.tensorflow.checkpoint import Checkpoint
from graphkiln.pipeline.formats.tensorflow.dataflow import node_of
from graphkiln.pipeline.formats.tensorflow.export import write_function
from graphkiln.pipeline.formats.tensorflow.importer import Importer, Literal, require_assets
from graphkiln.pipeline.formats.tensorflow.nodes import definition_of, tokens
from graphkiln.pipeline.formats.tensorflow.protos import Message, attribute
from graphkiln.pipeline.formats.tensorflow.recognition import FREEZE, FROZEN
from graphkiln.pipeline.formats.tensorflow.scopes import Bound, Scope
from graphkiln.pipeline.formats.tensorflow.tensors import dtype_of
from graphkiln.pipeline.graph import edit, limits
from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.randomness import draws
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Store

INITIALISERS = ("InitializeTable", "LookupTableImport", "MakeIterator")
"""How the names of the operators that prepare a frozen graph's resources begin."""

INIT_SIGNATURE = "__saved_model_init_op"

_DRAWS = ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
_TRUNCATED_AT = 2


class LoadedImporter(Importer):
    """Imports a model as it is once it has been loaded."""

    def __init__(self, meta: Message, source: Source, store: Store) -> None:
        super().__init__(meta, source, store)
        self.notes: dict[str, None] = {}

    @cached_property
    def _loader(self) -> "_Loader":
        return _Loader(self._meta, self._source, self._store)

    def variable(self, name: str) -> Literal | Graph:
        content = self._loader.variable(name)
        if self._loader.is_drawn(name):
            note = f"Loading sets the variable {name!r} to random numbers. One draw is compiled in."
            self.notes[note] = None
        return content

    def prepare(self, resource: Node) -> None:
        nodes = self._loader.top.nodes
        loaded = next((node for node in nodes if node.name == resource.name), None)
        users = [node for node in nodes if loaded and loaded.output in node.reads]
        setup = Graph([], [token for node in users for token in tokens(node.outputs)], [*nodes])
        if loaded is None or not setup.outputs:
            if resource.op in ("HashTable", "HashTableV2"):
                raise ModelError(
                    f"Nothing in the model fills the table {resource.name!r}.",
                    hint="Give the SavedModel, or keep tf.tables_initializer() among the outputs "
                    "when you freeze the graph.",
                )
            return
        edit.prune(setup)
        require_assets(setup)
        if needed := next((v for v in setup.outer_values() if not v.constant), None):
            raise ModelError(
                f"Filling {resource.name!r} needs the input {needed.name!r}.",
                hint="Fill it from constants or from a SavedModel's assets.",
            )
        # By this name, the two functions that make the handle find one resource.
        definition = definition_of(resource)
        definition.attr["shared_name"].s = attribute(definition, "shared_name", "").encode() or (
            files.valid_name(resource.name, set()).encode()
        )
        for node in loaded, resource:
            node.attributes["definition"] = definition.SerializeToString(deterministic=True)
        data = np.frombuffer(write_function(setup), np.uint8)
        resource.attributes["setup"] = Weight.of(data, self._store)


class _Loader(Importer):
    """Imports the operators that loading runs, and carries out those on variables."""

    def __init__(self, meta: Message, source: Source, store: Store) -> None:
        super().__init__(meta, source, store)
        self._is_frozen = source.format == FROZEN
        self._assigned: dict[str, Value] = {}
        self._drawn: set[Value] = set()
        restoring = [meta.saver_def.restore_op_name] if files.has_variables(meta) else []
        self.walk(self.top, [*restoring, *_init_operators(meta)])

    def variable(self, name: str) -> Literal | Graph:
        if name not in self._assigned:
            raise self._unassigned(name)
        if (value := self._assigned[name]) in self.literals:
            return self.literals[value]
        content = self._work_for(value)
        if any(not outer.constant for outer in content.outer_values()):
            raise self._unassigned(name)
        if node := next((n for n in content.all_nodes() if draws(n) or tokens(n.outputs)), None):
            raise ModelError(
                f"Loading the SavedModel sets the variable {name!r} from {node.label}, which "
                "has state or a seed.",
                hint="Export it without a main_op that initialises the saved variables again.",
            )
        return content

    def is_drawn(self, name: str) -> bool:
        return bool(self._drawn) and not self._drawn.isdisjoint(
            self._work_for(self._assigned[name]).outer_values()
        )

    def _work_for(self, value: Value) -> Graph:
        graph = Graph([], [value], [*self.top.nodes])
        edit.prune(graph)
        return graph

    def _unassigned(self, name: str) -> ModelError:
        if self._is_frozen:
            return ModelError(
                f"The graph is not frozen: it reads the variable {name!r}, and holds no value "
                "for it.",
                FREEZE,
            )
        return ModelError(
            f"The SavedModel reads the variable {name!r}, but loading it gives that no value of "
            "numbers or strings.",
            hint="Export it again with the variable saved, or with its initialiser in main_op.",
        )

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._source.files, self._store)

    def import_node(self, scope: Scope, node: Message) -> Bound:
        if node.op in ("Variable", "VariableV2"):
            self.variables[handle := Value(f"{node.name}:0")] = node.name
            return Bound([handle])
        if node.op == "RestoreV2":
            keys, parts = (self._texts(scope.value(edge)) for edge in node.input[1:3])
            pairs = zip_longest(keys, parts[: len(keys)], fillvalue="")
            return Bound([self._restored(scope, key, part) for key, part in pairs])
        if node.op in ("Assign", "AssignVariableOp"):
            name, value = self._variable_of(scope, node), scope.value(node.input[1])
            self._assigned[name] = value
            self._constant_contents.pop(name, None)
            if node.op == "Assign":  # Version 1 reads a variable by reading its node.
                scope.bound[name] = Bound([value])
            return Bound([value], scope.after(node.input))
        if node.op in ("IsVariableInitialized", "VarIsInitializedOp"):
            answer = Weight.of(np.array(self._variable_of(scope, node) in self._assigned))
            return Bound([self.literal(scope, self.name(node.name), answer)])
        if (
            node.op in _DRAWS
            and (drawn := _draw(node, scope.value(node.input[0]).constant)) is not None
        ):
            value = self.literal(scope, self.name(node.name), Weight.of(drawn, self._store))
            self._drawn.add(value)
            return Bound([value])
        return super().import_node(scope, node)

    def _variable_of(self, scope: Scope, node: Message) -> str:
        return self.variables.get(scope.value(node.input[0]), node_of(node.input[0]))

    def _texts(self, value: Value) -> list[str]:
        return [text.decode() for text in self.literals.get(value, protos.Tensor()).string_val]

    def _restored(self, scope: Scope, key: str, part: str) -> Value:
        literal = self._checkpoint.read(key, part)
        return Value(key) if literal is None else self.literal(scope, self.name(key), literal)


def _draw(node: Message, sizes: Weight | None) -> Array | None:
    """Draw, once and for all, what TensorFlow might. With a seed only its own would do."""
    dtype = dtype_of(attribute(node, "dtype", 0))
    if sizes is None or dtype is None or attribute(node, "seed") or attribute(node, "seed2"):
        return None
    shape = [int(size) for size in sizes.array().flat]
    limits.check_tensor(node.name, len(shape), int(np.prod(shape, dtype=object)) * dtype.size)
    random = np.random.default_rng(zlib.crc32(node.name.encode()))
    if node.op == "RandomUniform":
        return random.random(shape).astype(dtype.numpy)
    numbers = random.standard_normal(shape)
    while node.op == "TruncatedNormal" and (far := abs(numbers) > _TRUNCATED_AT).any():
        numbers[far] = random.standard_normal(far.sum())
    return numbers.astype(dtype.numpy)


def _init_operators(meta: Message) -> list[str]:
    if INIT_SIGNATURE in meta.signature_def:
        return [info.name for info in meta.signature_def[INIT_SIGNATURE].outputs.values()]
    for key in ("saved_model_main_op", "legacy_init_op"):
        if key in meta.collection_def:
            return list(meta.collection_def[key].node_list.value)
    return initialisers(meta.graph_def)


def initialisers(graph: Message) -> list[str]:
    return [node.name for node in graph.node if node.op.startswith(INITIALISERS)]
