"""Each configuration file format: as people save it, malformed, and at random."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from graphkiln.atc.keys.settings import Refusal
from graphkiln.atc.keys.translate import translate
from graphkiln.atc.single_op.file import read_single_ops
from graphkiln.cli.atc.flags import Flags
from graphkiln.pipeline.options.parse import Resolved
from graphkiln.pipeline.request.faults import OptionsError, refuse


@dataclass
class Format:
    key: str
    text: str
    means: dict  # Part of what it reads as.
    spoilt: tuple[str, str, str]  # Replace this by that, and the message says this.
    keys: dict = field(default_factory=dict)

    def read(self, path):
        if self.key == "--singleop":
            try:
                return read_single_ops(path).models
            except Refusal as refusal:
                refuse(refusal.faults)
        if self.key == "--raw_ge_options":
            resolved = Flags([self.key, str(path)]).resolve()
        else:
            options, ge = translate({}, {self.key: str(path), **self.keys}, path.parent)
            resolved = Resolved(options, faults=ge.faults)
        refuse(resolved.faults)
        return resolved.options


FORMATS = {
    "aipp": Format(
        "ge.insertOpFile",
        """aipp_op {
        aipp_mode: static
        input_format: YUV420SP_U8
        src_image_size_w: 32
        src_image_size_h: 16
        crop: true
        load_start_pos_w: 2
        crop_size_w: 8
        crop_size_h: 4
        csc_switch: true
        matrix_r0c0: 256
        mean_chn_0: 100
        min_chn_0: 0.5
        var_reci_chn_1: 0.25
        }""",
        {
            "images": {
                "#0": {
                    "format": "yuv420sp",
                    "layout": "auto",
                    "swap_channels": False,
                    "alpha_first": False,
                    "size": (16, 32),
                    "crop": (0, 2, 4, 8),
                    "matrix": [[256, 516, 0], [298, -100, -208], [298, 0, 409]],
                    "input_bias": [16, 128, 128],
                    "mean": [100.5, 0, 0, 0],
                    "scale": [1, 0.25, 1, 1],
                }
            }
        },
        ("crop_size_w: 8", "crop_size_w: 31", "line 8, aipp_op[0].crop_size_w: the crop ends past"),
    ),
    "switch-json": Format(
        "ge.fusionSwitchFile",
        '{"Switch": {\n"GraphFusion": {\n"ALL": "off"\n},\n"UBFusion": {"ALL": "on"}\n}}',
        {"fusions": {"all": False}},
        ('"off"', '"of"', "line 3, Switch.GraphFusion.ALL: 'of' should be 'on' or 'off'"),
    ),
    "switch-priority": Format(
        "ge.fusionSwitchFile",
        '{"Switch": {"GraphFusion": {"ALL": "off", "ConstantFoldingPass": "off"}},\n'
        '"Priority": {"UBFusion": {"Top": {"APass": "10"}}},\n'
        '"ExceptionalPassOfO1Level": ["ConstantFoldingPass"]}',
        {"fusions": {"all": False}, "constant_folding": True},
        ("Priority", "Priorities", "line 2, Priorities: there is no such field"),
    ),
    "gray-list": Format(
        "ge.exec.modify_mixlist",
        '{"gray-list": {"to-add": ["Relu"],\n"to-remove": ["Exp"]},\n'
        '"white-list": {"to-add": ["Exp"]}}',
        {"op_precisions": {"Relu": "follow", "Exp": "bf16"}},
        ("gray", "grey", "line 1, grey-list: there is no such field"),
        {"precision_mode": "allow_mix_precision_bf16"},
    ),
    "switch-lines": Format(
        "ge.fusionSwitchFile",
        "ALL:off\nConstantFoldingPass:off",
        {"fusions": {"all": False}, "constant_folding": False},
        ("Pass:off", "Pass=off", "line 2: 'ConstantFoldingPass=off' is not NAME:on"),
    ),
    "mixlist": Format(
        "ge.exec.modify_mixlist",
        '{"black-list": {\n"to-add": ["Conv2D"],\n"to-remove": ["Exp"]},\n"white-list": {}}',
        {"op_precisions": {"Conv": "fp32", "Exp": "follow"}},
        ("to-remove", "to-drop", "line 3, black-list.to-drop: there is no such field"),
        {"precision_mode": "allow_mix_precision"},
    ),
    "keep-dtype": Format(
        "keep_dtype",
        "/layer1/Conv\nOpType::SoftmaxV2",
        {"node_precisions": {"/layer1/Conv": "fp32"}, "op_precisions": {"Softmax": "fp32"}},
        ("::", ":", "line 2: 'OpType:SoftmaxV2' is not OpType::NAME"),
    ),
    "customize-dtypes": Format(
        "ge.customizeDtypes",
        "a::InputDtype:float16,int8,OutputDtype:float16\n"
        "OpType::Relu:InputDtype:float16,OutputDtype:float16",
        {"node_precisions": {"a": "int8"}, "op_precisions": {"Relu": "fp16"}},
        ("Relu:InputDtype:float16", "Relu:InputDtype:half", "line 2: InputDtype is 'half'"),
    ),
    "compression": Format(
        "ge.compressionOptimizeConf",
        "calibration: {\ninput_data_dir: a.bin,b.bin\ninput_shape: a:1,2;b:3\ninfer_soc: X\n}",
        {"precision": "int8"},
        ("a:1,2;", "a:one;", "line 3, calibration.input_shape"),
    ),
    "compressed-nodes": Format(
        "compress_weight_conf", "a;b\nc", {"node_precisions": dict.fromkeys("abc", "int8")}, ()
    ),
    "op-precision": Format(
        "ge.exec.op_precision_mode",
        "[ByOpType]\nRelu=high_performance\nConv2D=high_precision",
        {"plain_arithmetic": True},
        ("Conv2D=", "Conv2D ", "line 3: 'Conv2D high_precision' is not NAME=MODE"),
    ),
    "raw-options": Format(
        "--raw_ge_options",
        '{"compile options": {\n"global": {"ge.streamNum": "2"},'
        '\n"graph": {"ge.streamNum": "3"}\n}}',
        {"max_streams": 3},
        ('"3"}', '"3" "4"}', "line 3, after compile options.graph.ge.streamNum: this is not JSON"),
    ),
    "single-op": Format(
        "--singleop",
        """[{"op": "Relu",
        "input_desc": [{"format": "ND", "shape": [2, -1],
        "shape_range": [[1, 9]], "type": "float"}], "output_desc": [
        {"format": "ND", "shape": [2, -1],
        "type": "float"}]}]""",
        {},
        ('"float"}]}]', '"real"}]}]', "line 5, [0].output_desc[0].type: there is no type 'real'"),
    ),
}
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: f"{text}\n".replace("\n", "\r\n").encode(),
    "comments": lambda text: f"# é\n\n{text}\n".replace("\n", "  # a {note}: 1\n").encode("cp1252"),
    "slashes": lambda text: f"// note\n{text} // more".encode(),
    "spaces": lambda text: re.sub("(::|[:,=;\n])", " \\1\t ", f" {text}\n\n").encode(),
}
every_format = pytest.mark.parametrize("kind", FORMATS.values(), ids=FORMATS)


@every_format
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, kind):
    path = tmp_path / "réglages 1.cfg"
    path.write_text(kind.text)
    clean = kind.read(path)
    assert clean
    assert clean.items() >= kind.means.items()
    for name, save in SAVED.items():
        path.write_bytes(save(kind.text))
        assert kind.read(path) == clean, name


@pytest.mark.parametrize("name", [name for name, kind in FORMATS.items() if kind.spoilt])
def test_a_malformed_file_names_its_line_and_field(tmp_path, name):
    kind, path = FORMATS[name], tmp_path / "bad.cfg"
    good, bad, message = kind.spoilt
    path.write_text(kind.text.replace(good, bad), newline="\r\n")
    with pytest.raises(OptionsError, match=re.escape(f"{path}, {message}")):
        kind.read(path)


PIECES = st.sampled_from(
    [*"{}[]:;,=\"'\\#\n\0 ", "/*", "-1", "1e999", "nan", "9" * 30, "null", "é"]
)


@every_format
@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=80)
@given(edits=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 2), PIECES), max_size=3))
def test_no_edit_of_a_file_gives_a_traceback(tmp_path, kind, edits):
    tokens = re.findall(r"[\w.]+|.", kind.text, re.DOTALL)
    for position, length, piece in edits:
        tokens[position % len(tokens) : position % len(tokens) + length] = [piece]
    (tmp_path / "f").write_text("".join(tokens))
    try:
        kind.read(tmp_path / "f")
    except OptionsError as error:
        assert all(fault.message for fault in error.faults)


@every_format
def test_long_and_deep_files_end(tmp_path, kind):
    for unit in ("[", "a{", " ", '"', ",", "/*", "a::", "\n", '\\"'):
        (tmp_path / "f").write_text(f"{unit * 20_000}x")
        with suppress(OptionsError):
            assert isinstance(kind.read(tmp_path / "f"), dict)


def test_an_aipp_block_may_stand_on_one_line_and_give_each_field_once(tmp_path):
    path = tmp_path / "aipp.cfg"
    path.write_text("aipp_op{aipp_mode:1 input_format : RGB888_U8, rbuv_swap_switch: true}")
    assert FORMATS["aipp"].read(path)["images"]["#0"]["swap_channels"]
    path.write_text("aipp_op {\nmatrix_r0c0: 1\nmatrix_r0c0: 2\n}")
    with pytest.raises(OptionsError, match=r"E10052.*line 3.*matrix_r0c0: it is given twice"):
        FORMATS["aipp"].read(path)
