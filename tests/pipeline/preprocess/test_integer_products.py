import numpy as np
import pytest

import graphkiln
from graphkiln.pipeline.preprocess.ranges import Range
from tests.support import assert_same, build, kernels, normal, parse, reference, running

DEPTH = 150  # One mixed block, and a rest that fills no whole vector.
SIZES = np.exp2(normal(DEPTH, seed=1) * 3).astype("f")
MEANS = normal(DEPTH, seed=2) * 3
ENTRY = Range(-16, 16, 1 / SIZES, MEANS).entry()


def rows(*shape):
    """Channels of very different sizes, each far from zero."""
    return (normal(*shape, DEPTH) + MEANS) * SIZES


def weights(columns, seed=0):
    return normal(DEPTH, columns, seed=seed) / SIZES[:, None] / 12


def calibrated(model, *names, **options):
    ranges = dict.fromkeys(names, ENTRY)
    return build(model, precision="int8", options={"activation_ranges": ranges, **options})


def test_products_that_share_an_input_merge_and_match_the_floats_and_the_unfused_nodes():
    text = f"""g (float[n,7,{DEPTH}] x) => (float[n,7,40] y) {{
        q = MatMul(x, wq)  biased = Add(b, q)  k = MatMul(x, wk)  y = Max(biased, k)
    }}"""
    model, feeds = parse(text, wq=weights(40), wk=weights(40, 1), b=normal(40)), {"x": rows(3, 7)}
    fused = calibrated(model, "q", "k")
    assert kernels(fused.description.gears[0]).count("integer_gemm") == 1
    assert_same(fused.run(feeds), reference(model, feeds), 0.01)
    loops = calibrated(model, "q", "k", fusions={"all": False})
    assert "integer_gemm" not in kernels(loops.description.gears[0])
    assert_same(fused.run(feeds), loops.run(feeds), 1e-3)  # A tie may round the other way.


GEMM = f"g (float[n,{DEPTH}] x) => (float[n,33] y) {{ p = Gemm<transB=1>(x, w, b)  y = Relu(p) }}"


@pytest.mark.parametrize("fused", [True, False])
def test_a_row_with_nan_or_infinity_gives_nan_and_no_row_affects_another(fused):
    model = calibrated(parse(GEMM, w=weights(33).T, b=normal(33)), "p", fusions={"all": fused})
    x = rows(8)
    clean = model.run({"x": x})["y"]
    x[0, 0], x[1, -1], x[2, 5], x[3, -2] = np.nan, np.nan, -np.inf, np.inf
    x[4] *= 1e6
    y = model.run({"x": x})["y"]
    assert np.isnan(y[:4]).all()
    assert np.isfinite(y[4]).all()
    np.testing.assert_array_equal(y[5:], clean[5:])


@pytest.mark.parametrize("target", ["graviton2", "graviton3"])
def test_arm_rounds_rows_as_the_unfused_nodes_do(target):
    model, x = parse(GEMM, w=weights(33).T, b=normal(33)), rows(15)
    x[0, 0], x[1, -1], x[2] = np.nan, np.inf, MEANS * SIZES
    wanted = calibrated(model, "p", fusions={"all": False}).run({"x": x})
    settings = {"precision": "int8", "options": {"activation_ranges": {"p": ENTRY}}}
    with running(model, target, **settings) as compiled:
        assert "integer_gemm" in kernels(compiled.description.gears[0])
        assert_same(compiled.run({"x": x}), wanted, 1e-3)


def test_reduce_range_rounds_weights_twice_as_coarsely():
    model, feeds = parse(GEMM, w=weights(33).T, b=normal(33)), {"x": rows(200)}
    wanted = reference(model, feeds)["y"]
    usual, reduced = (
        np.std(calibrated(model, "p", reduce_range=on).run(feeds)["y"] - wanted)
        for on in (False, True)
    )
    assert 1.3 * usual < reduced < 2 * usual


def test_a_range_with_nothing_about_channels_is_one_scale_for_the_whole_input():
    w, x = np.rint(normal(DEPTH, 33) * 20), normal(9, DEPTH) * 100
    w[0] = 127
    options = {"activation_ranges": {"p": [-128, 127]}}
    model = build(parse(GEMM, w=w.T, b=np.ones(33, "f")), precision="int8", options=options)
    wanted = (np.rint(x).clip(-128, 127) @ w + 1).clip(0)
    np.testing.assert_array_equal(model.run({"x": x})["y"], wanted)


@pytest.mark.parametrize("text", ["AAAA", "not base64", "é"])
def test_a_range_for_other_channels_is_refused(text):
    model = parse(GEMM, w=weights(33).T, b=normal(33))
    with pytest.raises(graphkiln.GraphKilnError, match=f"'p' does not describe its {DEPTH} chan"):
        build(model, precision="int8", options={"activation_ranges": {"p": [-1, 1, text]}})
