import numpy as np

from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.codec import load_program, save_program
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import Check, GearGraph, Graph, Node, Program, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.store import open_store

N = dims.Symbol("n", 0, dims.MAX_SIZE)


def gear_of(constant, size=N, **fields):
    x, y = Value("x", FLOAT32, (N,)), Value("y", FLOAT32, (size,))
    return GearGraph(Graph([x], [y], [Node("Add", [x, constant, None, x], [y], **fields)]), ["y"])


def saved_and_loaded(*gears):
    store = open_store()
    entry = save_program(Program("", "onnx", list(gears)), store)
    program = load_program(entry.key, store)
    assert save_program(program, store) == entry
    return program.gears


def test_attributes_keep_their_types_whatever_their_names():
    attributes = {"": (1, [2.0, ()]), "0": {"n": N + 1}, "long": -(2**70), "flag": True}
    checks = (Check(N - 2, "n is small"),)
    (gear,) = saved_and_loaded(gear_of(None, attributes=attributes, checks=checks, group=0))
    (node,) = gear.graph.nodes
    assert repr((node.attributes, node.checks, node.group)) == repr((attributes, checks, 0))


def test_a_size_may_be_deeper_than_any_stack():
    size = N
    for _ in range(2000):
        size = dims.FloorDiv(3 * size + 1, 5)
    (gear,) = saved_and_loaded(gear_of(None, size))
    assert gear.graph.outputs[0].shape[0] is size


def test_gears_that_share_a_constant_each_get_their_own_readers():
    array = np.arange(10_000, dtype=np.float32)
    constant = Value.holding("w", Weight.of(array, open_store()))
    for gear in saved_and_loaded(gear_of(constant), gear_of(constant)):
        (node,) = gear.graph.nodes
        assert node.inputs[0] is node.inputs[3] is gear.graph.inputs[0]
        assert node.inputs[1].readers == [node]
        np.testing.assert_array_equal(node.inputs[1].constant.array(), array)
