"""The bfloat16 convolution gives the exact sums of its rounded operands, whatever the shapes."""

import copy

import numpy as np
import pytest

from graphkiln.pipeline.engines.cpu.kernels.bf16.gates import tabulate
from graphkiln.pipeline.engines.cpu.kernels.bf16.packing import pack_filters
from graphkiln.pipeline.engines.cpu.kernels.bf16.winograd import pack_transformed
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import epilogue_fields
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from tests.amx_harness import model_variable
from tests.bf16_harness import UNITS, assert_rounds_to, each_unit, needs_bf16, rounded, stored
from tests.convolution_harness import Axis, Problem
from tests.kernel_harness import TARGET, build, guarded
from tests.matmul_harness import activate, call

pytestmark = needs_bf16

EPILOGUES = [
    Epilogue(),
    Epilogue(Activation.RELU),
    Epilogue(Activation.CLIP, -0.5, 0.25),
    Epilogue(Activation.TANH),
    Epilogue(Activation.RELU, residual_is_late=True),
]


def spread(array, narrow, gap):
    """Return a guarded copy with NaN between its pixels, and all of that memory."""
    wide = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, gap)], constant_values=np.nan)
    wide = stored(wide, narrow)
    memory = guarded(wide.reshape(-1)[: max(0, wide.size - gap)])
    return np.ndarray(array.shape, wide.dtype, memory, strides=wide.strides), memory


def window_of(p):
    pitch, window = p.input.shape[-1] + p.gap, {"images": p.images}
    for name, a in zip(("width", "height", "depth"), reversed(p.axes), strict=True):
        window[name] = (a.inputs, a.outputs, pitch, a.taps, a.stride, a.dilation, a.before)
        pitch *= a.inputs
    return window | {"image_pitch": pitch}


def run(kernel, p, narrow=(False, False, False), scales=None, band_kilobytes=384, **options):
    """`narrow` is for the input, the residual and the result."""
    stride = p.shape[-1] + p.gap
    y, memory = spread(np.zeros(p.shape), narrow[2], p.gap)
    gaps = np.isnan(memory)
    epilogue = epilogue_fields(p.epilogue, "") | {"bias": guarded(p.bias) if p.has_bias else None}
    if p.has_residual:
        epilogue |= {"residual": spread(p.residual, narrow[1], p.gap)[0], "residual_stride": stride}
    output = {"data": y, "stride": stride, "scales": scales, "epilogue": epilogue}
    output |= {"residual_is_narrow": narrow[1], "is_narrow": narrow[2]}
    weights = p.weights.reshape(p.groups, p.filters, *p.weights.shape[1:])
    winograd = kernel == "bf16_winograd"
    pack, weights = (pack_transformed, weights[:, :, :, 0]) if winograd else (pack_filters, weights)
    weights = pack(weights, TARGET)
    fields = {"input": spread(p.input, narrow[0], p.gap)[0], "input_is_narrow": narrow[0]}
    fields |= {"window": window_of(p), "weights": guarded(weights), "output": output}
    fields |= {"groups": p.groups, "channels": p.channels, "filters": p.filters}
    call(kernel, fields | {"band_kilobytes": band_kilobytes}, **options)
    assert np.isnan(memory[gaps]).all(), "It wrote between the pixels."
    return y


def convolve(p, narrow=(False, False, False), scales=None, *blocking, **options):
    y = run("bf16_gemm", p, narrow, scales, *blocking, **options)
    model = copy.copy(p)
    model.input, model.weights = rounded(p.input), rounded(p.weights).astype(float)
    model.weights *= 1 if scales is None else scales.reshape(-1, 1, 1, 1, 1)
    model.residual = rounded(p.residual) if p.has_residual and narrow[1] else p.residual
    with np.errstate(invalid="ignore"):
        assert_rounds_to(y, model.expected())
    return y.astype(np.float32)


def random_problem(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    def axis(longest):
        plain = Axis(int(random.integers(1, longest)))
        spacing = pick(1, 2, 3, 5), pick(1, 1, 2, 3), pick(1, 1, 2), pick(0, 1, 4), pick(0, 1, 2)
        return pick(plain, Axis(plain.inputs, *spacing))

    rank = pick(1, 1, 2, 2, 3)
    axes = [axis((200, 16, 7)[rank - 1]) for _ in range(rank)]
    sizes = pick(1, 3, 16, 33, 64), pick(1, 7, 16, 40, 64, 83), pick(1, 1, 2), pick(1, 2)
    return Problem(axes, *sizes, pick(*EPILOGUES), pick(False, True), pick(False, True), pick(0, 5))


@each_unit
def test_any_window_and_types_are_right_and_do_not_depend_on_the_blocking(target):
    random = np.random.default_rng(0)
    for _ in range(80):
        p, narrow = random_problem(random), tuple(map(bool, random.integers(2, size=3)))
        scales = guarded(random.uniform(0.5, 2, p.shape[-1]).astype(np.float32))
        given = p, narrow, scales if random.integers(2) else None
        first = convolve(*given, target=target)
        np.testing.assert_array_equal(first, convolve(*given, 8, target=target, threads=3))


@each_unit
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 700, 1100), (70, 330, 600), (300, 34, 70)]
)
def test_large_weights_and_many_rows(target, rows, depth, columns):
    p = Problem([Axis(rows)], depth, columns, has_bias=True)
    first = convolve(p, target=target)
    np.testing.assert_array_equal(
        first, convolve(p, (True, False, False), target=target, threads=2)
    )


@each_unit
@pytest.mark.parametrize("narrow", [False, True])
def test_nan_and_infinity_reach_their_own_windows_only(target, narrow):
    p = Problem([Axis(9, 3, before=1, after=1)] * 2, channels=5, filters=20)
    p.input[0, 0, 2, 2, 4], p.input[0, 0, 7, 7, 0] = np.inf, 0
    p.input[0, 0, 7, 7, :1].view(np.uint32)[:] = 0x7F800001  # Cutting it off would give infinity.
    y = convolve(p, (narrow,) * 3, target=target)
    assert (np.isinf(y).sum(), np.isnan(y).sum()) == (9 * 20, 9 * 20)


def random_winograd_problem(random):
    axes = [
        Axis(int(random.integers(1, n)), 3, 1, 1, *random.integers(3, size=2)) for n in (12, 80)
    ]
    sizes = (int(random.choice(sizes)) for sizes in ([1, 20, 32, 70], [3, 32, 90], [1], [1, 2]))
    extras = (bool(random.integers(2)) for _ in range(2))
    return Problem(axes, *sizes, EPILOGUES[random.integers(len(EPILOGUES))], *extras, gap=3)


@each_unit
def test_winograd_is_exact_on_numbers_that_its_transforms_do_not_round(target):
    random = np.random.default_rng(0)
    for _ in range(25):
        p, narrow = random_winograd_problem(random), tuple(map(bool, random.integers(2, size=3)))
        p.input, p.weights = (p.input * 4).round() / 4, (p.weights * 16).round() / 16
        p.residual = rounded(p.residual) if p.has_residual else None
        for threads in (1, 3):
            y = run("bf16_winograd", p, narrow, target=target, threads=threads)
            assert_rounds_to(y, p.expected())


@each_unit
def test_winograd_errs_little_more_than_plain_sums_and_keeps_windows_apart(target):
    p = Problem([Axis(15, 3, before=1, after=1)] * 2, channels=40, filters=24)
    exact, y = p.expected(), run("bf16_winograd", p, target=target)
    assert np.std(y - exact) < 2 * np.std(convolve(p, target=target) - exact)
    np.testing.assert_array_equal(y, run("bf16_winograd", p, target=target, threads=3))
    p.input[0, 0, 4, 7, 0], y[0, 0, 3:6, 6:9] = np.nan, np.nan
    np.testing.assert_array_equal(y, run("bf16_winograd", p, target=target))


@pytest.mark.skipif("avx512f" not in TARGET.cpu_features, reason="needs its table look-up")
@pytest.mark.parametrize(
    "epilogue",
    [Epilogue(Activation.GELU), Epilogue(Activation.GELU_TANH), Epilogue(Activation.SILU, 1.702)],
)
def test_a_gated_activation_errs_far_less_than_rounding_its_input_would(epilogue):
    x = np.float32([*np.linspace(-20, 20, 40001), 1e-20, -1e30, 1e30, np.nan, np.inf, -np.inf])
    y, zeros = guarded(np.zeros_like(x)), np.zeros((len(x) + 16, 32), np.uint16)
    one_pixel = Problem([Axis()], 1, 1)
    output = {"data": y, "gate": tabulate(epilogue)}
    output["epilogue"] = epilogue_fields(epilogue, "") | {"bias": x}
    fields = {"input": one_pixel.input, "window": window_of(one_pixel), "weights": zeros}
    call("bf16_gemm", fields | {"groups": 1, "channels": 1, "filters": len(x), "output": output})
    with np.errstate(over="ignore"):
        wanted = activate(x[:-3].astype(float), epilogue.activation, epilogue.alpha)
    assert (abs(y[:-3] - wanted) <= 1.5e-4 * abs(x[:-3])).all()
    np.testing.assert_array_equal(y[-5:], np.float32([0, 1e30, np.nan, np.inf, 0]))


@pytest.mark.skipif(not TARGET.may_have("amx_bf16"), reason="models an x86 unit")
def test_tiles_take_all_but_a_few_rows():
    target = UNITS["tile model"]
    products = model_variable(build("bf16_gemm", target=target), "products")
    convolve(Problem([Axis(32)], 64, 32), target=target)  # The first use tests the unit.
    for rows, expected in [(2, 0), (32, 8)]:
        products.value = 0
        convolve(Problem([Axis(rows)], 64, 32), target=target)
        assert products.value == expected
