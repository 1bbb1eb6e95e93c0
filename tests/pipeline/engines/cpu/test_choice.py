"""Every candidate is right, whether or not the cost model would take it."""

import onnx
import pytest

import graphkiln
from graphkiln.atc.resolve import resolve_options
from graphkiln.pipeline import stages
from graphkiln.pipeline.build.stage import Build, build
from graphkiln.pipeline.formats.sources import capture
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.request.request import Request
from graphkiln.store import open_store
from tests import support
from tests.ops_harness import model_of
from tests.support import normal


def check_each_candidate(model, kind, folder):
    """Force each candidate of the model's problem of this kind, and return the kernels of each."""
    store, feeds = open_store(), support.random_feeds(model)
    onnx.save(model, source := folder / "model.onnx")
    request = Request(capture(str(source), store).key, resolve_options().options)
    program, wanted = stages.run_until("fusion", request, store), support.reference(model, feeds)
    planned = Build(program, parse_options(request.options), store, None, None, None)
    offers, kernels = {each.problem: each.offered for each in planned.chooser.decisions}, {}

    def compiled(choices):
        entry = build(program, parse_options(request.options | {"kernel_choices": choices}), store)
        (path := folder / f"{entry.key}.kiln").write_bytes(store.get(entry.key))
        return graphkiln.load(path, threads=2)

    problem = next(key for key in offers if key.startswith(f"{kind}("))
    for choice in offers[problem]:
        with compiled({problem: choice}) as loaded:
            support.assert_same(loaded.run(feeds), wanted)
            assert (problem, choice) in [(c.problem, c.choice) for c in loaded.description.choices]
            kernels[choice] = support.kernels(loaded.description.gears[0])
    assert len(kernels) == len(offers[problem]), "Two candidates have one choice."
    return kernels


def methods(kernels):
    """Return each method's name, with the library's kernels that it called."""
    pairs = ((choice.split()[0], k) for choice, called in kernels.items() for k in called)
    return {f"{name}: {kernel}" for name, kernel in pairs if not kernel.startswith("loop")}


@pytest.mark.parametrize(
    ("weights", "attributes", "expected"),
    [
        ((12, 16, 3, 3), "pads = [1, 1, 1, 1]", {"by_tap: gemm", "winograd: winograd"}),
        ((20, 16, 1, 1), "strides = [2, 2]", {"linear: gemm", "winograd: winograd"}),
        ((16, 1, 3, 3), "group = 16", {"depthwise: depthwise"}),
    ],
)
def test_each_candidate_of_a_convolution(weights, attributes, expected, tmp_path):
    constants = {"w": normal(*weights), "b": normal(weights[0])}
    model = model_of("float[2, 16, 13, 11] x", f"y = Conv <{attributes}> (x, w, b)", **constants)
    kernels = check_each_candidate(model, "Convolution", tmp_path)
    assert methods(kernels) == {"direct: convolution", *expected}


@pytest.mark.parametrize("stride", [1, 16])
def test_no_candidate_stores_a_product_for_each_of_many_taps(stride, tmp_path):
    body = f"y = Conv <strides = [{stride}, {stride}]> (x, w)"
    model = model_of("float[1, 3, 32, 32] x", body, w=normal(8, 3, 16, 16) / 32)
    assert "by_tap" not in check_each_candidate(model, "Convolution", tmp_path)


def test_each_candidate_of_a_convolution_with_an_epilogue(tmp_path):
    body = "c = Conv <pads = [1, 1]> (x, w)\ns = Add(c, x)\ny = Relu(s)"
    model = model_of("float[1, 16, 50] x", body, w=normal(16, 16, 3))
    kernels = check_each_candidate(model, "Convolution", tmp_path)
    assert methods(kernels) == {"direct: convolution", "winograd: winograd"}


@pytest.mark.parametrize(
    ("sides", "taps", "attributes", "expected"),
    [
        ("41", [3], "strides = [2]", {"linear", "by_phase"}),
        ("40", [5], "strides = [2], pads = [3, 2]", {"by_phase"}),
        ("13, 11", [2, 3], "strides = [2, 3], dilations = [2, 1]", {"linear"}),
    ],
)
def test_each_candidate_of_a_strided_convolution(sides, taps, attributes, expected, tmp_path):
    body = f"c = Conv <{attributes}> (x, w, b)\ns = Add(c, r)\ny = Tanh(s)"
    outputs = {"41": "20", "40": "21", "13, 11": "6, 3"}[sides]
    inputs = f"float[2, 16, {sides}] x, float[2, 12, {outputs}] r"
    model = model_of(inputs, body, w=normal(12, 16, *taps) / 8, b=normal(12))
    kernels = check_each_candidate(model, "Convolution", tmp_path)
    assert {choice.split()[0] for choice in kernels} - {"direct", "winograd"} == expected


def test_wide_strided_convolutions_take_the_fast_methods_at_any_length():
    body = "a = Conv <strides = [2], pads = [1, 1]> (x, w)\ny = Conv <strides = [2]> (a, v)"
    weights = {"w": normal(256, 256, 3), "v": normal(256, 256, 2)}
    model = model_of("float[n, 256, length] x", body, **weights)
    with support.build(model) as compiled:
        assert {"by_phase", "linear"} <= {each.choice for each in compiled.description.choices}
        for n, length in (1, 400), (2, 217), (1, 3):
            feeds = support.random_feeds(model, n=n, length=length)
            support.assert_same(compiled.run(feeds), support.reference(model, feeds))


@pytest.mark.parametrize(("depth", "columns"), [(528, 272), (48, 5)])
def test_each_candidate_of_a_constant_product(depth, columns, tmp_path):
    model = model_of(f"float[1, 141, {depth}] x", "y = MatMul(x, w)", w=normal(depth, columns))
    kernels = check_each_candidate(model, "FloatLinear", tmp_path)
    assert methods(kernels) == {"gemm: gemm", "strassen: gemm"}


def test_each_candidate_of_a_chain(tmp_path):
    body = "a = Conv(x, w)\nb = Conv(a, v)\ns = Add(a, b)\n"
    body += "y = Conv <group = 64, pads = [1, 1, 1, 1]> (s, d)"
    weights = {"w": normal(64, 8, 1, 1), "v": normal(64, 64, 1, 1), "d": normal(64, 1, 3, 3)}
    model = model_of("float[1, 8, 64, 67] x", body, **weights)
    kernels = check_each_candidate(model, "Chain", tmp_path)
    assert methods(kernels) == {"chain: chain", "apart: convolution", "apart: depthwise"}


def test_each_candidate_of_attention(tmp_path):
    body = "s = MatMul(q, k)\np = Softmax(s)\ny = MatMul(p, v)"
    model = model_of("float[2, 270, 8] q, float[2, 8, 200] k, float[2, 200, 8] v", body)
    kernels = check_each_candidate(model, "Attention", tmp_path)
    assert len(kernels) == 4
    assert methods(kernels) == {"attention: attention"}


def test_each_candidate_of_a_matrix_product(tmp_path):
    model = model_of("float[3, 9, 40] x", "y = MatMul(x, w)", w=normal(40, 1))
    kernels = check_each_candidate(model, "MatrixProduct", tmp_path)
    assert sorted(kernels) == ["linear", "matmul", "matmul stacked=1"]
    assert methods(kernels) == {"linear: gemm", "matmul: matmul"}


def test_a_key_tells_sizes_apart_and_ignores_names_and_values():
    def keys(batch, depth, seed):
        w = normal(depth, 16, seed=seed)
        with support.build(model_of(f"float[{batch}, {depth}] x", "y = MatMul(x, w)", w=w)) as m:
            return [choice.problem for choice in m.description.choices]

    assert keys("n", 32, 0) == keys("rows", 32, 1) != keys("n", 48, 0)
