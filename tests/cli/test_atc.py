import json
from pathlib import Path

import numpy as np
import pytest

import graphkiln
from tests.commands import command, files_here, save_model

BUILD = ("atc", "--framework=5", "--model=m.onnx", "--output=out/net")
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[1,8] x) => (float[1,4] y) { [product] p = MatMul(x, w)  y = Relu(p) }"
    save_model(text, w=normal(8, 4))


def test_a_build_is_for_a_cpu_and_takes_each_gear():
    shapes = "--input_shape", "x:-1,8", "--dynamic_batch_size=1,2,4,"
    assert "for a CPU" in command(*BUILD, "--soc_version=Ascend310P3", *shapes).err
    assert files_here() == ["fusion_result.json", "m.onnx", "out/net.kiln"]
    model = graphkiln.load("out/net.kiln")
    assert [model.run({"x": normal(n, 8)})["y"].shape for n in (1, 4)] == [(1, 4), (4, 4)]
    with pytest.raises(graphkiln.GraphKilnError):
        model.run({"x": normal(3, 8)})
    counts = read("fusion_result.json")["session_and_graph_id_0_0"]["graph_fusion"]
    assert {"match_times": "1", "effect_times": "1"} in counts.values()


def test_modes_1_and_6_describe_a_model():
    command(*BUILD, "--export_compile_stat=0")
    assert files_here() == ["m.onnx", "out/net.kiln"]
    assert "float32" in command("atc", "--mode=6", "--om=out/net.om").out
    command("atc", "--mode=1", "--om=out/net.kiln", "--json=net.json")
    assert read("net.json")["outputs"] == [{"name": "y", "dtype": "float32", "shape": [1, 4]}]
    command("atc", "--mode=1", "--om=m.onnx", "--framework=5", "--dump_mode=1", "--json=m.json")
    assert [value["name"] for value in read("m.json")["graph"]["value_info"]] == ["p"]


def test_mode_3_reports_each_operator_and_builds_nothing():
    command("atc", "--mode=3", "--framework=5", "--model=m.onnx")
    report = read("check_result.json")
    assert (report["result"], report["total"], report["pass"]) == ("success", 2, 2)
    assert report["op"][0] == {"name": "product", "type": "MatMul", "result": "success"}

    save_model("g (float[2] x) => (float[2] y) { a = Foo(x)  b = Neg(x)  y = Bar(a, b) }")
    command("atc", "--mode=3", "--framework=5", "--model=m.onnx", "--check_report=r.json", status=1)
    assert [op["result"] for op in read("r.json")["op"]] == ["failed", "success", "failed"]
    assert read("r.json")["op"][0]["cause"][0]["code"] == 1
    assert files_here() == ["check_result.json", "m.onnx", "r.json"]


def test_a_model_that_cannot_be_read_leaves_a_check_report():
    Path("m.onnx").write_text("no model")
    command(*BUILD, status=2)
    assert read("check_result.json")["result"] == "failed"


def test_flags_override_raw_options_whose_unknown_keys_fail_unless_ignored():
    scopes = {
        "global": {"ge.oo.level": "O1"},
        "graph": {"ge.oo.constantFolding": "false", "ge.x": "1"},
    }
    Path("raw.json").write_text(json.dumps({"compile options": scopes}))
    flags = *BUILD, "--raw_ge_options=raw.json", "--oo_level=O3"
    assert "no key 'ge.x' in the graph scope" in command(*flags, status=2).err
    command(*flags, "--raw_ge_options_ignore_unsupported=true")
    options = command("inspect", "out/net.kiln", "--json").json["options"]
    assert (options["constant_folding"], options.get("fusions")) == (False, None)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--framework=0", "Convert it to ONNX"),
        ("--framework=1", "Export ONNX"),
        ("--framework=3", "format is onnx, not tensorflow"),
        ("--framework=", "E10007: --framework is required"),
        ("--input_shope=x:1,8", "Did you mean '--input_shape'?"),
        ("--input_shap=x:1,8", "Write one of: --input_shape, --input_shape_range"),
        ("--input_shape=z:1,8", "E10016"),
        ("--input_shape=p:1,8", "E10017"),
        ("--input_shape=x:8", "E10049"),
        ("--input_shape=x:1,a", "E10002: --input_shape=x:1,a"),
        ("--mode=5", "not supported"),
        ("stray", "belongs to no flag"),
    ],
)
def test_a_bad_command_line_is_refused_in_atc_s_terms(flag, message):
    assert message in command(*BUILD, flag, status=2).err
    assert files_here() == ["m.onnx"]


def test_a_flag_may_be_cut_short_while_it_is_unique():
    command("atc", "--frame=5", "-model", "m.onnx", "--output=net", "--out_node=p", "--verif=false")
    assert list(graphkiln.load("net.kiln").run({"x": normal(1, 8)})) == ["p"]


def test_what_has_no_effect_in_a_switch_file_or_a_mixlist_is_noted():
    Path("switch.json").write_text('{"Priority": {"GraphFusion": {"Top": {}}}}')
    Path("mix.json").write_text('{"gray-list": {"to-remove": ["Relu"]}}')
    files = "--fusion_switch_file=switch.json", "--modify_mixlist=mix.json"
    notes = " ".join(command(*BUILD, *files, "--precision_mode=allow_mix_precision").err.split())
    assert "Priority has no effect" in notes
    assert "taking Relu off the gray list has no effect" in notes


def test_each_single_op_becomes_a_model():
    def tensor(*shape, kind="float", layout="ND", **more):
        return {"format": layout, "type": kind, "shape": shape, **more}

    def attribute(name, kind, value):
        return {"name": name, "type": kind, "value": value}

    ints = tensor(3, 3, kind="int32")
    ops = [
        {"compile_flag": 1},
        {"op": "Add", "input_desc": [ints, ints], "output_desc": [ints]},
        {
            "op": "MatMulV2",
            "name": "product",
            "input_desc": [tensor(-1, 5, shape_range=[[1, 4]]), tensor(2, 5)],
            "output_desc": [tensor(-1, 2)],
            "attr": [attribute("transpose_x2", "bool", True)],
        },
        {
            "op": "Conv2D",
            "name": "conv",
            "input_desc": [
                tensor(1, 4, 4, 1, layout="NHWC"),
                tensor(1, 1, 1, 1, layout="NCHW", is_const=True, const_value=[2]),
            ],
            "output_desc": [tensor(1, 5, 2, 1, layout="NHWC")],
            "attr": [
                attribute("strides", "list_int", [1, 1, 2, 1]),
                attribute("pads", "list_int", [0, 1, 0, 0]),
            ],
        },
    ]
    Path("ops.json").write_text(json.dumps(ops))
    notes = command("atc", "--singleop=ops.json", "--output=out", "--soc_version=Ascend310").err
    assert notes.count("compile_flag") == 1
    assert Path("out/0_Add_3_2_3_3_3_2_3_3_3_2_3_3.kiln").exists()
    a, b, image = normal(4, 5), normal(2, 5), normal(1, 4, 4, 1)
    product = graphkiln.load("out/product.kiln").run({"input0": a, "input1": b})["output0"]
    np.testing.assert_allclose(product, a @ b.T, atol=1e-5)
    convolved = graphkiln.load("out/conv.kiln").run({"input0": image})["output0"]
    np.testing.assert_allclose(convolved[:, :4], 2 * image[:, :, ::2])
