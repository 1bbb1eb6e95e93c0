import json

import numpy as np
import pytest

import graphkiln
from graphkiln.pipeline.preprocess.ranges import Range
from tests.support import build, kernels, normal, parse, reference

CALIBRATED = {"precision": "int8", "options": {"calibrate": True}}
PRODUCT = "g (float[n,256] x) => (float[n,32] y) { y = MatMul(x, w) }"


def ranges_of(model):
    return json.loads(model.description.options)["activation_ranges"]


def error(compiled, model, x):
    """Relative to how much the results vary."""
    wanted = reference(model, {"x": x})["y"]
    return np.sqrt(np.mean((compiled.run({"x": x})["y"] - wanted) ** 2) / wanted.var(axis=0).mean())


def with_one_range(model, x):
    options = {"activation_ranges": {"y": [float(x.min()), float(x.max())]}}
    return build(model, precision="int8", options=options)


def test_a_product_stays_accurate_beside_outlying_channels_and_replays_without_data():
    x, w = normal(200, 256), normal(256, 32)
    x[:, 3] += 300
    x[:, 7] *= 100
    w[7] /= 100
    model = parse(PRODUCT, w=w)
    compiled = build(model, data={"x": x[:100]}, **CALIBRATED)
    assert error(compiled, model, x[100:]) < 0.015
    assert error(with_one_range(model, x), model, x[100:]) > 0.2
    options = {"activation_ranges": ranges_of(compiled)}
    replayed = build(model, precision="int8", options=options)
    np.testing.assert_array_equal(replayed.run({"x": x})["y"], compiled.run({"x": x})["y"])


def test_a_depthwise_convolution_keeps_its_small_channels():
    text = "g (float[4,16,8,8] x) => (float[4,16,6,6] y) { y = Conv<group=16>(x, w) }"
    sizes = np.where(np.arange(16) % 8, 1, 30).astype("f").reshape(16, 1, 1)
    model, x = parse(text, w=normal(16, 1, 3, 3) / sizes[:, None]), normal(36, 16, 8, 8) * sizes
    compiled = build(model, data={"x": x[4:]}, **CALIBRATED)
    assert "integer_depthwise" in kernels(compiled.description.gears[0])
    assert error(compiled, model, x[:4]) < error(with_one_range(model, x), model, x[:4]) / 4


def test_every_finite_sample_counts_and_a_node_that_sees_only_zeros_gets_no_range():
    text = """g (float[4,256] x) => (float[4,32] y) {
        p = MatMul(x, w)  none = Relu(x)  q = MatMul(none, w)  y = Add(p, q)
    }"""
    x = np.full((40, 256), -1, "f")
    x[-1], x[0] = -40, np.nan
    model = parse(text, w=np.sign(normal(256, 32)))  # All channels are alike, so no factor shows.
    ranges = ranges_of(build(model, data={"x": x}, **CALIBRATED))
    assert list(ranges) == ["p"]
    known = Range.read(tuple(ranges["p"]), 256, "p")
    np.testing.assert_allclose([known.low, known.high], [-40, 0], rtol=0.1)
    np.testing.assert_allclose(known.means, -78 / 40, rtol=0.05)


def test_data_of_zeros_is_refused():
    with pytest.raises(graphkiln.GraphKilnError, match="other than zero"):
        build(parse(PRODUCT, w=normal(256, 32)), data={"x": np.zeros((4, 256), "f")}, **CALIBRATED)
