import re

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphkiln
from tests.contrib_harness import contrib_model
from tests.support import build, check, fired, kernels, normal, parse, random_feeds, refusals

NUMBERS = {
    "zero": 0,
    "half": 0.5,
    "one": 1,
    "three": 3,
    "six": 6,
    "root": 2**0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "quick": 1.702,
}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}
CONSTANTS |= {"w": normal(24, 20) / 3, "v": normal(24, 20, seed=1), "b": normal(20)}
CONSTANTS["z"] = normal(24, 20, seed=2)

ACTIVATIONS = [
    "y = Relu(p)",
    "y = Max(zero, p)",
    "y = Clip(p, zero, six)",
    "y = LeakyRelu<alpha = 0.2>(p)",
    "y = HardSigmoid(p)",
    "y = HardSwish(p)",
    "a = Add(p, three) c = Clip(a, zero, six) m = Mul(p, c) y = Div(m, six)",
    "s = Sigmoid(p) y = Mul(s, p)",
    "a = Mul(p, quick) s = Sigmoid(a) y = Mul(p, s)",
    "t = Tanh(p) m = Mul(t, three) y = Sub(one, m)",
    'y = Gelu<approximate = "tanh">(p)',
    "d = Div(p, root) e = Erf(d) a = Add(e, one) m = Mul(p, a) y = Mul(m, half)",
    "h = Mul(half, p) d = Div(p, root) e = Erf(d) a = Add(one, e) y = Mul(a, h)",
    """h = Mul(p, half) c = Pow(p, three) k = Mul(c, cubic) s = Add(p, k) u = Mul(s, slope)
       t = Tanh(u) a = Add(t, one) y = Mul(h, a)""",
]
LOOKALIKES = [
    "d = Div(p, three) e = Erf(d) a = Add(e, one) m = Mul(p, a) y = Mul(m, half)",
    "d = Div(p, root) e = Erf(d) a = Add(e, three) m = Mul(p, a) y = Mul(m, half)",
    "a = Add(p, one) s = Sigmoid(a) y = Mul(p, s)",
    "s = Tanh(p) y = Mul(p, s)",
    "r = Relu(p) y = Add(r, p)",
]


def layer(body, outputs="float[2,5,20] y"):
    text = f"""g (float[2,5,24] x, float[2,5,20] skip) => ({outputs}) {{
        product = MatMul(x, w)
        p = Add(b, product)
        {body}
    }}"""
    return parse(text, **CONSTANTS)


def layers(bodies):
    """Put the bodies side by side in one model, each after a product of its own."""
    lines = [
        re.sub(r"\b(?![bx]\b)[a-y]\b", rf"\g<0>{n}", f"o = MatMul(x, W) p = Add(b, o) {body}")
        for n, body in enumerate(bodies)
    ]
    weights = {f"W{n}": normal(24, 20, seed=n) / 3 for n in range(len(bodies))}
    text = " ".join(line.replace("W)", f"W{n})") for n, line in enumerate(lines))
    outputs = ", ".join(f"float[5,20] y{n}" for n in range(len(bodies)))
    return parse(f"g (float[5,24] x) => ({outputs}) {{ {text} }}", **CONSTANTS, **weights)


def test_an_activation_joins_the_product_in_any_spelling():
    assert kernels(check(layers(ACTIVATIONS))) == ["gemm"] * len(ACTIVATIONS)


def test_what_only_looks_like_an_activation_stays_apart():
    loops = [kernel for kernel in kernels(check(layers(LOOKALIKES))) if kernel != "gemm"]
    assert len(loops) == len(LOOKALIKES)


@pytest.mark.parametrize("body", ["s = Add(p, skip) y = Relu(s)", "r = Relu(p) y = Add(skip, r)"])
def test_a_residual_joins_before_or_after_the_activation(body):
    assert kernels(check(layer(body))) == ["gemm"]


def test_an_activation_stays_apart_when_its_input_is_needed():
    gear = check(layer("y = Relu(p)", "float[2,5,20] y, float[2,5,20] p"))
    assert kernels(gear) == ["gemm", "loop(Relu)"]


def test_the_epilogue_reaches_through_the_reshapes_around_gemm():
    model = parse(
        """g (float[n,5,24] x, float[n,5,20] skip) => (float[n,5,20] y) {
            rows = Reshape(x, flat)
            p = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(rows, t, b)
            shape = Shape(skip)
            q = Reshape(p, shape)
            y = Add(q, skip)
        }""",
        flat=[-1, 24],
        t=normal(20, 24),
        b=normal(20),
    )
    assert kernels(check(model, random_feeds(model, n=1), random_feeds(model, n=3))) == ["gemm"]


def test_products_of_one_input_merge_unless_their_activations_differ():
    model = layer("""k = MatMul(x, v) scaled = Mul(k, three)
                     u = MatMul(x, z) gate = Sigmoid(u)
                     m = Mul(p, scaled) y = Mul(m, gate)""")
    gear = check(model)
    assert kernels(gear).count("gemm") == 2
    assert fired(gear).count("merged_linears") == 1


@pytest.mark.parametrize("shape", ["4,33", "132"])
def test_fast_arithmetic_keeps_batch_items_apart(shape):
    text = f"g (float[{shape},256] x) => (float[{shape},256] y) {{ y = MatMul(x, w) }}"
    model = parse(text, w=normal(256, 256))
    x = random_feeds(model)["x"]
    other = x.copy()
    other[::2] *= -3.3
    with build(model) as compiled:
        first, second = (compiled.run({"x": feed})["y"] for feed in (x, other))
    np.testing.assert_array_equal(first[1::2], second[1::2])


def test_an_operand_that_no_input_feeds_does_not_hide_the_batch():
    text = """g (float[1,48,256] x) => (float[1,48,256] y) {
        bias = Gather(table, places) s = Add(bias, x) y = MatMul(s, w) }"""
    model = parse(text, w=normal(256, 256), table=normal(3, 256), places=np.arange(48) % 3)
    with build(model) as built:
        [choice] = built.description.choices
    assert "item_rows=48" in choice.problem


def test_plain_arithmetic_is_exact_on_small_integers():
    w, x = (np.rint(normal(*shape) * 20) for shape in [(256, 256), (1, 128, 256)])
    model = parse("g (float[1,128,256] x) => (float[1,128,256] y) { y = MatMul(x, w) }", w=w)
    with build(model, options={"plain_arithmetic": True}) as compiled:
        np.testing.assert_array_equal(compiled.run({"x": x})["y"], x @ w)


CODE_BYTES = 150_000
TABLES = {
    "table = Identity(stored)": normal(3000, 128),
    "table = Cast<to = 1>(stored)": normal(3000, 128, dtype=ml_dtypes.bfloat16),
    "table = DequantizeLinear<axis = 0>(stored, scales)": (normal(3000, 128) * 30).astype(np.int8),
}


@pytest.mark.parametrize("widening", TABLES)
def test_a_tied_embedding_is_stored_once_and_as_narrow_as_it_came(widening, tmp_path):
    model = parse(
        f"""g (int64[1,40] ids) => (float[1,40,128] rows, float[1,40,3000] y) {{
            {widening}
            rows = Gather(table, ids)
            columns = Transpose(table)
            y = MatMul(rows, columns)
        }}""",
        stored=TABLES[widening],
        scales=abs(normal(3000)),
    )
    ids = {"ids": np.arange(-3000, 3000, 150)[None]}
    onnx.save(model, source := tmp_path / "tied.onnx")
    size = graphkiln.compile(source, tmp_path / "tied.kiln", verify=False).stat().st_size
    assert size < 1.25 * TABLES[widening].nbytes + CODE_BYTES
    assert "tied_embedding" in fired(check(model, ids))


@pytest.mark.parametrize(
    "body",
    [
        "rows = Gather(table, ids) y = MatMul(rows, table)",
        "flipped = Transpose(table) t = Gather<axis = 1>(table, ids) rows = Transpose(t)"
        " y = MatMul(rows, flipped)",
        "rows = Gather(table, ids) flipped = Transpose(other) y = MatMul(rows, flipped)",
    ],
    ids=["the product is by columns", "the look-up is by columns", "the tables differ"],
)
def test_an_embedding_that_the_product_does_not_hold_is_looked_up_in_its_own_table(body):
    text = f"g (int64[5] ids) => (float[5,64] y) {{ {body} }}"
    gear = check(parse(text, table=normal(64, 64), other=normal(64, 64, seed=1)))
    assert fired(gear) == ["linear"]


QUANTISED = {
    "w": (normal(64, 20) * 30 + 128).astype(np.uint8),
    "w_scale": abs(normal(20)) / 50,
    "w_zero": np.arange(118, 138, dtype=np.uint8),
    "scale": np.float32(0.03),
    "zero": np.int8(-5),
    "row_scale": abs(normal(5)) / 10 + 0.02,
    "b": normal(20),
}


def quantized_layer(body):
    text = f"g (float[5,64] x) => (float[5,20] y) {{ {body} s = Add(p, b) y = Relu(s) }}"
    return parse(text, **QUANTISED)


def test_dynamic_quantization_is_one_kernel():
    model = quantized_layer("""q, x_scale, x_zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, x_zero, w_zero)
        floats = Cast<to = 1>(sums)
        both = Mul(x_scale, w_scale)
        p = Mul(floats, both)""")
    assert kernels(check(model)) == ["integer_gemm"]


def test_quantization_stays_apart_when_its_zero_point_is_not_used():
    model = quantized_layer("""q, x_scale, x_zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w)
        floats = Cast<to = 1>(sums)
        both = Mul(w_scale, x_scale)
        p = Mul(both, floats)""")
    *loops, last = kernels(check(model))
    assert loops
    assert last == "integer_gemm"


def test_dequantized_operands_multiply_as_integers():
    model = quantized_layer("""q = QuantizeLinear(x, scale, zero)
        a = DequantizeLinear(q, scale, zero)
        weights = DequantizeLinear(w, w_scale, w_zero)
        p = MatMul(a, weights)""")
    assert kernels(check(model)) == ["loop(QuantizeLinear)", "integer_gemm"]


def test_an_operand_with_a_scale_for_each_row_multiplies_as_floats():
    model = quantized_layer("""q = QuantizeLinear<axis = 0>(x, row_scale)
        a = DequantizeLinear<axis = 0>(q, row_scale)
        weights = DequantizeLinear(w, w_scale, w_zero)
        p = MatMul(a, weights)""")
    gear = check(model)
    assert "gemm" in kernels(gear)
    assert refusals(gear, "quantized_linear")


@pytest.mark.parametrize("op", ["BiasGelu", "FastGelu"])
def test_a_gelu_that_has_its_own_bias_joins_the_product(op):
    body = f"p = MatMul(x, w)\n y = ms.{op}(p, b)"
    constants = {"w": normal(16, 24), "b": normal(24)}
    assert kernels(check(contrib_model("float[2,5,16] x", body, **constants))) == ["gemm"]
    shared = contrib_model("float[2,5,16] x", f"{body}\n z = Neg(p)", **constants)
    assert f"loop({op})" in kernels(check(shared))
