import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.pipeline.build.recipes import Recipes
from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir.trace import tracing
from graphkiln.pipeline.graph.dtypes import FLOAT16, FLOAT32
from graphkiln.pipeline.graph.model import Node
from tests.support import normal

STEPS = {
    "transpose": lambda x: ir.transpose(x, [1, 0]),
    "flip rows": lambda x: ir.flip(x, 0),
    "flip columns": lambda x: ir.flip(x, 1),
    "double": lambda x: x * 2,
    "triple": lambda x: x * 3,
    "minus other": lambda x: x - table(1),
    "other minus": lambda x: table(1) - x,
    "other table": lambda x: x - table(2),
    "round": lambda x: x.cast(FLOAT16).cast(FLOAT32),
    "sums": lambda x: x + ir.reduce_sum(x, 0, keepdims=True),
    "maxima": lambda x: x + ir.reduce_max(x, 0, keepdims=True),
    "running sums": lambda x: ir.scan("add", x, 0),
    "running maxima": lambda x: ir.scan("maximum", x, 0),
    "shift": lambda x: ir.pad(ir.narrow(x, 0, 0, 9), [1, 0], [0, 0], 0),
    "shift back": lambda x: ir.pad(ir.narrow(x, 0, 0, 9), [0, 0], [1, 0], 0),
    "roll": lambda x: ir.packed(FLOAT32, x.shape, np.roll, x, 1),
    "roll further": lambda x: ir.packed(FLOAT32, x.shape, np.roll, x, 2),
    "other function": lambda x: ir.packed(FLOAT32, x.shape, np.triu, x, 1),
}


def table(seed):
    return ir.constant(normal(10, 10, seed=seed), FLOAT32)


def recipe_and_bytes(steps):
    with tracing(Node("Test", [], [])):
        x = table(0)
        for step in steps:
            x = STEPS[step](x)
        constant = ir.packed(FLOAT32, x.shape, np.asarray, x)
    return Recipes().of(constant), constant.load().tobytes()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(*[st.lists(st.sampled_from(list(STEPS)), max_size=2)] * 2)
def test_constants_of_one_recipe_have_the_same_bytes(before, after):
    made = {}
    for step in STEPS:
        recipe, data = recipe_and_bytes([*before, step, *after])
        assert made.setdefault(recipe, data) == data
    assert recipe_and_bytes([*before, step, *after])[0] == recipe


def test_a_packing_that_could_see_more_than_its_arguments_is_a_mistake():
    with tracing(Node("Test", [], [])), pytest.raises(AssertionError):
        ir.packed(FLOAT32, [1], lambda: np.ones(1, np.float32))
