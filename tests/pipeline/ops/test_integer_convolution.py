import numpy as np

from tests.contrib_harness import codes
from tests.ops_harness import model_of
from tests.support import check, kernels, normal


def test_sums_are_exact_on_every_path():
    model = model_of(
        "uint8[n,64,h,w] x, uint8 zero, uint8[3,64,3,3] given",
        """dense = ConvInteger<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, a, zero, z)
        pointwise = ConvInteger(x, b)
        depthwise = ConvInteger<group=64, auto_pad="SAME_UPPER">(x, c, zero, z)
        halves = ConvInteger<group=2>(x, d, zero)
        late = ConvInteger<pads=[1,1,1,1]>(x, given, zero, z)""",
        a=codes(np.uint8, 20, 64, 3, 3),
        b=codes(np.uint8, 9, 64, 1, 1),
        c=codes(np.uint8, 64, 1, 3, 3),
        d=codes(np.uint8, 4, 32, 3, 3) | 224,
        z=np.uint8(7),
    )
    rest = {"zero": np.array(3, np.uint8), "given": codes(np.uint8, 3, 64, 3, 3) | 224}
    images = codes(np.uint8, 2, 64, 9, 7), codes(np.uint8, 1, 64, 3, 5) | 224
    used = kernels(check(model, *({"x": x, **rest} for x in images)))
    assert (used.count("integer_convolution"), used.count("integer_depthwise")) == (3, 1)


def test_qlinear_convolution_with_a_scale_for_each_filter():
    model = model_of(
        "int8[n,6,t] x",
        """y = QLinearConv<pads=[2,1]>(x, 0.02, z, w, scales, zeros, 0.31, z, bias)
        grouped = QLinearConv<group=2>(x, 0.02, z, half, scales, zeros, 0.31, z)""",
        w=codes(np.int8, 10, 6, 3) // 2,
        half=codes(np.int8, 10, 3, 3) // 2,
        scales=abs(normal(10)) / 10,
        zeros=np.zeros(10, np.int8),
        z=np.int8(-5),
        bias=codes(np.int8, 10).astype(np.int32) * 9,
    )
    gear = check(model, {"x": codes(np.int8, 2, 6, 50)})
    assert kernels(gear).count("integer_convolution") == 2
