"""GraphEngine's operators, as its single-operator files spell them."""

import json

import numpy as np
import onnxruntime
import pytest

from graphkiln.atc.keys.settings import Refusal
from graphkiln.atc.single_op.file import read_single_ops
from tests.support import normal

A, B, IMAGE = normal(3, 4), normal(4, 2), normal(1, 3, 3, 2)
_KINDS = {bool: "bool", int: "int", list: "list_int"}


class Const(list):
    """An input of int32 that the file gives."""


def tensor(array, layout="ND", **more):
    if isinstance(array, Const):
        return tensor(np.int32(array), is_const=True, const_value=array)
    return {"format": layout, "type": array.dtype.name, "shape": array.shape, **more}


def element(op, inputs, outputs, **attributes):
    attr = [{"name": k, "type": _KINDS[type(v)], "value": v} for k, v in attributes.items()]
    return {"op": op, "input_desc": inputs, "output_desc": outputs, "attr": attr}


@pytest.fixture
def read(tmp_path):
    def read(*elements):
        (tmp_path / "ops.json").write_text(json.dumps(elements))
        return read_single_ops(tmp_path / "ops.json")

    return read


def run(ops, *inputs):
    ((model, _),) = ops.models.values()
    feeds = {f"input{n}": x for n, x in enumerate(inputs) if not isinstance(x, Const)}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "outputs"),
    [
        ("Cast", [A], {"truncate": False, "dst_type": 1}, [A.astype("float16")]),
        ("Cast", [A * 9], {"truncate": True}, [(A * 9).astype("int32")]),
        ("MatMulV2", [A, B, B[0]], {"offset_x": 0, "_private": 1}, [A @ B + B[0]]),
        ("MatMul", [np.int8([[100, 100]])] * 2, {"transpose_x2": True}, [np.int32([[20000]])]),
        ("BatchMatMulV2", [A.T[None], B[None]], {"adj_x1": True, "offset_x": 0}, [(A @ B)[None]]),
        ("AddN", [A, A, A], {"N": 3}, [3 * A]),
        ("ArgMaxV2", [A, Const([0])], {}, [A.argmax(0).astype("int32")]),
        ("ArgMaxV2", [A[0], Const([0])], {}, [A[0].argmax(keepdims=True)]),
        ("ArgMin", [A, Const([-1])], {}, [A.argmin(1)]),
        ("ArgMin", [A], {"axis": 1}, [A.argmin(1, keepdims=True)]),
        ("ReduceSum", [A, Const([1])], {"keep_dims": False}, [A.sum(1)]),
        ("ReduceMeanD", [A], {"axes": [0], "keep_dims": True}, [A.mean(0, keepdims=True)]),
        ("Slice", [A, Const([1, 1]), Const([-1, 2])], {}, [A[1:, 1:3]]),
        ("Slice", [A, Const([1]), Const([2]), Const([1])], {}, [A[:, 1:2]]),
        ("GatherV2", [A, np.int32([3, 0]), Const([1])], {}, [A[:, [3, 0]]]),
        ("Transpose", [A, Const([1, 0])], {}, [A.T]),
        ("Where", [A > 0], {}, [np.argwhere(A > 0)]),
        ("Select", [A > 0, A, -A], {}, [abs(A)]),
        ("Rsqrt", [A * A], {}, [1 / abs(A)]),
        (
            "TopK",
            [A[0], Const([2])],
            {"sorted": True},
            [np.sort(A[0])[:1:-1], A[0].argsort()[:1:-1].astype("int32")],
        ),
    ],
)
def test_an_operator_means_what_it_does_in_graphengine(read, op, inputs, attributes, outputs):
    ops = read(element(op, [*map(tensor, inputs)], [*map(tensor, outputs)], **attributes))
    for got, wanted in zip(run(ops, *inputs), outputs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, strict=True)


def test_images_and_filters_may_have_their_channels_last(read):
    weights = normal(1, 1, 2, 5)
    given, wanted = [tensor(IMAGE, "NHWC"), tensor(weights, "HWCN")], IMAGE @ weights[0, 0]
    window = {"strides": [1] * 4, "pads": [0] * 4, "offset_x": 0}
    ops = read(element("Conv2D", given, [tensor(wanted, "NHWC")], **window))
    np.testing.assert_allclose(run(ops, IMAGE, weights)[0], wanted, atol=1e-5)

    given, made = [tensor(IMAGE, "NHWC"), tensor(Const([5, 5]))], tensor(normal(1, 5, 5, 2), "NHWC")
    ops = read(element("ResizeBilinearV2", given, [made], align_corners=True))
    np.testing.assert_allclose(run(ops, IMAGE)[0][:, ::2, ::2], IMAGE, atol=1e-6)


def test_other_spellings_and_other_tools_fields_give_the_same_model(read):
    def relu(**fields):
        both = [{"format": "ND", "type": "float16", "shape": [2], **fields}]
        return element("Relu", both, both)

    ops = read({"compile_flag": 1}, relu(format="nd", type="FP16", param_type="required"))
    assert ops.models == read(relu()).models
    assert ops.notes[0].endswith("no effect on a CPU: compile_flag, param_type.")


def test_ranks_and_bounds_may_be_left_open_and_pointwise_work_takes_any_layout(read):
    free = [tensor(A, shape=[-1, -1], shape_range=[[-1, -1], [2, 9]])]
    ((_, dims),) = read(element("Neg", free, free)).models.values()
    assert dims == {"input0_0": "0..", "input0_1": "2..9"}
    for both in [tensor(A, shape=[-2])], [tensor(A, "FRACTAL_NZ")]:
        np.testing.assert_array_equal(run(read(element("Neg", both, both)), A)[0], -A)


@pytest.mark.parametrize(
    ("op", "more", "attributes", "message"),
    [
        ("Relu", {"is_cons": True}, {}, "is_cons: there is no such field"),
        ("Relu", {"shape": [-2, 3]}, {}, "must stand alone"),
        ("", {}, {}, "[0].op: it is missing"),
        ("SoftmaxV2", {"format": "NC1HWC0"}, {}, "cannot work in NC1HWC0"),
        ("Cast", {}, {"truncate": True}, "truncate is not supported between floats"),
        ("MatMulV2", {}, {"offset_x": 3}, "offset_x other than 0"),
    ],
)
def test_what_would_give_another_answer_is_refused(read, op, more, attributes, message):
    square = [tensor(A[:, :3]) | more]
    with pytest.raises(Refusal) as caught:
        read(element(op, square * (2 if "MatMul" in op else 1), square, **attributes))
    assert message in caught.value.faults[0].message
