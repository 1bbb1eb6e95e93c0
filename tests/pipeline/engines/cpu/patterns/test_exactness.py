"""With whole numbers every sum is exact, so fused kernels must give ONNX Runtime's very bits."""

import numpy as np
import pytest

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.ops.registry import all_lowerings, lowering
from tests.ops_harness import model_of
from tests.support import build, check, fired, normal, parse

RANDOM = np.random.default_rng(0)
COUNTS = {
    "matrix": RANDOM.integers(0, 2, (8, 8)).astype(np.float32),
    "filters": RANDOM.integers(0, 2, (8, 8, 3, 3)).astype(np.float32),
    "depthwise": RANDOM.integers(0, 3, (8, 1, 3, 3)).astype(np.float32) / 4,
    "bias": RANDOM.integers(-3, 4, 8).astype(np.float32),
    "sizes": np.float32([41, 47, 55, 61, 82, 83, 94, 97]).reshape(8, 1, 1),
}
SUMS = [
    "p = MatMul(x, matrix)\ns = Add(p, bias)",
    "s = Conv(x, filters, bias)",
    "s = Conv<group=8>(x, depthwise)",
    "s = ConvTranspose<strides=[2, 2]>(x, filters)",
]
ENDINGS = [
    ["Div({}, 41.0)"],
    ["Div({}, sizes)"],
    ["Mul({}, 0.1)"],
    ["Mul({}, 0.99999994)"],
    ["Mul({}, -1.0)", "Reciprocal({})"],
    ["Mul({}, 0.1)", "Mul({}, 10.0)"],
    ["Sub({}, 41.0)", "Mul({}, 0.3)"],
    ["Relu({})", "Div({}, 41.0)"],
    ["Relu({})", "Mul({}, 0.1)", "Sub({}, 4.1)"],
    ["Relu({})", "Add({}, 0.1)", "Add({}, 0.7)"],
    ["Clip({}, 0.0, 41.0)", "Div({}, 41.0)"],
    ["Relu({})", "Div({}, 4.0)", "Mul({}, 0.3)", "Add({}, 1.0)", "Mul({}, 2.0)"],
    ["Add({}, 3.0)", "Clip({}, 0.0, 100.0)"],
]


def chain(source, nodes, name):
    """Write nodes that each read the one before."""
    names = [source, *(f"{name}_{n}" for n in range(len(nodes)))]
    return "".join(f"{names[n + 1]} = {node.format(names[n])}\n" for n, node in enumerate(nodes))


@pytest.mark.parametrize("sums", SUMS)
def test_factors_after_exact_sums_round_as_the_model_says(sums):
    body, feeds = "", {}
    for n, ending in enumerate(ENDINGS):  # Each has its own input, or they would share the sums.
        own = sums.replace("(x", f"(x{n}").replace("p =", f"p{n} =").replace("(p,", f"(p{n},")
        body += own.replace("s =", f"s{n} =") + "\n" + chain(f"s{n}", ending, f"y{n}")
        feeds[f"x{n}"] = np.float32(RANDOM.choice([0, 0, 0, 1, 41], (1, 8, 8, 8)))
    inputs = ", ".join(f"float[1,8,8,8] {name}" for name in feeds)
    check(model_of(inputs, body, **COUNTS), feeds, tolerance=0)


def test_a_bias_is_divided_even_beside_trained_weights():
    body = "s = Conv(x, w, b)\ny = Div(s, 41.0)\n"
    model = model_of("float[1,8,4,4] x", body, w=normal(8, 8, 3, 3), b=np.full(8, 82, np.float32))
    gear = check(model, {"x": np.zeros((1, 8, 4, 4), np.float32)}, tolerance=0)
    assert fired(gear) == ["affine_into_convolution"]


@pytest.mark.parametrize("product", ["MatMul(a, b)", "Conv(a, b)"])
def test_quantizing_by_a_round_step_breaks_ties_to_even(product):
    body = f"""a = DequantizeLinear(x, 1.0)
        b = DequantizeLinear(w, 1.0)
        s = {product}
        y = QuantizeLinear(s, 14.0, zero)
    """
    shape = (8, 8) if "MatMul" in product else (8, 8, 1, 1)
    w, x = RANDOM.integers(0, 3, shape, np.int8), RANDOM.integers(0, 99, (1, 8, 8, 8), np.int8)
    check(model_of("int8[1,8,8,8] x", body, w=w, zero=np.int8(0)), {"x": x})


def test_a_written_out_hard_swish_still_joins_its_kernel():
    body = "s = MatMul(x, matrix)\n" + chain(
        "s",
        ["Add({}, 3.0)", "Clip({}, 0.0, 6.0)", "Mul({}, s)", "Div({}, 6.0)", "Mul({}, 0.3)"],
        "y",
    )
    assert len(check(model_of("float[4,8] x", body, **COUNTS)).tasks) == 1


@pytest.fixture
def look_alikes():
    """Register operators of another domain, which have ONNX's names and other meanings."""
    names = ("Add", "MatMul")

    @lowering(*names, domain="com.example")
    def first_less_one(x: ir.Tensor, other: ir.Tensor) -> ir.Tensor:
        return x - 1

    yield
    for name in names:
        del all_lowerings()["com.example", name]


@pytest.mark.usefixtures("look_alikes")
def test_rules_leave_the_operators_of_other_domains_alone():
    text = """g (float[8,8] x) => (float[8,8] y, float[8,8] z) {
        p = MatMul(x, matrix)  y = com.example.Add(p, bias)  z = com.example.MatMul(x, matrix) }"""
    x = np.eye(8, dtype=np.float32)
    with build(parse(text, domains=["com.example"], **COUNTS)) as compiled:
        y, z = compiled.run({"x": x}).values()
    assert (y.tolist(), z.tolist()) == ((COUNTS["matrix"] - 1).tolist(), (x - 1).tolist())
