"""Sizes that the model computes, at the values that mean something else."""

import numpy as np
import pytest

from tests import support
from tests.ops_harness import assert_fails, check_sizes, model_of


@pytest.mark.parametrize("after", ["Identity(moved)", "MatMul(moved, weights)"])
@pytest.mark.parametrize("source", ["x", "other"])
def test_a_computed_size_of_0_copies_and_one_of_minus_1_is_inferred(source, after):
    body = f"""
        length = Shape<end=1>({source})
        rows = Sub(length, [3])
        shape = Concat<axis=0>(rows, [4])
        moved = Reshape(x, shape)
        y = {after}"""
    model = model_of("float[n,4] x, float[m] other", body, weights=support.normal(4, 16))
    sizes = [{"n": 3, "m": 3}, {"n": 2, "m": 2}, *[{"n": 5, "m": 8}] * (source == "other")]
    check_sizes(model, *sizes)


@pytest.mark.parametrize("rows", ["Div(length, [2])", "Sub(length, [1])", "Mod(length, [1])"])
def test_a_computed_size_of_0_copies_beside_minus_1_before_a_product(rows):
    body = f"""
        length = Shape<end=1>(x)
        rows = {rows}
        shape = Concat<axis=0>(rows, [-1, 4])
        moved = Reshape(x, shape)
        y = MatMul(moved, weights)"""
    model = model_of("float[n,8] x", body, weights=support.normal(4, 16))
    check_sizes(model, {"n": 1}, {"n": 2})


def test_another_inputs_empty_axis_copies_a_size():
    body = """
        shape = Shape(other)
        y = Reshape(x, shape)"""
    model = model_of("int32[n,6] x, float[a,b,c] other", body)
    check_sizes(model, {"n": 2, "a": 0, "b": 2, "c": 3}, {"n": 2, "a": 2, "b": 0, "c": 1})


def test_an_empty_tensor_copies_a_size_beside_minus_1():
    body = """
        steps = Shape<start=1, end=2>(x)
        shape = Concat<axis=0>(steps, [-1])
        y = Reshape(x, shape)"""
    check_sizes(model_of("float[2,t,3] x", body), {"t": 0}, {"t": 4})


@pytest.mark.parametrize("axis", [0, 1])
def test_a_part_that_adds_nothing_to_a_concat_may_have_other_sizes(axis):
    model = model_of("float[a,b] x, float[c,d] z", f"y = Concat<axis={axis}>(x, z, x)")
    runs = [(3, 4, 0, 5), (0, 5, 3, 4), (0, 2, 0, 5), (2, 4, 3, 4)]
    check_sizes(model, *(dict(zip("badc" if axis else "abcd", run, strict=True)) for run in runs))
    with support.build(model) as compiled:
        assert_fails(compiled, support.random_feeds(model, a=2, b=3, c=4, d=5), "differ")


def test_a_loop_that_never_ran_joins_rows_of_any_width():
    text = """g (float[n,4] found, float[m,w] extra, int64 count) => (float[k,4] y) {
        rows = Loop (count, yes) <body = pick (int64 i, bool on) => (bool still, float[l] kept) {
            still = Identity (on)
            row = Gather (extra, i)
            good = Equal (row, row)
            kept = Compress (row, good)
        }>
        y = Concat <axis = 0> (found, rows)
    }"""
    model = support.parse(text, yes=True)
    given = {"found": support.normal(3, 4), "extra": support.normal(2, 4)}
    support.check(model, *({**given, "count": np.array(count)} for count in (0, 2)))


def test_a_backward_slice_to_the_largest_integer_reaches_the_start():
    ends = [2**63 - 1, 2**31 - 1, 2**63 - 2, 2**31, -(2**63), 1]
    body = "".join(f"y{n} = Slice(x, [-1], [{end}], [1], [-1])\n" for n, end in enumerate(ends))
    model = model_of("float[2,t] x, int64[1] end", body + "z = Slice(x, [-2], end, [1], [-2])")
    support.check(model, *({"x": support.normal(2, 5), "end": np.array([end])} for end in ends))


@pytest.mark.parametrize(
    ("body", "fits", "wraps"),
    [
        ("count = Mul(size, size)\n narrow = Cast<to=6>(count)", 46340, 46341),
        ("own = Cast<to=6>(size)\n narrow = Mul(own, many)", 2**16 - 1, 2**16),
        ("own = Cast<to=6>(size)\n debt = Neg(own)\n narrow = Mul(debt, many)", 2**16, 2**16 + 1),
    ],
    ids=["cast", "product", "negative"],
)
def test_a_size_that_leaves_int32_fails_the_run(body, fits, wraps):
    body = f"size = Shape(x)\n {body}\n y = Cast<to=7>(narrow)"
    model = model_of("bool[n] x", body, many=np.int32(2**15))
    check_sizes(model, {"n": fits})
    with support.build(model) as compiled:
        assert_fails(compiled, {"x": np.zeros(wraps, bool)}, "'narrow'.*does not fit in int32")
