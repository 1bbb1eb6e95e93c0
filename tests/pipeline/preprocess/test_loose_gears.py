"""Axes that share a name need not share a size."""

import pytest

from graphkiln.runtime.errors import InputError
from tests.support import assert_same, build, fired, normal, parse, reference

CROSS_ATTENTION = """g (float[batch,length,8] x, float[batch,length,8] z) => (float[?,?,8] y) {
    keys = Transpose <perm = [0, 2, 1]> (z)
    scores = MatMul (x, keys)
    weights = Softmax (scores)
    y = MatMul (weights, z)
}"""
SUM = """g (float[n,m] x, float[n,m] z) => (float[?,?] y, float total) {
    y = Add (x, z)
    total = ReduceSum <keepdims = 0> (z)
}"""
PLACEHOLDERS = """g (float[unk,3,unk,unk] x) => (float[unk,4,unk,unk] y) { y = Conv (x, w) }"""


def feeds(*shapes):
    return {name: normal(*shape) for name, shape in zip("xz", shapes, strict=False)}


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        (CROSS_ATTENTION, [[(2, 3, 8)] * 2, [(1, 3, 8), (1, 5, 8)], [(3, 4, 8), (1, 2, 8)]]),
        (SUM, [[(3, 20), (3, 20)], [(3, 20), (1, 20)], [(1, 20), (3, 1)], [(0, 1), (1, 4)]]),
        (PLACEHOLDERS, [[(5, 3, 5, 5)], [(2, 3, 9, 14)]]),
    ],
    ids=["independent", "broadcast", "placeholders"],
)
def test_axes_of_one_name_may_differ(text, runs):
    model = parse(text, w=normal(4, 3, 3, 3))
    with build(model, verify=True) as compiled:
        for shapes in runs:
            assert_same(compiled.run(feeds(*shapes)), reference(model, feeds(*shapes)))


def test_equal_sizes_keep_their_names_and_their_fusions():
    with build(parse(CROSS_ATTENTION)) as compiled:
        assert [port.shape for port in compiled.inputs] == [("batch", "length", 8)] * 2
        assert fired(compiled.description.gears[0]) == ["attention"]
        with pytest.raises(InputError, match=r"'z' has shape \[2, 8\].*\[batch, length, 8\]"):
            compiled.run(feeds((1, 2, 8), (2, 8)))


def test_a_size_or_a_range_holds_for_every_axis_of_its_name():
    model = parse(CROSS_ATTENTION)
    with build(model, dims={"batch": [1, 2], "length": "1..6"}) as compiled:
        given = feeds((2, 3, 8), (2, 6, 8))
        assert_same(compiled.run(given), reference(model, given))
        for shapes in [(2, 3, 8), (2, 7, 8)], [(2, 3, 8), (1, 3, 8)]:
            with pytest.raises(InputError, match=r"(?s)No gear(?!.*#)"):
                compiled.run(feeds(*shapes))


def test_sizes_that_do_not_broadcast_fail_at_their_node():
    with build(parse(SUM)) as compiled, pytest.raises(InputError, match=r"'y'.*do not broadcast"):
        compiled.run(feeds((2, 4), (3, 4)))


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("g (float[n,2] x, float[n,3] z) => (float[n,5] y) { y = Concat <axis = 1> (x, z) }", {}),
        (SUM, {"shapes": {"x": ["n", "m"]}}),
    ],
    ids=["the graph", "the user"],
)
def test_there_is_no_loose_gear_if_sizes_must_be_equal(text, keywords):
    with build(parse(text), **keywords) as compiled:
        assert len(compiled.description.gears) == 1
        with pytest.raises(InputError, match="'n' is 1 in input 'x', but 4 in input 'z'"):
            compiled.run(feeds((1, 2), (4, 3)))
