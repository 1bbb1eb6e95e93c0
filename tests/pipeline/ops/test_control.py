import numpy as np
import pytest

from graphkiln.runtime.errors import InputError
from tests.support import build, check, normal, parse


def i64(value):
    return np.array(value, np.int64)


def test_branches_read_outer_values_and_may_differ_in_shape():
    model = parse(
        """g (bool flag, float[N,3] x) => (float[?,3] y, float[N,3] z) {
            r = Relu (x)
            y, w = If (flag) <
                then_branch = t () => (float[?,3] a, float[N,3] b) {
                    a = Concat <axis = 0> (r, x)
                    b = Mul (r, k)
                },
                else_branch = e () => (float[?,3] c, float[N,3] d) {
                    c = Identity (x)
                    d = Neg (r)
                }>
            z = Add (w, r)
        }""",
        k=normal(3),
    )
    check(model, *({"flag": np.array(f), "x": normal(n, 3)} for f in (True, False) for n in (0, 5)))


def test_a_constant_condition_leaves_only_its_branch():
    model = parse(
        """g (float[4] x) => (float[4] y) {
            size = Size (x)
            flag = Greater (size, three)
            y = If (flag) <
                then_branch = t () => (float[4] a) { a = Tanh (x) },
                else_branch = e () => (float[4] b) { b = Exp (x) }>
        }""",
        three=i64(3),
    )
    assert [p.op for p in check(model).placements] == ["Tanh"]
    kept = check(model, options={"dead_code_elimination": False})
    assert {p.op for p in kept.placements} == {"If", "Tanh", "Exp"}


GROWING_LOOP = """g (int64 trips, bool go, float[1,N] x)
        => (float[?,N] rows, float[1,N] last, float[?] sums) {
    gain = Sigmoid (x)
    rows, last, sums = Loop (trips, go, x, x) <
        body = b (int64 i, bool c, float[?,N] seen, float[1,N] h)
            => (bool more, float[?,N] longer, float[1,N] next, float sum) {
            step = Cast <to = 1> (i)
            scaled = Mul (h, gain)
            next = Add (scaled, step)
            longer = Concat <axis = 0> (seen, h)
            sum = ReduceSum <keepdims = 0> (longer)
            more = Less (i, limit)
        }>
}"""


def test_a_loop_carries_growing_state_stacks_results_and_stops_early():
    feeds = [
        {"trips": i64(trips), "go": np.array(go), "x": normal(1, n)}
        for trips, go, n in [
            (3, True, 4),
            (100, True, 9),
            (0, True, 2),
            (5, False, 2),
            (1, True, 1),
        ]
    ]
    check(parse(GROWING_LOOP, limit=i64(40)), *feeds)


def test_a_loop_may_swap_its_state_and_nest_other_control_flow():
    model = parse(
        """g (int64 n, float[2,8] p, float[2,8] q) => (float[2,8] u, float[2,8] v, float[2,8] w) {
            start = Tanh (p)
            u, v = Loop (n, yes, start, q) <
                body = outer (int64 i, bool c, float[2,8] a, float[2,8] b)
                    => (bool c2, float[2,8] a2, float[2,8] b2) {
                    c2 = Identity (c)
                    b2 = Identity (a)
                    a2 = Loop (i, yes, b) <
                        body = inner (int64 j, bool d, float[2,8] h) => (bool d2, float[2,8] h2) {
                            d2 = Identity (d)
                            early = Less (j, two)
                            h2 = If (early) <
                                then_branch = t () => (float[2,8] m) { m = MatMul (h, weights) },
                                else_branch = e () => (float[2,8] s) { s = Sub (h, start) }>
                        }>
                }>
            w = Add (start, u)
        }""",
        yes=np.array(True),
        two=i64(2),
        weights=normal(8, 8) / 3,
    )
    check(
        model, *({"n": i64(n), "p": normal(2, 8), "q": normal(2, 8, seed=1)} for n in (0, 1, 2, 5))
    )


def test_a_loop_needs_neither_a_condition_nor_state():
    model = parse("""g (int64 n) => (int64[?] squares) {
        squares = Loop (n, "") <
            body = b (int64 i, bool c) => (bool c2, int64 square) {
                c2 = Identity (c)
                square = Mul (i, i)
            }>
    }""")
    check(model, {"n": i64(5)})


def test_scan_follows_its_axes_and_directions():
    model = parse(
        """g (float[3] h, float[3,T] x, float[T,3] y) => (float[3] last, float[3,T] all) {
            last, all = Scan (h, x, y) <
                num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
                scan_output_axes = [1], scan_output_directions = [1],
                body = b (float[3] s, float[3] a, float[3] c) => (float[3] next, float[3] out) {
                    product = Mul (s, a)
                    next = Add (product, c)
                    out = Tanh (next)
                }>
        }"""
    )
    check(model, *({"h": normal(3), "x": normal(3, t), "y": normal(t, 3)} for t in (1, 7, 70)))


def test_rows_that_change_shape_are_refused_at_run_time():
    model = parse(
        """g (int64 n) => (int64[?,?] rows) {
            [stacker] rows = Loop (n, yes) <
                body = b (int64 i, bool c) => (bool c2, int64[?] row) {
                    c2 = Identity (c)
                    row = Range (zero, i, one)
                }>
        }""",
        yes=np.array(True),
        zero=i64(0),
        one=i64(1),
    )
    with build(model) as compiled, pytest.raises(InputError, match=r"stacker.*changes shape"):
        compiled.run({"n": i64(3)})


def test_a_framework_node_runs_inside_a_native_loop():
    model = parse(
        """g (int64 n, float[3] x) => (float[3] y) {
            y = Loop (n, yes, x) <
                body = b (int64 i, bool c, float[3] h) => (bool c2, float[3] next) {
                    c2 = Identity (c)
                    text = Cast <to = 8> (i)
                    step = Cast <to = 1> (text)
                    next = Add (h, step)
                }>
        }""",
        yes=np.array(True),
    )
    gear = check(model, {"n": i64(4), "x": normal(3)}, fallback=True)
    assert [(p.op, p.engine) for p in gear.placements] == [
        ("Loop", "native"),
        ("Cast", "framework"),
        ("Cast", "framework"),
        ("Add", "native"),
    ]
