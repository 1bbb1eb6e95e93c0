import numpy as np
import onnx
import pytest

from graphkiln import GraphKilnError
from graphkiln.pipeline.graph import limits
from graphkiln.runtime.errors import InputError, ModelError
from tests.support import build, check, kernels, normal, parse, random_feeds

RESHAPE_BY_SHAPE = """g (float[N,M,6] x) => (float[N,M,2,3] y) {
    outer = Shape <end = 2> (x)
    target = Concat <axis = 0> (outer, inner)
    split = Reshape (x, target)
    y = Tanh (split)
}"""


def ops(gear):
    return [placement.op for placement in gear.placements]


def test_shape_arithmetic_folds_away_once_the_shapes_are_given():
    model = parse(RESHAPE_BY_SHAPE, inner=np.array([2, -1]))
    assert ops(check(model, random_feeds(model, N=2, M=5), dims={"N": 2, "M": 5})) == [
        "Reshape",
        "Tanh",
    ]


def test_shape_arithmetic_on_free_dimensions_stays_symbolic_and_costs_no_task():
    model = parse(RESHAPE_BY_SHAPE, inner=np.array([2, -1]))
    gear = check(model, random_feeds(model, N=2, M=5), random_feeds(model, N=1, M=40))
    assert gear.outputs[0].shape == ("N", "M", 2, 3)
    assert kernels(gear) == ["loop(Tanh)"]


@pytest.mark.parametrize(
    ("window", "size"),
    [
        ("Conv <strides = [5]> (x, filters)", "floordiv(T, 5) - 1"),
        ("MaxPool <kernel_shape = [2], strides = [2]> (x)", "max(1, floordiv(T, 2))"),
    ],
)
def test_a_size_after_an_unpadded_window_keeps_its_form(window, size):
    model = parse(
        f"""g (float[N,2,T] x) => (float[N,2,?] y) {{
            pooled = {window}
            shape = Shape (pooled)
            rows = Reshape (pooled, flat)
            back = Reshape (rows, shape)
            whole = Slice (back, zero, endless, two)
            wide = Expand (whole, shape)
            y = Add (wide, pooled)
        }}""",
        filters=normal(2, 2, 10),
        flat=[0, 1, -1],
        zero=[0],
        endless=[2**63 - 1],
        two=[2],
    )
    gear = check(model, random_feeds(model, N=2, T=10), random_feeds(model, N=1, T=333))
    assert gear.outputs[0].shape == ("N", 2, size)


def test_no_ops_repeated_work_and_dead_nodes_go():
    model = parse("""g (float[3,4] x) => (float[3,4] y) {
        same = Identity (x)
        still = Cast <to = 1> (same)
        again = Transpose <perm = [0, 1]> (still)
        a = Exp (again)
        b = Exp (x)
        unused = Log (x)
        y = Sub (a, b)
    }""")
    gear = check(model)
    assert [(p.node, p.op) for p in gear.placements] == [("a", "Exp"), ("b", "Exp"), ("y", "Sub")]
    assert kernels(gear) == ["loop(Exp, Sub)"]


def test_nodes_that_differ_only_in_an_attribute_both_stay():
    check(
        parse("""g (float[8] x) => (float[8] a, float[8] b) {
            a = LeakyRelu <alpha = 0.1> (x)
            b = LeakyRelu <alpha = 0.2> (x)
        }""")
    )


def test_folding_can_be_switched_off():
    model = parse("g (float[4] x) => (float[4] y) { e = Exp (c)\n y = Mul (x, e) }", c=normal(4))
    assert ops(check(model)) == ["Mul"]
    assert ops(check(model, options={"constant_folding": False})) == ["Exp", "Mul"]


def test_choosing_an_output_cuts_the_graph():
    model = parse("g (float[4] x) => (float[4] y) { h = Tanh (x)\n y = Exp (h) }")
    with build(model, options={"outputs": ["h"]}) as compiled:
        assert ops(compiled.description.gears[0]) == ["Tanh"]
        assert compiled.run({"x": normal(4)})["h"] == pytest.approx(np.tanh(normal(4)), rel=1e-5)


def test_gears_and_ranges_refuse_other_shapes_with_the_allowed_ones():
    model = parse("g (float[N,M] x) => (float[N,1] y) { y = ReduceSum (x, one) }", one=[1])
    dims = {"N": [1, 4], "M": "2..16"}
    check(model, *(random_feeds(model, N=n, M=m) for n in (1, 4) for m in (2, 16)), dims=dims)
    with build(model, dims=dims) as compiled:
        assert len(compiled.description.gears) == 2
        with pytest.raises(InputError, match=r"(?s)1.*4"):
            compiled.run({"x": normal(3, 8)})
        with pytest.raises(InputError, match="16"):
            compiled.run({"x": normal(4, 17)})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[p] a = Add (x, y)\n [q] y = Relu (a)", "cycle through the nodes '[pq]' -> '[pq]'"),
        ("y = Add (x, nowhere)", "reads 'nowhere', which nothing defines"),
        ("y = Relu (x)\n y = Tanh (x)", "'y' is defined twice"),
        ("[sum] y = Add (x, three)", r"Add node 'sum' cannot run: the shapes \[4\] and \[3\]"),
        ("[sum] y = Add (x, huge)", "Add node 'sum' cannot run: it mixes float32 and int64"),
        ("[pick] y = Gather (x, huge)", "Gather node 'pick' cannot run: an index is outside"),
        ("y = Expand (one, huge)", "the limit is 1 TiB"),
        ("y = Reshape (one, ones)", "has 40 dimensions, and the limit is 31"),
    ],
)
def test_an_invalid_graph_is_refused_with_the_cause(nodes, message):
    constants = {"three": normal(3), "one": normal(1), "huge": [2**40], "ones": [1] * 40}
    with pytest.raises(ModelError, match=message) as refusal:
        build(parse(f"g (float[4] x) => (float[?] y) {{ {nodes} }}", **constants))
    assert refusal.value.hint


def test_a_constant_whose_data_does_not_fit_its_shape_is_refused():
    model = parse("g (float[4] x) => (float[4] y) { y = Add (x, c) }", c=normal(4))
    model.graph.initializer[0].dims[0] = 5
    with pytest.raises(ModelError, match=r"'c' does not fit its shape \[5\]"):
        build(model)


def function_chain(depth, calls):
    """Return a model whose functions each call the next so many times; the last calls the first."""
    header = '<domain: "f", opset_import: ["" : 20, "f" : 1]>'
    functions = []
    for level in range(depth):
        inner = f"f.F{level + 1}" if level + 1 < depth else "Relu" if calls > 1 else "f.F0"
        body = "\n".join(f"v{n + 1} = {inner} (v{n})" for n in range(calls))
        functions.append(f"{header} F{level} (v0) => (v{calls}) {{ {body} }}")
    main = "g (float[4] x) => (float[4] y) { y = f.F0 (x) }"
    return parse("\n".join([main, *functions]), domains=["f"])


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(ModelError, match=f"more than {limits.MAX_DEPTH} deep"):
        build(function_chain(depth=2, calls=1))


def test_functions_that_would_expand_without_bound_are_refused():
    with pytest.raises(ModelError, match=f"more than {limits.MAX_NODES:,} nodes"):
        build(function_chain(depth=12, calls=10))


def test_an_opset_from_the_future_is_refused():
    opset = onnx.defs.onnx_opset_version() + 1
    with pytest.raises(ModelError, match=f"opset is {opset}"):
        build(parse("g (float[4] x) => (float[4] y) { y = Relu (x) }", opset=opset))


def test_a_graph_deeper_than_the_python_stack_compiles():
    ops = ["Tanh", "Transpose", "Neg", "Softmax"]
    nodes = "\n".join(f"v{n + 1} = {ops[n % 4]} (v{n})" for n in range(2000))
    check(parse(f"g (float[4,4] v0) => (float[4,4] v2000) {{ {nodes} }}"))


@pytest.mark.parametrize("position", [0, 1], ids=["Constant", "If"])
def test_an_attribute_that_has_lost_its_type_is_refused(position):
    model = parse("""g (bool c) => (float y) {
        k = Constant <value_float = 1.0> ()
        y = If(c) <
            then_branch = a () => (p) { p = Abs(k) },
            else_branch = b () => (q) { q = Neg(k) }>
    }""")
    model.graph.node[position].attribute[0].type = 0
    with pytest.raises(GraphKilnError):
        build(model, fallback=True)
