"""A pick of one row moves up past the layers that treat rows alone, and no further."""

import pytest

from tests.ops_harness import assert_fails, check_sizes, model_of
from tests.support import build, check, normal

ROWS, WIDTH = 9, 16
ROW_FLOPS = 2 * WIDTH * WIDTH
FIRST = "y = Gather <axis = 1> (z, 0)"
NORM = "z = LayerNormalization(s, b, b)"
WRITTEN_OUT = """m = ReduceMean(s, [-1])
    d = Sub(s, m)
    q = Pow(d, 2.0)
    v = ReduceMean(q, [2])
    e = Sqrt(v)
    z = Div(d, e)"""


def block(pick=FIRST, norm=NORM, shape=f"1, {ROWS}", more=""):
    body = f"""p = MatMul(x, w)
        h = Add(p, b)
        g = Gelu(h)
        o = MatMul(g, u)
        s = Add(o, x)
        {norm}
        {pick}
        {more}"""
    weights = {"w": normal(WIDTH, WIDTH), "u": normal(WIDTH, WIDTH, seed=1), "b": normal(WIDTH)}
    return model_of(f"float[{shape}, {WIDTH}] x", body, **weights)


def rows_multiplied(gear):
    return [task.flops // ROW_FLOPS for task in gear.tasks if task.kernel == "gemm"]


@pytest.mark.parametrize(
    ("pick", "norm"),
    [
        (FIRST, NORM),
        ("y = Gather <axis = -2> (z, [-2])", WRITTEN_OUT),
        ("y = Slice(z, [0, -1], [1, 99], [0, 1])", NORM),
    ],
)
def test_only_the_picked_row_is_computed(pick, norm):
    assert rows_multiplied(check(block(pick, norm))) == [1, 1]


@pytest.mark.parametrize(
    ("change", "rows"),
    [
        ({"pick": "y = Gather <axis = 2> (z, 0)"}, [ROWS, ROWS]),
        ({"pick": "y = Gather <axis = 1> (z, [0, 3])"}, [ROWS, ROWS]),
        ({"pick": "y = Slice(z, [-99], [1], [1])"}, [ROWS, ROWS]),
        ({"norm": "z = LayerNormalization <axis = 1> (s, b, b)"}, [ROWS, ROWS]),
        ({"norm": "m = ReduceMean(s, [1])\nz = Sub(s, m)"}, [ROWS, ROWS]),
        ({"more": "whole = Neg(s)"}, [ROWS, ROWS]),
        ({"more": "whole = Neg(g)"}, [ROWS, 1]),
    ],
    ids=["column", "two", "clamped", "norm of all", "mean of all", "last is read", "first is read"],
)
def test_rows_that_are_needed_stay(change, rows):
    assert rows_multiplied(check(block(**change))) == rows


def test_it_can_be_switched_off():
    gear = check(block(), options={"dead_code_elimination": False})
    assert rows_multiplied(gear) == [ROWS, ROWS]


def test_free_sizes_keep_their_check():
    model = block("y = Gather <axis = 1> (z, -3)", shape="n, rows")
    check_sizes(model, {"n": 2, "rows": 7}, {"n": 5, "rows": 3})
    with build(model) as compiled:
        assert_fails(compiled, {"x": normal(1, 2, WIDTH)}, "index")
