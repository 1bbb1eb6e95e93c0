"""Bad values and shapes raise an error that names the node, and leave the model usable."""

import numpy as np
import pytest

from graphkiln import GraphKilnError
from graphkiln.runtime.errors import InputError
from tests.support import assert_same, build, normal, parse, reference

HUGE = 2**62


def ints(*values):
    return np.array(values, np.int64)


# For each node on float[N,4] x and int64[M] k: a good k, then bad ones.
CASES = {
    "Gather (x, k)": [ints(0, -3), ints(0, 3), ints(-4), ints(HUGE), ints(-HUGE * 2)],
    "GatherElements (x, grid)": [ints(2), ints(3), ints(-4, 0)],
    "GatherND (x, column)": [ints(2, 0), ints(3), ints(HUGE)],
    "ScatterND (x, column, rows)": [ints(2, 0), ints(1, 3), ints(-4), ints(HUGE)],
    "ScatterElements (x, grid, rows)": [ints(2), ints(3), ints(-HUGE)],
    "Div (k, k)": [ints(3, -1), ints(1, 0)],
    "Mod (k, k)": [ints(3, -1), ints(0)],
    "Add (x, rows)": [ints(1), ints(1, 1), ints()],
    "Concat <axis = 1> (x, rows)": [ints(1, 1, 1), ints(1)],
    "MatMul (turned, rows)": [ints(1, 1, 1), ints(1, 1)],
    "Reshape (x, pair)": [ints(2, 6), ints(5, 2), ints(-1, -1), ints(-2, -6), ints(-1, 5)],
    "Expand (x, pair)": [ints(3, 1), ints(2, 4), ints(-3, 4)],
}


def model_with(node):
    model = parse(
        f"""g (float[N,4] x, int64[M] k) => (float[] y) {{
            column = Unsqueeze (k, one)
            grid = Expand (column, wide)
            rows = Cast <to = 1> (grid)
            turned = Transpose (x)
            pair = Gather (k, both)
            [culprit] result = {node}
            y = Cast <to = 1> (result)
        }}""",
        one=[1],
        wide=[1, 4],
        both=[0, -1],
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("node", CASES)
def test_a_bad_value_or_shape_names_its_node(node):
    good, *bad = CASES[node]
    model, feeds = model_with(node), {"x": normal(3, 4), "k": good}
    with build(model) as compiled:
        for k in bad:
            with pytest.raises(InputError, match=f"{node.split()[0]} node 'culprit'"):
                compiled.run({**feeds, "k": k})
        assert_same(compiled.run(feeds), reference(model, feeds))


def test_the_least_integer_over_minus_one_wraps_and_does_not_trap():
    model = parse("g (int64[1] a, int64[1] b) => (int64[1] q) { q = Div (a, b) }")
    assert build(model).run({"a": ints(-(2**63)), "b": ints(-1)})["q"] == -(2**63)


def test_gathering_from_an_empty_axis_is_refused():
    with pytest.raises(InputError, match="culprit"):
        build(model_with("Gather (x, k)")).run({"x": normal(0, 4), "k": ints(0)})


@pytest.mark.parametrize("shape", [(2**32, 2**32), (2**40, 2**20), (2**63 - 1, 2)])
def test_sizes_whose_product_overflows_are_refused(shape):
    model = parse("""g (int64[2] shape) => (float[?,?] y, float[?,?] z) {
        zeros = ConstantOfShape (shape)
        z = Exp (zeros)
        y = Softmax (z)
    }""")
    with pytest.raises(GraphKilnError, match="memory"):
        build(model).run({"shape": ints(*shape)})


def test_a_reshape_whose_size_wraps_around_to_fit_is_refused():
    model = parse(
        """g (float[4] x, int64[2] shape) => (float[1,?] y) {
        [culprit] wrapped = Reshape (x, shape)
        y = Slice (wrapped, one, two)
    }""",
        one=[1],
        two=[2],
    )
    with pytest.raises(InputError, match="culprit"):
        build(model).run({"x": normal(4), "shape": ints(2**62 + 1, 4)})
