import math

import numpy as np
import pytest

from tests.ops_harness import assert_fails, lines, model_of
from tests.support import build, check, reference

EDGES = np.float32([-np.inf, -1e4, -30, -3, -0.5, -1e-4, -0.0, 0, 1e-4, 0.5, 2.5, 30, 1e4, np.inf])


def test_activations_keep_their_relative_accuracy_at_the_edges():
    names = ["Softplus", "Elu", "Selu", "Celu<alpha=2.0>", "Mish", "Softsign", "HardSwish"]
    names += ["ThresholdedRelu", "Shrink<bias=1.5>", "Sign", "Sigmoid", "Round"]
    model = model_of("float[n] x", lines("{}(x)", names))
    x = EDGES[1:-1]
    wide = x.astype(np.float64)
    softplus = np.logaddexp(0, wide)
    exact = [softplus, np.where(x < 0, np.expm1(np.minimum(wide, 0)), wide)]
    with build(model) as compiled:
        got = compiled.run({"x": x})
    for have, want in zip(got.values(), exact, strict=False):
        np.testing.assert_allclose(have, want, rtol=2e-6, atol=1e-37)
    for name, want in reference(model, {"x": x}).items():
        np.testing.assert_allclose(got[name], want, rtol=1e-5, atol=2e-7, err_msg=name)


def test_constant_powers_agree_with_pow_on_zeros_and_infinities():
    exponents = [-2.0, -1.0, -0.5, 0.5, 1.0, 2.0, 3.0, 4.0, 1.5]
    with build(model_of("float[n] x", lines("Pow(x, {})", exponents))) as compiled:
        got = compiled.run({"x": EDGES})
    for have, exponent in zip(got.values(), exponents, strict=True):
        with np.errstate(all="ignore"):
            want = np.power(EDGES.astype(np.float64), np.full(EDGES.shape, exponent))
        np.testing.assert_allclose(have, want, rtol=1e-6, err_msg=str(exponent))


def test_integer_arithmetic_of_every_width():
    types = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
    names = ["Mod", "Mod<fmod=1>", "Div", "Sub", "BitwiseXor"]
    body = "".join(lines(f"{{}}(a_{t}, b_{t})", names) + f"s_{t} = Sign(a_{t})\n" for t in types)
    model = model_of(", ".join(f"{t}[n] a_{t}, {t}[n] b_{t}" for t in types), body)
    columns = {"a": [-7, 7, -7, 7, 0, -6, 100], "b": [3, -3, -3, 3, -5, 3, 1]}
    check(model, {f"{c}_{t}": np.array(v).astype(t) for t in types for c, v in columns.items()})


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_by_zero_names_the_node(op):
    with build(model_of("int32[n] a, int32[n] b", f"[share] y = {op}(a, b)")) as compiled:
        a = np.int32([-(2**31), 4])
        assert_fails(compiled, {"a": a, "b": np.int32([1, 0])}, "'share'.*divided by zero")
        wrapped = compiled.run({"a": a, "b": np.int32([-1, 2])})["y"]
    assert list(wrapped) == ([-(2**31), 2] if op == "Div" else [0, 0])


def test_circular_functions_are_right_to_the_last_bit_but_one_over_all_of_float32():
    anywhere = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    near_roots = np.float32(np.arange(-2000, 2000) * np.pi / 2)
    x = np.concatenate([anywhere, near_roots, EDGES, np.float32([16367173 * 2.0**72])])
    with build(model_of("float[n] x", lines("{}(x)", ["Sin", "Cos", "Tan"]))) as compiled:
        got = compiled.run({"x": x})
    for have, function in zip(got.values(), [np.sin, np.cos, np.tan], strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(have, function(x.astype(np.float64)), 2e-7, atol=1e-45)


def test_the_arctangent_is_accurate_over_all_of_float32():
    anywhere = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    x = np.concatenate([anywhere, np.linspace(-4, 4, 50_001, dtype=np.float32), EDGES])
    with build(model_of("float[n] x", "y = Atan(x)")) as compiled, np.errstate(invalid="ignore"):
        y, wanted = compiled.run({"x": x})["y"], np.arctan(x.astype(np.float64))
    np.testing.assert_allclose(y, wanted, 3e-7)
    assert (np.signbit(y) == np.signbit(x))[~np.isnan(x)].all()


def test_gelu_keeps_its_digits_far_below_zero():
    x = np.linspace(-9, 9, 1001, dtype=np.float32)
    model = model_of("float[n] x", lines('Gelu<approximate="{}">(x)', ["none", "tanh"]))
    with build(model) as compiled:
        exact, approximate = compiled.run({"x": x}).values()
    wanted = [v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()]
    np.testing.assert_allclose(exact, wanted, rtol=4e-6)
    wide = x.astype(np.float64)
    inner = math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)
    np.testing.assert_allclose(approximate, wide / (1 + np.exp(-inner)), rtol=2e-5)
