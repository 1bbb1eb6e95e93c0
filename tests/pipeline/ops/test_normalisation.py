import numpy as np
import pytest

from tests.ops_harness import model_of
from tests.support import build, check, parse

LEVELS = [1234, 1234.56, 101325.3, -0.1, 3e9]
SHAPE = (len(LEVELS), 6, 5, 77)
WRITTEN_OUT = """m = ReduceMean(x, last)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean(s, last)
    e = Add(v, epsilon)  r = Sqrt(e)  y = Div(d, r)"""


def constant_items(dtype):
    return np.ones(SHAPE, dtype) * np.array(LEVELS, dtype).reshape(-1, 1, 1, 1)


def normalise(body, x):
    kind = {"float32": "float", "float64": "double"}[x.dtype.name]
    constants = {"row": np.ones(77), "ones": np.ones(6), "zeros": np.zeros(6), "epsilon": 1e-5}
    model = parse(
        f"g ({kind}{list(x.shape)} x) => ({kind}{list(x.shape)} y) {{ {body} }}",
        opset=21,
        domains=["com.microsoft"],
        last=[-1],
        **{name: np.asarray(values, x.dtype) for name, values in constants.items()},
    )
    with build(model) as compiled:
        return compiled.run({"x": x})["y"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, row)",
        "y = InstanceNormalization(x, ones, zeros)",
        "y = GroupNormalization<num_groups=2>(x, ones, zeros)",
        "y = MeanVarianceNormalization<axes=[1, 3]>(x)",
        "y = com.microsoft.SkipLayerNormalization(x, x, row)",
    ],
)
def test_equal_values_normalise_to_zero(body, dtype):
    assert not normalise(body, constant_items(dtype)).any()


@pytest.mark.parametrize("body", [WRITTEN_OUT, "m = GlobalAveragePool(x)  y = Sub(x, m)"])
def test_the_mean_of_equal_values_is_that_value(body):
    assert not normalise(body, constant_items(np.float32)).any()


def test_a_normalisation_divides():
    body = """a = LayerNormalization<epsilon=0.0>(x, ones)
        b = RMSNormalization<epsilon=0.0>(x, ones)  y = Add(a, b)"""
    model = parse(
        f"g (float[2] x) => (float[2] y) {{ {body} }}", opset=23, ones=np.ones(2, np.float32)
    )
    with build(model) as compiled:
        assert compiled.run({"x": np.float32([41, -41])})["y"].tolist() == [2, -2]


def test_a_stash_type_of_zero_is_the_default():
    check(model_of("float[2,4] x, float[4] s", "y = LayerNormalization<stash_type=0>(x, s)"))
