import os
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import parser

from graphkiln.runtime import load
from graphkiln.runtime.description import FrameworkFunction, FreeDimension, Port
from graphkiln.runtime.errors import InputError, ModelError
from tests.runtime.handmade import gear, write

X, Y = Port("x", "float32", ("n",)), Port("y", "int8", ("m",))
TO_INT8 = "g (float[n] x) => (int8[m] y) { y = Cast<to=3>(x) }"


def load_function(folder, text, inputs=(X,), outputs=(Y,), passed=(), **extra):
    graph = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    graph = graph.SerializeToString()
    function = FrameworkFunction("onnxruntime", 0, len(graph), inputs, outputs, ("f",), **extra)
    call = gear("call", [*inputs, *passed], [*outputs, *passed], [FreeDimension("n")])
    return load(write(folder / "m.kiln", call, functions=[function], graphs=graph), threads=2)


def test_a_function_gives_a_result_whose_size_depends_on_the_data(tmp_path):
    text = """g (float[n] x) => (int8[m] y) {
        keep = Cast<to=9>(x)
        kept = Compress(x, keep)
        y = Cast<to=3>(kept)
    }"""
    with load_function(tmp_path, text) as model:
        for x, y in [([1, 0, 3], [1, 3]), ([0], []), ([], [])]:
            assert model.run({"x": np.array(x, np.float32)})["y"].tolist() == y


def test_opaque_values_pass_by_name(tmp_path):
    text = """g (float[n] x, string[k] words) => (int8[m] y, string[k] twice) {
        y = Cast<to=3>(x)
        twice = StringConcat(words, words)
    }"""
    words, twice = (Port(name, "string", ("k",), opaque=True) for name in ("words", "twice"))
    parts = Port("parts", "seq(tensor(float))", None, opaque=True)
    maybe = Port("maybe", "optional(tensor(float))", None, opaque=True)
    given = {"x": [1.0], "words": ["é", b"b"], "parts": [np.ones(2, np.float32)]}
    with load_function(tmp_path, text, (X, words), (Y, twice), (parts, maybe)) as model:
        outputs = model.run(given)
        with pytest.raises(InputError, match="must hold strings"):
            model.run(given | {"words": [1]})
    assert list(outputs) == ["y", "twice", "parts", "maybe"]
    assert outputs["twice"].tolist() == ["éé", "bb"]
    assert_array_equal(outputs["parts"], given["parts"])
    assert outputs["parts"][0] is not given["parts"][0]
    assert outputs["maybe"] is None


@pytest.mark.parametrize(
    ("dtype", "onnx_name", "number"),
    [
        ("float8_e4m3fn", "float8e4m3fn", 17),
        ("float8_e5m2", "float8e5m2", 19),
        ("int4", "int4", 22),
    ],
)
def test_types_that_numpy_lacks_go_both_ways(tmp_path, dtype, onnx_name, number):
    values = np.array([1, -2, 3, -8, 6], np.float32)
    narrow = values.astype(getattr(ml_dtypes, dtype))
    text = f"g (float[n] x) => ({onnx_name}[m] y) {{ y = Cast<to={number}>(x) }}"
    with load_function(tmp_path, text, outputs=(Port("y", dtype, ("m",)),)) as model:
        assert_array_equal(model.run({"x": values})["y"], narrow, strict=True)
    text = f"g ({onnx_name}[n] x) => (int8[m] y) {{ f = Cast<to=1>(x) y = Cast<to=3>(f) }}"
    with load_function(tmp_path, text, inputs=(Port("x", dtype, ("n",)),)) as model:
        assert_array_equal(model.run({"x": narrow})["y"], values)


def test_a_frameworks_failure_names_the_node(tmp_path):
    text = """g (float[n] x) => (int8[m] y) <int64[1] two = {2}> {
        pair = Reshape(x, two)
        y = Cast<to=3>(pair)
    }"""
    with load_function(tmp_path, text) as model:
        with pytest.raises(InputError, match="onnxruntime failed on node 'f'"):
            model.run({"x": [1.0]})
        assert model.run({"x": [1.0, 2.0]})["y"].tolist() == [1, 2]


def test_a_result_that_breaks_its_declaration_never_reaches_native_code(tmp_path):
    model = load_function(tmp_path, TO_INT8, outputs=(Port("y", "int8", (4,)),))
    with pytest.raises(ModelError, match=r"is int8 \[1\], but was compiled as int8 \[4\]"):
        model.run({"x": [1.0]})


def test_what_a_function_needs_is_checked_at_load(tmp_path, monkeypatch):
    with pytest.raises(ModelError, match="custom-op library"):
        load_function(tmp_path, TO_INT8, libraries=(str(tmp_path / "gone.so"),))
    monkeypatch.delitem(sys.modules, "graphkiln.runtime.frameworks.onnx_runtime")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModelError, match="pip install onnxruntime"):
        load_function(tmp_path, TO_INT8)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_calls_functions_and_closes_the_model(tmp_path):
    x = {"x": np.ones(1_000_000, np.float32)}
    with load_function(tmp_path, TO_INT8) as model:
        model.run(x)
        if (child := os.fork()) == 0:
            right = (model.run(x)["y"] == 1).all()
            model.close()
            os._exit(not right)
        assert os.waitpid(child, 0)[1] == 0
