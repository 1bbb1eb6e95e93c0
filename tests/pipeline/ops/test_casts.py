import platform

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from graphkiln.pipeline.graph.dtypes import BY_NAME, FLOAT16, FLOAT32, FLOAT64, INT32, UINT8
from tests.support import build

NARROW = [dtype for dtype in BY_NAME.values() if dtype.wide is not dtype]
FLOATS = [dtype for dtype in NARROW if dtype.is_float and "e8m0" not in dtype.name]
POWERS = BY_NAME["float8_e8m0fnu"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def convert(*cases, op="Cast", target="host"):
    """Run one node for each (array, type, attributes), all in one model."""
    nodes, inputs, outputs = [], [], []
    for n, (array, dtype, attributes) in enumerate(cases):
        nodes.append(helper.make_node(op, [f"x{n}"], [f"y{n}"], to=dtype.code, **attributes))
        code = BY_NAME[array.dtype.name].code
        inputs.append(helper.make_tensor_value_info(f"x{n}", code, array.shape))
        outputs.append(helper.make_tensor_value_info(f"y{n}", dtype.code, array.shape))
    model = helper.make_model(helper.make_graph(nodes, "g", inputs, outputs))
    with build(model, target=target) as compiled:
        return list(compiled.run({f"x{n}": case[0] for n, case in enumerate(cases)}).values())


def every_code(dtype):
    return np.arange(2**dtype.bits).astype(f"u{dtype.size}").view(dtype.numpy)


def hard_cases(dtype):
    """Every value of a type, every tie between two, and the float32 numbers beside each."""
    values = np.unique(every_code(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = values[-1] + (values[-1] - values[-2]) * np.array([0.5, 1, 2])
    ties = (values[1:] + values[:-1]) / 2
    marks = np.float32([*values, *ties, *beyond, *-beyond, -0.0, np.inf, -np.inf, np.nan])
    return np.concatenate([marks, np.nextafter(marks, np.inf), np.nextafter(marks, -np.inf)])


def assert_identical(got, wanted):
    assert got.dtype == wanted.dtype
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


def test_every_code_of_every_narrow_type_widens():
    cases = [(every_code(dtype), FLOAT32, {}) for dtype in NARROW]
    for (array, _, _), got in zip(cases, convert(*cases), strict=True):
        assert_identical(got, array.astype(np.float32))


def test_floats_round_to_the_nearest_even_code():
    cases = [(hard_cases(dtype), dtype, {"saturate": 0}) for dtype in FLOATS]
    for (array, dtype, _), got in zip(cases, convert(*cases), strict=True):
        assert_identical(got, array.astype(dtype.numpy))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only old x86 processors lack them.")
def test_float16_without_the_instructions_for_it():
    x, codes = hard_cases(FLOAT16), every_code(FLOAT16)
    narrowed, widened = convert((x, FLOAT16, {}), (codes, FLOAT32, {}), target="x86-64-v2")
    assert_identical(narrowed, x.astype(np.float16))
    assert_identical(widened, codes.astype(np.float32))


def test_float8_saturates_by_default():
    cases = [(hard_cases(dtype), dtype, {}) for dtype in FLOATS if dtype.bits == 8]
    for (array, dtype, _), got in zip(cases, convert(*cases), strict=True):
        assert_identical(got, array.clip(*dtype.limits).astype(dtype.numpy))


def test_doubles_are_rounded_only_once():
    marks = hard_cases(FLOAT16).astype(np.float64)
    x = np.concatenate([marks * (1 + 1e-12), marks * (1 - 1e-12), [1e300, -1e300, 1e-300]])
    assert_identical(*convert((x, FLOAT16, {})), x.astype(np.float16))


def test_narrow_integers_wrap():
    x = np.arange(-300, 300, dtype=np.int32)
    cases = [(x, dtype, {}) for dtype in NARROW if dtype.is_integer]
    for (_, dtype, _), got in zip(cases, convert(*cases), strict=True):
        assert_identical(got, x.astype(dtype.numpy))


def test_powers_of_two_round_as_asked():
    x = np.float32([1, 1.25, 1.5, 1.75, 2.0**-127, 0, 1e-44, 3e38, np.inf, np.nan])
    wanted = {
        ("up", 1): [127, 128, 128, 128, 0, 0, 0, 254, 254, 255],
        ("down", 1): [127, 127, 127, 127, 0, 0, 0, 254, 254, 255],
        ("nearest", 0): [127, 127, 128, 128, 0, 255, 255, 255, 255, 255],
    }
    results = convert(*((x, POWERS, {"round_mode": m, "saturate": s}) for m, s in wanted))
    assert [got.view(np.uint8).tolist() for got in results] == list(wanted.values())


def test_bit_cast_keeps_the_bits():
    cases = [
        (hard_cases(BY_NAME["float8_e5m2"]), INT32, {}),
        (np.arange(9) << 59, FLOAT64, {}),
        (every_code(BY_NAME["float8_e4m3fn"]), UINT8, {}),
        (every_code(BY_NAME["bfloat16"]), FLOAT16, {}),
        (np.arange(16).astype(ml_dtypes.int4), BY_NAME["uint4"], {}),
    ]
    for (array, dtype, _), got in zip(cases, convert(*cases, op="BitCast"), strict=True):
        assert (got.dtype, got.tobytes()) == (dtype.numpy, array.tobytes())
