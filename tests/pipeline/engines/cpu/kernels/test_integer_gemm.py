import itertools

import numpy as np
import pytest

from graphkiln.pipeline.engines.cpu.kernels.integer_gemm.call import codes_fields
from graphkiln.pipeline.engines.cpu.kernels.integer_gemm.packing import pack_integer_weights
from graphkiln.pipeline.engines.cpu.kernels.integers.packing import Steps
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.pipeline.ops.epilogues import Codes
from tests.amx_harness import TILE_MODEL, model_variable, needs_x86
from tests.contrib_harness import codes
from tests.kernel_harness import NARROW, SIXTEEN_LANES, TARGET, build, guarded
from tests.matmul_harness import assert_close, call, normal

INPUTS = {"float32": 0, "uint8": 1, "int8": 2}

WITHOUT_VNNI = {"avx512_vnni": 0}


def multiply(a, b, zero_points, scales=None, target=TARGET, traits=None, **fields):
    packed = pack_integer_weights(b, zero_points, scales, target)
    fields |= {name: guarded(array) for name, array in packed.items()}
    fields |= {"depth": len(b), "columns": b.shape[1]}
    dtype = np.uint8 if "codes" in fields else np.int32 if scales is None else np.float32
    c = guarded(np.full((len(a), b.shape[1]), 7, dtype))
    fields |= {"rows": len(a), "a": guarded(a), "input": INPUTS[a.dtype.name]}
    fields |= {"c": c, "c_stride": c.shape[1]}
    call("integer_gemm", fields, threads=2, target=target, traits=traits)
    return c


@pytest.mark.parametrize(
    "cpu",
    [{}, {"target": NARROW}, {"target": SIXTEEN_LANES, "traits": WITHOUT_VNNI}],
    ids=["host", "narrow", "sixteen-lanes"],
)
def test_sums_are_exact_for_any_shape_sign_and_zero_point(cpu):
    random = np.random.default_rng(0)

    def any_bytes(dtype, *shape):
        return random.integers(0, 256, shape, np.uint8).view(dtype)

    for _ in range(80):
        rows, columns = map(int, random.choice([0, 1, 4, 7, 17, 170], 2))
        depth = int(random.choice([0, 1, 2, 3, 30, 64, 1027]))
        a_type, b_type = random.choice(["uint8", "int8"], 2)
        a, b = any_bytes(a_type, rows, depth), any_bytes(b_type, depth, columns)
        a_zero, b_zeros = any_bytes(a_type, 1), any_bytes(b_type, columns)
        if random.random() < 0.7:  # Narrower weights take the other kinds of step.
            b, b_zeros = b >> int(random.integers(1, 4)), b_zeros >> 3
        c = multiply(a, b, b_zeros, a_zero_point=a_zero, **cpu)
        np.testing.assert_array_equal(c, (a.astype(float) - a_zero) @ (b.astype(float) - b_zeros))


@needs_x86
@pytest.mark.parametrize(("rows", "depth", "zero"), [(16, 64, 0), (49, 200, 0), (150, 67, -100)])
def test_tiles_are_exact_at_their_edges_and_with_repeated_steps(rows, depth, zero):
    a, b = codes(np.uint8, rows, depth), codes(np.int8, depth, 40)
    products = model_variable(build("integer_gemm", target=TILE_MODEL), "products")
    before = products.value
    c = multiply(a, b, np.int8([zero]), target=TILE_MODEL)
    np.testing.assert_array_equal(c, a @ (b.astype(float) - zero))
    assert products.value > before


def test_the_largest_products_do_not_saturate():
    a, b = np.full((3, 512), 255, np.uint8), np.full((512, 20), -128, np.int8)
    assert (multiply(a, b, np.int8([127])) == 512 * 255 * -255).all()


@pytest.mark.parametrize(
    ("target", "spread", "kind"),
    [
        (NARROW, 5, Steps.DOUBLE),
        (NARROW, 30, Steps.BYTE),
        (NARROW, 60, Steps.WORD),
        (SIXTEEN_LANES, 5, Steps.DOUBLE),
        (SIXTEEN_LANES, 60, Steps.FULL),
    ],
)
@pytest.mark.parametrize("traits", [None, WITHOUT_VNNI], ids=["host", "without-vnni"])
def test_each_kind_of_step_is_exact_on_the_worst_input(target, spread, kind, traits):
    b = (normal(1024, 32) * spread).astype(np.int8)
    b[8:16, 3], b[100:102, 20] = 127, -128
    assert set(pack_integer_weights(b, np.int8([0]), None, target)["b.step_kinds"]) == {kind}
    a = np.where(np.concatenate([b.T > 0, b.T < 0]), 255, 0).astype(np.uint8)
    c = multiply(a, b, np.int8([0]), target=target, traits=traits)
    np.testing.assert_array_equal(c, a.astype(float) @ b)


@needs_x86
@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3"])
@pytest.mark.parametrize(("spread", "kind"), [(14, Steps.SAFE), (55, Steps.FULL)])
def test_sums_in_16_bits_are_exact_on_rows_that_reach_their_bounds(name, spread, kind):
    """A row in proportion to a column makes Cauchy and Schwarz's bound an equality."""
    random, target = np.random.default_rng(spread), TARGETS[name]
    for zero, is_one_sided in itertools.product([0, 0, 9, 72, 128, 200, 255], [False, True]):
        rows, depth, columns = map(int, random.integers([1, 200, 48], [140, 400, 70]))
        b = np.tile(random.normal(0, spread, (depth, 1)), columns).clip(-128, 127).astype(np.int8)
        b[:, 1::2], b[40:42, 5] = ~b[:, 1::2], 127
        assert set(pack_integer_weights(b, np.int8([0]), None, target)["b.step_kinds"]) == {kind}
        shape = np.maximum(b[:, 0], 0) if is_one_sided else b[:, 0]
        sizes = random.choice([-1, 1], (rows, 1)) * np.geomspace(1, 150, rows)[:, None] / spread
        a = (zero + sizes * shape).clip(0, 255).astype(np.uint8)
        a[random.integers(rows, size=9), random.integers(depth, size=9)] = [0, 255, 255] * 3
        c = multiply(a, b, np.int8([0]), target=target, a_zero_point=np.uint8([zero]))
        np.testing.assert_array_equal(c, (a.astype(float) - zero) @ b)


@pytest.mark.parametrize("target", [TARGET, SIXTEEN_LANES], ids=["host", "sixteen-lanes"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_codes_round_ties_to_even_and_saturate(dtype, target):
    a, limits = (normal(23, 8) * 9).astype(np.int8), np.iinfo(dtype)
    for columns in range(1, 35):
        b = (normal(8, columns) * 9).astype(np.int8)
        bias = guarded(np.arange(columns, dtype=np.float32) / 2)
        fields = codes_fields(Codes.of(dtype is np.int8, zero_point=7))
        ending = {"epilogue": {"bias": bias}, "codes": fields}
        c = multiply(a, b, np.int8([0]), np.float32([0.5]), target, **ending)
        wanted = np.rint(a.astype(float) @ b / 2 + bias) + 7
        np.testing.assert_array_equal(c.view(dtype), wanted.clip(limits.min, limits.max))


@pytest.mark.parametrize(("offset", "spread"), [(0, 30), (10, 30), (-10, 60)])
def test_dynamic_quantization_follows_the_onnx_definition(offset, spread):
    a, scales, bias = normal(70, 301) + offset, normal(37), guarded(normal(37))
    b = (normal(301, 37) * spread).astype(np.int8)
    least, greatest = a.min(initial=0), a.max(initial=0)
    scale = (greatest - least) / np.float32(255)
    zero = np.rint(-least / scale)
    quantized = np.clip(np.rint(a / scale) + zero, 0, 255).astype(float)
    c = multiply(a, b, np.int8([0]), scales, epilogue={"bias": bias})
    assert_close(c, (quantized - zero) @ b * scale * scales + bias, 1e-6)
