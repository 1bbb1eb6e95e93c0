import pkgutil
from importlib import import_module

from graphkiln.pipeline.engines.cpu import rules
from graphkiln.pipeline.engines.cpu.fused.linear import GatherPacked, Linear, Matrix, Product
from graphkiln.pipeline.engines.rule import Rule
from graphkiln.pipeline.graph import dims, edit
from graphkiln.pipeline.graph.codec import load_program, save_program
from graphkiln.pipeline.graph.dtypes import FLOAT16, FLOAT32
from graphkiln.pipeline.graph.model import Arithmetic, GearGraph, Graph, Program, Value
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from graphkiln.store import open_store

N = dims.Symbol("n", 0, dims.MAX_SIZE)


def two_products(x, w, scales, bias):
    products = (
        Product(Matrix(w, True, scales), (N, 4), alpha=0.5),
        Product(Matrix(w), (2 * N, 2), bias),
    )
    return Linear(x=x, products=products, epilogue=Epilogue(Activation.SILU, 1.7), batch=N)


def values(names):
    return [Value(name, FLOAT32) for name in names]


def test_an_operator_is_the_same_in_the_next_stage():
    operands, outputs, store = values("xwsb"), values("yz"), open_store()
    graph = Graph(operands, outputs, [two_products(*operands).as_node(outputs)])
    entry = save_program(Program("", "onnx", [GearGraph(graph, ["y", "z"])]), store)
    graph = load_program(entry.key, store).gears[0].graph
    loaded = Linear.of(graph.nodes[0])
    assert loaded == two_products(*graph.inputs)
    assert loaded.epilogue.activation is Activation.SILU


def test_an_operator_follows_edits_of_its_nodes_inputs():
    table, indices, other = values("tio")
    node = GatherPacked(Matrix(table), indices, FLOAT16, Arithmetic.FP32).as_node(values("y"))
    edit.replace_reads(node, {indices: other})
    assert GatherPacked.of(node) == GatherPacked(Matrix(table), other, FLOAT16, Arithmetic.FP32)


def test_each_rule_has_one_place_in_the_list():
    modules = pkgutil.iter_modules(rules.__path__, f"{rules.__name__}.")
    items = [item for module in modules for item in vars(import_module(module.name)).values()]
    written = [item.name for item in items if isinstance(item, Rule)]
    assert sorted(rule.name for rule in rules.RULES) == sorted(written)
