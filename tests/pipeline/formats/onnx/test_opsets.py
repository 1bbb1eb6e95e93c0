"""Old, new and missing opsets. ONNX Runtime runs few old operators, so NumPy is their reference."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.formats.onnx.opsets import downgrade
from graphkiln.runtime.errors import ModelError
from tests.support import assert_same, build, check, normal, parse

NEWEST = onnx.defs.onnx_opset_version()
X, BIAS, MATRIX = normal(2, 3, 3, 3), normal(3), normal(3, 27)
BY_CHANNEL = BIAS[:, None, None]

pytestmark = pytest.mark.filterwarnings("error")  # As an unverified model warns.


def verified(model, folder, **keywords):
    onnx.save(model, folder / "model.onnx")
    return graphkiln.load(graphkiln.compile(folder / "model.onnx", folder / "m.kiln", **keywords))


def test_opset_6_keeps_its_own_broadcasting_beside_a_free_dimension(tmp_path):
    model = parse(
        """g (float[n,3,3,3] x) => (float[n,3,3,3] sum, float[n,3,3,3] last, bool[n,3,3,3] above,
                                    float[n,3,3,3] leaky, float[n,3] dense) {
            sum = Add <broadcast = 1, axis = 1> (x, bias)
            last = Mul <broadcast = 1> (x, bias)
            above = Greater <broadcast = 1, axis = 1> (x, bias)
            leaky = PRelu (x, bias)
            flat = Flatten (x)
            kept = Dropout <is_test = 1> (flat)
            dense = Gemm <broadcast = 1, transB = 1> (kept, matrix, bias)
        }""",
        opset=6,
        bias=BIAS,
        matrix=MATRIX,
    )
    wanted = {
        "sum": X + BY_CHANNEL,
        "last": X * BIAS,
        "above": X > BY_CHANNEL,
        "leaky": np.where(X < 0, X * BY_CHANNEL, X),
        "dense": X.reshape(2, -1) @ MATRIX.T + BIAS,
    }
    assert_same(verified(model, tmp_path, fallback=False).run({"x": X}), wanted)


def test_opset_1_is_read_even_where_the_file_names_none(tmp_path):
    model = parse(
        """g (float[2,3,3,3] x) => (int32[2,56] y, float[2,3,6,3] tall) {
            positive = Relu <consumed_inputs = [0]> (x)
            flat = Reshape <shape = [2, -1]> (positive)
            padded = Pad <paddings = [0, 1, 0, 0]> (flat)
            twice = Concat (padded, padded)
            y = Cast <to = "INT32"> (twice)
            tall = Upsample <height_scale = 2.0, width_scale = 1.0> (x)
        }"""
    )
    model.ir_version = 2
    del model.opset_import[:]
    padded = np.pad(X.clip(0).reshape(2, -1), [(0, 0), (1, 0)])
    wanted = {"y": np.tile(padded, 2).astype(np.int32), "tall": X.repeat(2, 2)}
    assert_same(verified(model, tmp_path, fallback=False).run({"x": X}), wanted)


def test_old_broadcasting_of_an_unknown_rank_is_refused():
    text = "g (float[] x) => (float[] y) { y = Add <broadcast = 1, axis = 1> (x, bias) }"
    with pytest.raises(ModelError, match=r"Add node 'y'.*ranks are not known"):
        build(parse(text, opset=6, bias=BIAS), fallback=True)


@pytest.mark.parametrize(
    "node",
    [
        "com.microsoft.Gelu (x)",
        "com.microsoft.FusedMatMul <transB = 1> (x, x)",
        "ai.onnx.ml.Binarizer (x)",
    ],
)
def test_a_domain_that_is_not_imported_has_its_newest_opset(node):
    check(parse(f"g (float[4,4] x) => (float[4,4] y) {{ y = {node} }}"))


@pytest.mark.parametrize("pins", [{}, {"dense": "framework", "y": "framework"}])
def test_the_newest_opset_is_verified_and_falls_back(tmp_path, pins):
    text = """g (float[n,27] x) => (float[n,30] y) {
        dense = Gemm <transB = 1> (x, matrix)
        y = Relu (dense)
    }"""
    x, matrix = normal(2, 27), normal(30, 27)  # Large enough to stay in the store.
    model = verified(parse(text, NEWEST, matrix=matrix), tmp_path, options={"pin": pins})
    assert_same(model.run({"x": x}), {"y": (x @ matrix.T).clip(0)})


@pytest.mark.parametrize(("op", "version", "lowered"), [("Relu", 16, 15), ("Gelu", 20, 20)])
def test_an_opset_is_lowered_only_if_it_has_the_operators(op, version, lowered):
    model = parse(f"g (float[2,3,4] x) => (float[2,3,4] y) {{ y = {op} (x) }}", version)
    downgrade(model, version - 1)
    assert model.opset_import[0].version == lowered
