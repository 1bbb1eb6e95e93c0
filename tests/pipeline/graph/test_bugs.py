"""A crash in the compiler is reported as one. It never falls back, nor blames the model."""

import pytest

from graphkiln.pipeline.formats.onnx import fallback as onnxruntime
from graphkiln.pipeline.graph.bugs import CompilerBug
from graphkiln.pipeline.ops import shapes
from graphkiln.runtime.errors import ModelError
from tests.support import build, parse

FLATTEN = "[squash] {} = Flatten <axis = 0> (x)"
BRANCH = f"""y = If (flag) <
    then_branch = a () => (float[?,?] t) {{ {FLATTEN.format("t")} }},
    else_branch = b () => (float[?,?] e) {{ e = Neg (x) }}>"""


def model_of(body):
    text = f"g (float[2,3] x, bool flag) => (float[?,?] y) {{ {body} }}"
    return parse(text, domains=["com.microsoft"])


def crash(kind):
    def function(*arguments, **keywords):
        raise kind("oops")

    return function


@pytest.mark.parametrize("kind", [TypeError, KeyError, ZeroDivisionError, AssertionError])
@pytest.mark.parametrize("body", [FLATTEN.format("y"), BRANCH], ids=["main", "subgraph"])
def test_a_lowering_that_crashes_does_not_fall_back(monkeypatch, body, kind):
    monkeypatch.setattr(shapes.ir, "normal_axis", crash(kind))
    with pytest.raises(CompilerBug, match=f"Flatten node 'squash'.*{kind.__name__}") as error:
        build(model_of(body), fallback=True)
    assert "report" in error.value.hint


def test_a_crash_in_writing_a_node_out_is_not_the_frameworks_refusal(monkeypatch):
    monkeypatch.setattr(onnxruntime, "export_model", crash(ValueError))
    with pytest.raises(CompilerBug, match="'squash'"):
        build(
            model_of(FLATTEN.format("y")), fallback=True, options={"pin": {"squash": "framework"}}
        )


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ('Softmax <axis = "last"> (x)', "ONNX says: Mismatched attribute type"),
        ("Multinomial (total)", "ONNX says: Input tensor must have rank 2"),
        ("com.microsoft.FusedMatMul (x)", "ONNX Runtime says: .*input size 1"),
    ],
)
def test_a_malformed_node_is_the_models_fault(node, reason):
    with pytest.raises(ModelError, match=f"node 'y' cannot run: {reason}"):
        build(model_of(f"total = ReduceSum <keepdims = 0> (x)  y = {node}"))
