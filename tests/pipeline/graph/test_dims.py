"""The simplifier against Python's own integers."""

import operator
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.pipeline.codegen.ir.views import flat_index, split_index
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Symbol, Variable

N, M = Symbol("n", 1, 40), Symbol("m", 0, 40)
SIGNED = Symbol("signed", -20, 20)
ROW, COLUMN = Variable(0, N), Variable(1, 6)

OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    "==": (dims.equals, lambda a, b: int(a == b)),
    ">=": (lambda a, b: dims.holds(a - b), lambda a, b: int(a >= b)),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
}
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 12, N, ("*", N, 6), ("+", N, M), ("+", M, 1)])
TREES = st.recursive(
    st.sampled_from([N, M, SIGNED, ROW, COLUMN, ROW, COLUMN]) | st.integers(-7, 12),
    lambda trees: (
        st.tuples(
            st.sampled_from(["+", "+", "-", "*", "*", "min", "max", "==", ">="]), trees, trees
        )
        | st.tuples(st.sampled_from(["//", "%"]), trees, DIVISORS)
    ),
    max_leaves=8,
)


def fold(tree, values=None):
    if not isinstance(tree, tuple):
        return values.get(tree, tree) if values else tree
    return OPERATIONS[tree[0]][bool(values)](fold(tree[1], values), fold(tree[2], values))


def value_of(dim, values):
    if isinstance(dim, int) or dim in values:
        return values.get(dim, dim)
    return dim.rebuild(lambda child: value_of(child, values))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(TREES, st.integers(0, 99))
def test_simplifying_keeps_values_and_claims_only_true_bounds(tree, seed):
    dim, random = fold(tree), Random(seed)
    for _ in range(6):
        n = random.choice([1, 2, 3, 7, 40])
        values = {N: n, M: random.choice([0, 1, 5, 40]), SIGNED: random.randint(-20, 20)}
        values |= {ROW: random.choice([0, n // 2, n - 1]), COLUMN: random.randrange(6)}
        wanted = fold(tree, values)
        assert value_of(dim, values) == wanted
        assert dims.low(dim) <= wanted <= dims.high(dim)
        assert wanted >= 0 or not dims.proves(dim)


def test_an_index_split_and_joined_again_is_itself():
    shape = (N, 12, M + 1)
    flat = Variable(0, dims.product(shape))
    assert flat_index(split_index(flat, shape), shape) is flat
    index = tuple(Variable(axis, size) for axis, size in enumerate(shape))
    assert split_index(flat_index(index, shape), shape) == index


def test_a_size_divides_out_of_a_product():
    assert (N * (N + M) * 64) // ((N + M) * 8) is N * 8
    assert ((N + 1) // 2 + 1) // 2 is (N + 3) // 4
