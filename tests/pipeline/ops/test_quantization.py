import ml_dtypes
import numpy as np
import pytest

from graphkiln import GraphKilnError
from tests.contrib_harness import codes
from tests.support import build, check, kernels, normal, parse


def round_trips(dtypes, attributes, scale):
    """Quantise x to each type and back."""
    zeros = {
        f"z{n}": codes(dtype, *scale.shape)
        if "int" in dtype.__name__
        else (scale * 0).astype(dtype)
        for n, dtype in enumerate(dtypes)
    }
    nodes = "".join(
        f"q{z} = QuantizeLinear{attributes}(x, s, {z})\n"
        f"y{z} = DequantizeLinear{attributes}(q{z}, s, {z})\n"
        for z in zeros
    )
    outputs = ", ".join(f"float[3,10,n] y{z}" for z in zeros)
    return parse(f"g (float[3,10,n] x) => ({outputs}) {{ {nodes} }}", 21, s=scale, **zeros)


@pytest.mark.parametrize(
    ("attributes", "shape"), [("", ()), ("<axis=-2>", (10,)), ("<block_size=4>", (3, 3, 7))]
)
def test_every_granularity_and_type(attributes, shape):
    dtypes = [np.uint8, np.int8, np.uint16, np.int16, ml_dtypes.int4, ml_dtypes.uint4]
    dtypes += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    scale = np.asarray(abs(normal(*shape)) / 50 + 0.01, np.float32)
    check(round_trips(dtypes, attributes, scale), {"x": normal(3, 10, 7) * 9}, tolerance=0)


def test_ties_round_to_even_and_the_rest_saturates():
    model = parse(
        "g (float[n] x) => (int8[n] y) { y = QuantizeLinear(x, s, z) }",
        s=np.float32(2),
        z=np.int8(3),
    )
    x = np.float32([*range(-300, 300), np.inf, -np.inf, 1e30, -1e30, 0])
    check(model, {"x": x})


def test_scales_that_do_not_fit_the_axis_are_an_error():
    model = parse("g (int8[2,n] x, float[m] s) => (float[2,n] y) { y = DequantizeLinear(x, s) }")
    with build(model) as compiled, pytest.raises(GraphKilnError, match="DequantizeLinear"):
        compiled.run({"x": codes(np.int8, 2, 5), "s": normal(4)})


def test_dynamic_quantization_of_mixed_one_sided_and_flat_data():
    model = parse("""g (float[n,m] x) => (uint8[n,m] y, float s, uint8 z) {
        y, s, z = DynamicQuantizeLinear(x)
    }""")
    x = normal(37, 50)
    check(model, *({"x": each} for each in (x, abs(x), -abs(x), x * 0, x[:1, :1])), tolerance=0)


@pytest.mark.parametrize("shape", ["1,8", "batch,length"])
def test_gather_dequantizes_only_the_rows_that_it_picks(shape):
    model = parse(
        f"""g (int64[{shape}] ids) => (float[{shape},16] y) {{
            table = DequantizeLinear(codes, s, z)
            y = Gather(table, ids)
        }}""",
        codes=codes(np.uint8, 3000, 16),
        s=np.float32(0.1),
        z=np.uint8(100),
    )
    gear = check(model, {"ids": np.arange(8)[None] * 400})
    assert "loop(DequantizeLinear, Gather)" in kernels(gear)
    assert all(block.size < 3000 for block in gear.blocks)
