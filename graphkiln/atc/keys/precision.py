"""The effects of the keys for precision, and the files that they name."""

import re
from typing import Annotated

from pydantic import BaseModel, Field

from graphkiln.atc.keys.config import Config
from graphkiln.atc.keys.settings import Plain, Settings, effect
from graphkiln.pipeline.readers.locations import is_url

_MODE, _MODE_V2 = "ge.exec.precision_mode", "ge.exec.precision_mode_v2"
_MIXLIST, _CUSTOM, _KEEP = "ge.exec.modify_mixlist", "ge.customizeDtypes", "keep_dtype"
_COMPRESS, _COMPRESS_SOME = "ge.enableCompressWeight", "compress_weight_conf"
_CALIBRATE = "ge.compressionOptimizeConf"

# A CPU has fp32 for every op, so the modes that narrow only where fp32 is lacking keep it.
_MODES = {
    **dict.fromkeys(["force_fp16", "fp16"], "fp16"),
    **dict.fromkeys(
        ["must_keep_origin_dtype", "origin", "force_fp32", "allow_fp32_to_bf16"], "fp32"
    ),
    **dict.fromkeys(["cube_fp16in_fp32out", "allow_fp32_to_fp16"], "mixed_fp16"),
    **dict.fromkeys(
        ["allow_mix_precision", "allow_mix_precision_fp16", "mixed_float16"], "mixed_fp16"
    ),
    **dict.fromkeys(["allow_mix_precision_bf16", "mixed_bfloat16"], "mixed_bf16"),
}
_PRECISIONS = {
    **dict.fromkeys(["float", "float32"], "fp32"),
    "float16": "fp16",
    "bfloat16": "bf16",
    "int8": "int8",
}
_CUSTOM_TYPES = (*_PRECISIONS, "int32", "int64", "bool")
_OUTPUT_TYPES = {
    "FP32": "float32",
    "FP16": "float16",
    "DOUBLE": "float64",
    **{f"{u}INT{bits}": f"{u.lower()}int{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)},
}
# GraphEngine's op types that ONNX calls something else. Any other name is taken as ONNX's.
_ONNX_OPS = {
    **dict.fromkeys(["Conv2D", "Conv3D", "DepthwiseConv2D"], ("Conv",)),
    **dict.fromkeys(["Conv2DTranspose", "Conv3DTranspose", "Deconvolution"], ("ConvTranspose",)),
    **dict.fromkeys(["MatMulV2", "FullyConnection"], ("MatMul", "Gemm")),
    **dict.fromkeys(["BatchMatMul", "BatchMatMulV2"], ("MatMul",)),
    **dict.fromkeys(["BatchNorm", "BNInfer"], ("BatchNormalization",)),
    "ConcatD": ("Concat",),
    "GatherV2": ("Gather",),
    "LayerNorm": ("LayerNormalization",),
    "RealDiv": ("Div",),
    "SoftmaxV2": ("Softmax",),
}
_CUSTOM_ENTRY = re.compile(
    r"(?:OpType\s*::\s*(?P<op>\w+)\s*:{1,2}|(?P<node>.+?)::)\s*"
    r"InputDtype\s*:(?P<inputs>[\w\s,]+?)OutputDtype\s*:(?P<outputs>[\w\s,]+)"
)


class _Edit(BaseModel, extra="forbid"):
    add: Annotated[list[str], Field(alias="to-add")] = []
    remove: Annotated[list[str], Field(alias="to-remove")] = []


class _Mixlist(BaseModel, extra="forbid"):
    black: Annotated[_Edit, Field(alias="black-list")] = _Edit()
    white: Annotated[_Edit, Field(alias="white-list")] = _Edit()
    gray: Annotated[_Edit, Field(alias="gray-list")] = _Edit()


class _Calibration(BaseModel, extra="forbid"):
    input_data_dir: str
    input_shape: str
    # These say where Ascend's calibration runs.
    infer_soc: str = ""
    config_file: str = ""
    infer_aicore_num: str = ""
    infer_device_id: str = ""
    infer_ip: str = ""
    infer_port: str = ""
    log: str = ""


class _Compression(BaseModel, extra="forbid"):
    enable_first_layer_quantization: bool = False
    calibration: _Calibration | None = None


def _onnx_ops(names: list[str]) -> list[str]:
    return [op for name in names for op in _ONNX_OPS.get(name.strip(), (name.strip(),))]


@effect(
    {
        _MODE: "Sets `precision`.",
        _MODE_V2: "Sets `precision`.",
        _MIXLIST: "Sets `op_precisions` from a JSON file of black, white and gray lists.",
        _COMPRESS: "true sets `precision` to int8.",
        "ge.compressFlag": "1 sets `precision` to int8.",
    }
)
def mode(ge: Settings) -> Plain:
    ge.exclude(_MODE, _MODE_V2, "E10056")
    name = ge[_MODE] or ge[_MODE_V2]
    if name and name not in _MODES:
        raise ge.bad(_MODE_V2, "8-bit floats need an Ascend 950", "Try int8.", "E10055")
    options: Plain = {"precision": _MODES[name]} if name else {}
    if _MIXLIST in ge:
        if "mix" not in name:
            raise ge.bad(_MIXLIST, "it needs a mixed precision mode", "Give one, or drop the list.")
        options["op_precisions"] = _read_mixlist(ge, _MODES[name].removeprefix("mixed_"))
    if ge.on(_COMPRESS) or ge.on("ge.compressFlag"):
        ge.no_effect(_MODE if _MODE in ge else _MODE_V2, "compressed weights are int8")
        options["precision"] = "int8"
    return options


def _read_mixlist(ge: Settings, narrow: str) -> dict[str, str]:
    """A gray operator follows the one before it, as does one that leaves another list."""
    file = Config.named_by(ge, _MIXLIST)
    lists = file.json(_Mixlist)
    if idle := sorted({*lists.gray.remove} - {*lists.black.add, *lists.white.add}):
        ge.notes.append(
            f"{file.path}: taking {', '.join(idle)} off the gray list has no effect without an "
            "entry in another list."
        )
    gray = lists.gray.add + lists.black.remove + lists.white.remove
    return {
        **dict.fromkeys(_onnx_ops(gray), "follow"),
        **dict.fromkeys(_onnx_ops(lists.white.add), narrow),
        **dict.fromkeys(_onnx_ops(lists.black.add), "fp32"),
    }


@effect({_COMPRESS_SOME: "Sets `node_precisions` to int8 for the nodes that a file names."})
def compressed_nodes(ge: Settings) -> Plain:
    if ge.on(_COMPRESS):
        raise ge.conflict(_COMPRESS, _COMPRESS_SOME, "E10047")
    lines = Config.named_by(ge, _COMPRESS_SOME).lines()
    names = [name.strip() for _, line in lines for name in line.split(";")]
    return {"node_precisions": dict.fromkeys(filter(None, names), "int8")}


@effect({_KEEP: "Keeps in fp32 the nodes, and the `OpType::Name`s, that a file lists."})
def kept_types(ge: Settings) -> Plain:
    file = Config.named_by(ge, _KEEP)
    nodes, ops = [], []
    for number, line in file.lines():
        if not re.match(r"OpType\s*:", line):
            nodes.append(line)
        elif entry := re.fullmatch(r"OpType\s*::\s*(\w+)", line):
            ops.append(entry[1])
        else:
            raise file.bad(number, f"{line!r} is not OpType::NAME")
    return {
        "node_precisions": dict.fromkeys(nodes, "fp32"),
        "op_precisions": dict.fromkeys(_onnx_ops(ops), "fp32"),
    }


@effect({_CUSTOM: "Sets `node_precisions` and `op_precisions` to the narrowest input type given."})
def custom_types(ge: Settings) -> Plain:
    file = Config.named_by(ge, _CUSTOM)
    nodes: dict[str, str] = {}
    ops: dict[str, str] = {}
    for number, line in file.lines():
        if len(line) > 4096 or not (entry := _CUSTOM_ENTRY.fullmatch(line)):
            hint = (
                "Write NODE::InputDtype:float16,OutputDtype:float16, or OpType::NAME: for NODE::."
            )
            raise file.bad(number, "InputDtype and OutputDtype are expected", hint)
        inputs, outputs = (re.findall(r"\w+", entry[side]) for side in ("inputs", "outputs"))
        for field, types in (("InputDtype", inputs), ("OutputDtype", outputs)):
            if not types or set(types) - set(_CUSTOM_TYPES):
                hint = f"Use {', '.join(_CUSTOM_TYPES)}."
                raise file.bad(number, f"{field} is {','.join(types)!r}", hint)
        precision = next((_PRECISIONS[t] for t in reversed(_PRECISIONS) if t in inputs), "fp32")
        if entry["op"]:
            ops |= dict.fromkeys(_onnx_ops([entry["op"]]), precision)
        else:
            nodes[entry["node"].strip()] = precision
    return {"node_precisions": nodes, "op_precisions": ops}


@effect({_CALIBRATE: "Its `calibration` block sets `precision` to int8, and `calibration`."})
def calibration(ge: Settings) -> Plain:
    file = Config.named_by(ge, _CALIBRATE)
    settings = file.prototext(_Compression, repeated=set(), whole_lines=True)
    if settings.enable_first_layer_quantization:
        ge.notes.append(f"{file.path}: enable_first_layer_quantization has no effect on a CPU.")
    if settings.calibration is None:
        return {}
    for key in (_MODE, _MODE_V2):
        if _MODES.get(ge[key]) == "fp32":
            raise ge.conflict(_CALIBRATE, key, "E10047")
    places = map(str.strip, settings.calibration.input_data_dir.split(","))
    paths = [place if is_url(place) else ge.path(place) for place in places]
    shapes = [s.rpartition(":") for s in settings.calibration.input_shape.split(";") if s.strip()]
    if not all(
        name.strip() and re.fullmatch(r"[0-9,\s]{0,99}", sizes) for name, _, sizes in shapes
    ):
        raise file.bad(("calibration", "input_shape"), "it is not of the form a:1,3;b:1,4")
    if len(paths) != len(shapes):
        raise file.bad(("calibration", "input_data_dir"), "it needs one path for each input_shape")
    samples = {
        name.strip(): {"path": str(path), "shape": list(map(int, re.findall("[0-9]+", sizes)))}
        for path, (name, _, sizes) in zip(paths, shapes, strict=True)
    }
    return {"precision": "int8", "calibration": samples}


@effect({"ge.INPUT_NODES_SET_FP16": "Sets `input_types` to float16 for the inputs `a;b`."})
def half_inputs(ge: Settings) -> Plain:
    return {"input_types": dict.fromkeys(ge.items("ge.INPUT_NODES_SET_FP16"), "float16")}


@effect({"ge.outputDatatype": "Sets `output_types`, as `FP16` for all or as `node:0:FP16;...`."})
def output_types(ge: Settings) -> Plain:
    key, types = "ge.outputDatatype", {}
    for item in ge.items(key):
        name, _, kind = (part.strip() for part in item.rpartition(":"))
        if kind not in _OUTPUT_TYPES:
            raise ge.bad(key, f"{kind!r} is no output type", f"Use {', '.join(_OUTPUT_TYPES)}.")
        if name:
            ge.require(key, "ge.outputNodeName", "E10057")
        types[name or "all"] = _OUTPUT_TYPES[kind]
    return {"output_types": types}
