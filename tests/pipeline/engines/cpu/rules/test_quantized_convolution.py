"""Scales are powers of two, so the reference's float32 sums are exact, and its ties real."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.contrib_harness import codes
from tests.kernel_harness import NARROW, TARGET
from tests.ops_harness import model_of
from tests.support import build, check, fired, kernels, normal, reference, refusals

CHANNELS = 44  # Whole panels or vectors, and then part of one.
CONSTANTS = {
    "dense": codes(np.int8, CHANNELS, CHANNELS, 3, 1),
    "depthwise": codes(np.int8, CHANNELS, 1, 3, 3),
    "halves": codes(np.uint8, CHANNELS, CHANNELS // 2, 3, 3),
    "by_filter": np.float32(2) ** -(np.arange(CHANNELS, dtype=np.float32) % 3 + 9),
    "by_channel": np.float32(2) ** -(np.arange(CHANNELS, dtype=np.float32) % 2 + 1),
    "zeros": np.full(CHANNELS, 100, np.uint8),
    "uneven_zeros": np.arange(CHANNELS, dtype=np.uint8) + 100,
    "bias": np.rint(normal(CHANNELS) * 8) / 8,
    "shift": np.rint(normal(CHANNELS, 1, 1) * 8) / 8,
    "z": np.uint8(121),
    "signed_z": np.int8(-3),
}
OPERANDS = """a = DequantizeLinear(x, 0.125, z)
    f = DequantizeLinear<axis=0>(dense, by_filter)
    g = DequantizeLinear<axis=0>(depthwise, by_filter)
    half = DequantizeLinear<axis=0>(halves, by_filter, uneven_zeros)
    turned = DequantizeLinear<axis=1>(dense, by_filter)"""
LAYERS = ["Conv<pads=[1,0,1,0]>(a, f, bias)", f"Conv<group={CHANNELS}, pads=[1,1,1,1]>(a, g)"]
ROUNDED = "q# = QuantizeLinear(c#, 0.25, z)\n d# = DequantizeLinear(q#, 0.25, z)\n"


def checked(*endings, layers=LAYERS, **keywords):
    """Put each ending after each layer. `c#` is the layer's result."""
    pairs = [f"c# = {layer}\n{ending}" for layer in layers for ending in endings]
    body = [OPERANDS]
    for n, text in enumerate(pairs):  # A zero point of their own keeps equal layers from merging.
        own = f"a# = DequantizeLinear(x, 0.125, zero#)\n{text.replace('(a, ', '(a#, ', 1)}"
        body.append(own.replace("#", str(n)))
    zeros = {f"zero{n}": np.uint8(120 + n) for n in range(len(pairs))}
    model = model_of(f"uint8[n,{CHANNELS},h,7] x", "\n".join(body), **CONSTANTS, **zeros)
    wanted = [output for output in model.graph.output if output.name[0] in "yo"]
    model.graph.ClearField("output")
    model.graph.output.extend(wanted)
    feeds = [{"x": codes(np.uint8, *shape)} for shape in [(2, CHANNELS, 9, 7), (1, CHANNELS, 1, 7)]]
    return check(model, *feeds, **keywords)


def loose_conversions(gear):
    return [kernel for kernel in kernels(gear) if "uantizeLinear" in kernel]


@pytest.mark.parametrize("target", sorted({TARGET.name, NARROW.name, "graviton2", "graviton3"}))
def test_all_that_follows_a_layer_runs_in_its_kernel(target):
    gear = checked(
        "s# = Add(c#, a)\n r# = Relu(s#)\n y# = QuantizeLinear(r#, 0.25, z)",
        ROUNDED + "s# = Add(a, d#)\n r# = Relu(s#)\n y# = QuantizeLinear(r#, 0.5, signed_z)",
        ROUNDED + "s# = Add(d#, shift)\n y# = QuantizeLinear(s#, 0.5, z)",
        ROUNDED + "t# = Tanh(d#)\n y# = QuantizeLinear(t#, 0.0078125, signed_z)",
        "r# = LeakyRelu<alpha=0.25>(c#)\n s# = Add(r#, a)\n y# = QuantizeLinear(s#, 0.25, z)",
        "r# = Clip(c#, 0.0, 6.0)\n y# = QuantizeLinear(r#, by_channel, zeros)",
        "b# = DequantizeLinear(x, by_channel, zeros)\n s# = Add(c#, b#)\n y# = Relu(s#)",
        target=target,
    )
    assert not loose_conversions(gear)
    assert [kernels(gear).count(f"integer_{kind}") for kind in ("convolution", "depthwise")] == [
        7,
        7,
    ]
    assert fired(gear).count("add_into_quantized_convolution") == 4
    assert fired(gear).count("table_into_quantized_convolution") == 2


def test_what_must_stay_outside_the_kernel():
    add = "s# = Add(d#, a)\n y# = QuantizeLinear(s#, 0.5, z)"
    gear = checked(
        ROUNDED + add + "\n other# = Neg(d#)",
        ROUNDED.replace("q#, 0.25", "q#, 0.5") + add,
        ROUNDED + "t# = Tanh(d#)\n y# = QuantizeLinear(t#, 0.01, z)\n other# = Cast<to=6>(q#)",
        "y# = QuantizeLinear(c#, by_channel, uneven_zeros)",
        layers=LAYERS[:1],
    )
    assert set(fired(gear)) == {"quantized_convolution", "byte_table"}


def test_grouped_and_transposed_layers():
    gear = checked(
        ROUNDED + "s# = Add(d#, shift)\n y# = QuantizeLinear(s#, by_channel, zeros)",
        layers=[
            "Conv<group=2, pads=[1,1,1,1]>(a, half)",
            "ConvTranspose<strides=[2,1], pads=[1,0,0,0]>(a, turned, bias)",
            "ConvTranspose<strides=[1,2]>(a, turned)",  # Its stride is longer than its window.
        ],
    )
    assert not loose_conversions(gear)
    assert fired(gear).count("add_into_quantized_convolution") == 3


def test_a_transposed_layer_with_a_scale_for_each_input_channel_stays_in_float32():
    gear = checked("y# = Relu(c#)", layers=["ConvTranspose(a, f)"])
    assert "for each filter" in refusals(gear, "quantized_convolution")[0]


def test_a_product_takes_what_follows_its_rounding():
    model = model_of(
        f"uint8[n,{CHANNELS},{CHANNELS}] x",
        f"""a = DequantizeLinear(x, 0.125, z)
        m = DequantizeLinear<axis=1>(matrix, by_filter, uneven_zeros)
        c0 = MatMul(a, m)
        {ROUNDED.replace("#", "0")} s0 = Add(d0, bias)
        r = QuantizeLinear(s0, 0.25, z)
        real = DequantizeLinear(r, 0.25, z)
        t = Sigmoid(real)
        hidden = QuantizeLinear(t, 0.00390625)
        b = DequantizeLinear(hidden, 0.00390625)
        c1 = MatMul(b, m)
        {ROUNDED.replace("#", "1")} s1 = Add(d1, a)
        sum = QuantizeLinear(s1, 0.25, z)
        e = DequantizeLinear(sum, 0.25, z)
        c2 = MatMul(e, m)
        {ROUNDED.replace("#", "2")} s2 = Add(d2, a)
        by_row = QuantizeLinear<axis=1>(s2, by_channel, zeros)""",
        matrix=codes(np.uint8, CHANNELS, CHANNELS),
        **CONSTANTS,
    )
    gear = check(model, *({"x": codes(np.uint8, n, CHANNELS, CHANNELS)} for n in (3, 0)))
    assert fired(gear).count("add_into_quantized_convolution") == 2
    assert kernels(gear)[:3] == ["integer_convolution"] * 3


def test_bytes_stay_bytes_through_nodes_that_pick_elements():
    gear = checked(
        ROUNDED
        + """p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(d#)
        small = QuantizeLinear(p, 0.25, z)
        real = DequantizeLinear(small, 0.25, z)
        large = Resize(real, , [1.0, 1.0, 2.0, 2.0])
        large_codes = QuantizeLinear(large, 0.25, z)
        left = DequantizeLinear(large_codes, 0.25, z)
        right = Resize(a, , [1.0, 1.0, 2.0, 2.0])
        both = Concat<axis=1>(left, right)
        y = QuantizeLinear(both, 0.125, z)
        first, second = Split<axis=1, num_outputs=2>(a)
        y_second = QuantizeLinear(second, 0.125, z)""",
        layers=LAYERS[:1],
    )
    assert fired(gear).count("picked_bytes") == 6
    # Only the pooled image changes its scale, and it does so while it is small.
    widening = [kernel for kernel in kernels(gear) if "DequantizeLinear" in kernel]
    assert widening == ["loop(MaxPool, DequantizeLinear, QuantizeLinear)"]


def test_nodes_that_make_new_numbers_stay_in_float32():
    gear = checked(
        """p = AveragePool<kernel_shape=[1,2]>(a)
        y_mean = QuantizeLinear(p, 0.125, z)
        r = Resize<mode="linear">(a, , [1.0, 1.0, 1.0, 2.0])
        y_linear = QuantizeLinear(r, 0.125, z)
        b = DequantizeLinear(x, -0.125, z)
        m = MaxPool<kernel_shape=[1,2]>(b)
        y_negated = QuantizeLinear(m, -0.125, z)
        e = DequantizeLinear(x, by_channel, zeros)
        t = Transpose<perm=[0,2,1,3]>(e)
        y_by_channel = QuantizeLinear(t, 0.125, z)""",
        layers=LAYERS[:1],
    )
    assert "picked_bytes" not in fired(gear)


def network():
    body = """stem = Conv<strides=[2,2], pads=[1,1,1,1]>(x, first, bias)
        r = Relu(stem)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        d = Conv<group=24, pads=[1,1,1,1]>(pooled, depthwise, bias)
        mean = GlobalAveragePool(d)
        squeezed = Conv(mean, pointwise)
        gate = Sigmoid(squeezed)
        excited = Mul(d, gate)
        c = Conv<pads=[1,1,1,1]>(excited, dense)
        s = Add(c, pooled)
        t = Relu(s)
        e = Conv(t, other)
        h = LeakyRelu(e)
        both = Concat<axis=1>(h, t)
        y = Conv(both, last)"""
    shapes = {"first": (24, 3, 3, 3), "depthwise": (24, 1, 3, 3), "pointwise": (24, 24, 1, 1)}
    shapes |= {"dense": (24, 24, 3, 3), "other": (8, 24, 1, 1), "last": (5, 32, 1, 1)}
    weights = {name: normal(*s) / np.float32(np.prod(s[1:]) ** 0.5) for name, s in shapes.items()}
    model = model_of("float[1,3,36,44] x", body, opset=19, bias=normal(24) / 4, **weights)
    return onnx.shape_inference.infer_shapes(model)


class Images(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = ({"x": normal(1, 3, 36, 44, seed=seed)} for seed in range(2))

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_type": QuantType.QUInt8, "per_channel": True},
        {"activation_type": QuantType.QInt8, "extra_options": {"ActivationSymmetric": True}},
        {
            "quant_format": QuantFormat.QOperator,
            "activation_type": QuantType.QUInt8,
            "weight_type": QuantType.QUInt8,
        },
    ],
    ids=["unsigned by channel", "signed with Relu", "QLinear"],
)
def test_a_network_from_onnx_runtimes_quantizer(settings, tmp_path):
    quantization.quantize_static(network(), tmp_path / "model.onnx", Images(), **settings)
    model, feeds = onnx.load(tmp_path / "model.onnx"), Images().get_next()
    with build(model) as compiled:
        got, gear = compiled.run(feeds)["y"], compiled.description.gears[0]
    wanted = reference(model, feeds)["y"]
    # A near tie may round the other way, which moves a few results by a step or two.
    errors = abs(got - wanted) / np.diff(np.unique(wanted)).min()
    assert errors.max() < 2.5
    assert errors.mean() < 0.05
    assert sum(kernel.startswith("integer_") for kernel in kernels(gear)) == 6
    assert {"add_into_quantized_convolution", "table_into_quantized_convolution"} <= {*fired(gear)}
