"""Each key with an effect changes something that a user can see."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.atc.keys.catalogue import KEYS
from graphkiln.atc.keys.translate import MEANINGS, translate
from graphkiln.runtime import read_description
from tests.commands import command, files_here, save_model


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


MODELS = {
    "dense": (
        "g (float[n,32] x) => (float[n,32] y) { [product] p = MatMul(x, w)  y = Relu(p) }",
        {"w": normal(32, 32)},
    ),
    "image": ("g (float[n,c,h,w] x) => (float[n,c,h,w] y) { y = Neg(x) }", {}),
    "pixels": ("g (float[1,3,2,2] x) => (float[1,3,2,2] y) { y = Neg(x) }", {}),
    "constant": ("g (float[4] x) => (float[4] y) { e = Exp(k)  y = Mul(x, e) }", {"k": normal(4)}),
    "random": ("g (float[4] x) => (float[4] y) { y = RandomNormalLike(x) }", {}),
    "condition": (
        """g (float[4] x) => (float[4] y) {
            y = If<then_branch = a () => (float[4] p) { p = Neg(x) },
                   else_branch = b () => (float[4] q) { q = Abs(x) }>(always)
        }""",
        {"always": np.array(True)},
    ),
    "branches": (
        """g (float[8,256] x) => (float[8,256] y) {
            a1 = MatMul(x, w)  a2 = MatMul(a1, v)  a3 = MatMul(a2, w)
            b1 = MatMul(x, v)  b2 = MatMul(b1, w)  b3 = MatMul(b2, v)
            y = Mul(a3, b3)
        }""",
        {"w": normal(256, 256), "v": normal(256, 256).T.copy()},
    ),
    "winograd": (
        "g (float[1,64,28,28] x) => (float[1,64,28,28] y) { y = Conv<pads=[1,1,1,1]>(x, w) }",
        {"w": normal(64, 64, 3, 3)},
    ),
}


class Build:
    """One run of `graphkiln compile`, in an empty folder."""

    def __init__(self, folder, case, keys, monkeypatch):
        folder.mkdir()
        monkeypatch.chdir(folder)
        text, weights = MODELS[case.model]
        save_model(text, **weights)
        for name, content in case.files.items():
            Path(name).write_text(content)
        self._flags = [f"--option={key}={value}" for key, value in keys.items()]
        self.outcome = self.again()

    def again(self):
        return command("compile", "m.onnx", "--no-verify", *self._flags, status=None)

    @cached_property
    def description(self):
        assert self.outcome.status == 0, self.outcome.err
        return read_description("m.kiln")

    @property
    def gear(self):
        return self.description.gears[0]


def shapes(build):
    return not build.outcome.status and [gear.inputs[0].shape for gear in build.description.gears]


def ranges(build):
    return [(free.low, free.high) for free in build.gear.dimensions]


def fused(build):
    return any(not fusion.refusal for fusion in build.gear.fusions)


def computed(build):
    return {source for task in build.gear.tasks for source in task.sources}


def order(build):
    return [task.sources[0] for task in build.gear.tasks]


def streams(build):
    return len({task.stream for task in build.gear.tasks})


def shares_memory(build):
    places = [(block.arena, block.offset) for block in build.gear.blocks]
    return len(set(places)) < len(places)


def fast_arithmetic(build):
    return any("winograd" in task.kernel for task in build.gear.tasks)


def target(build):
    return build.description.target


def profiles(build):
    np.savez("in.npz", x=normal(1, 32))
    command("run", "m.kiln", "--data", "in.npz")
    return [name for name in files_here() if "json" in name and json.loads(Path(name).read_text())]


def stored(build):
    return " ".join(build.description.notes)


def stored_in(kind):
    return lambda build: f"1 in {kind}" in stored(build)


def takes(build):
    return build.gear.inputs[0].dtype


def dumps(build):
    model = graphkiln.load("m.kiln")
    for _ in range(2):
        model.run({"x": normal(1, 32)})
    return [name.removeprefix("d/") for name in files_here() if name.startswith("d/")]


def overflows(build):
    np.savez("in.npz", x=np.full((1, 32), 3e38, np.float32))
    return "'product'" in command("run", "m.kiln", "--data", "in.npz", status=None).err


def refusal(words):
    return lambda build: build.outcome.status != 0 and words in build.outcome.err


def writes(pattern):
    return lambda build: any(Path().glob(pattern))


@dataclass
class Case:
    key: str
    value: object
    model: str
    observe: Callable
    expected: object = True  # With the key. Without it, anything else.
    others: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)


EXACT = {"ge.opSelectImplmode": "high_precision"}
IMAGE_GEARS = {"ge.inputShape": "x:1,-1,-1,3", "ge.dynamicImageSize": "4,6;8,2"}
MIXED, HALF = {"precision_mode": "allow_mix_precision"}, {"precision": "fp16"}
DUMP = {"ge.exec.enableDump": 1, "ge.exec.dumpPath": "d"}
ONE_DUMP = {**DUMP, "ge.exec.dumpLayer": "y", "ge.exec.dumpStep": 0}
CASES = [
    Case(
        "ge.insertOpFile",
        "f",
        "pixels",
        takes,
        "uint8",
        files={"f": "aipp_op { aipp_mode: static input_format: RGB888_U8 }"},
    ),
    Case("ge.INPUT_NODES_SET_FP16", "x", "dense", takes, "float16"),
    Case(
        "ge.outputDatatype", "FP16", "dense", lambda build: build.gear.outputs[0].dtype, "float16"
    ),
    Case("ge.exec.precision_mode", "force_fp16", "dense", stored_in("fp16")),
    Case("ge.exec.precision_mode_v2", "mixed_bfloat16", "dense", stored_in("bf16")),
    Case(
        "ge.exec.modify_mixlist",
        "f",
        "dense",
        stored_in("fp32"),
        others=MIXED,
        files={"f": '{"black-list": {"to-add": ["MatMulV2"]}}'},
    ),
    Case("keep_dtype", "f", "dense", stored_in("fp32"), others=HALF, files={"f": "product"}),
    Case(
        "ge.customizeDtypes",
        "f",
        "dense",
        stored_in("fp16"),
        files={"f": "product::InputDtype:float16,float16,OutputDtype:float16"},
    ),
    Case("ge.enableCompressWeight", "true", "dense", stored_in("int8")),
    Case("ge.compressFlag", 1, "dense", stored_in("int8")),
    Case("compress_weight_conf", "f", "dense", stored_in("int8"), files={"f": "product"}),
    Case(
        "ge.compressionOptimizeConf",
        "f",
        "dense",
        lambda build: "calibrated" in stored(build).lower(),
        files={
            "f": "calibration: {\ninput_data_dir: x.bin\ninput_shape: x:1,32\n}",
            "x.bin": "?" * 256,
        },
    ),
    Case(
        "ge.exec.enableDump",
        1,
        "dense",
        lambda build: len(dumps(build)),
        4,
        {"ge.exec.dumpPath": "d"},
    ),
    Case(
        "ge.exec.dumpPath",
        "d",
        "dense",
        lambda build: build.outcome.status,
        0,
        {"ge.exec.enableDump": 1},
    ),
    Case("ge.exec.dumpLayer", "y", "dense", dumps, ["0/y.output0.npy", "1/y.output0.npy"], DUMP),
    Case(
        "ge.exec.dumpStep",
        "1-3",
        "dense",
        dumps,
        ["1/product.output0.npy", "1/y.output0.npy"],
        DUMP,
    ),
    Case("ge.exec.dumpMode", "input", "dense", dumps, ["0/y.input0.npy"], ONE_DUMP),
    Case("ge.exec.dumpData", "stats", "dense", dumps, ["0/statistics.csv"], ONE_DUMP),
    Case("ge.exec.enableDumpDebug", 1, "dense", overflows),
    Case("ge.status_check", 1, "dense", overflows),
    Case("ge.inputShape", "x:2,32", "dense", shapes, [(2, 32)]),
    Case("input_shape_range", "x:[2~9,32]", "dense", ranges, [(2, 9)]),
    Case("ge.exec.dataInputsShapeRange", "[2~9,32]", "dense", ranges, [(2, 9)]),
    Case(
        "ge.dynamicBatchSize",
        "1,2",
        "dense",
        shapes,
        [(1, 32), (2, 32)],
        {"input_shape": "x:-1,32"},
    ),
    Case(
        "ge.dynamicImageSize",
        "4,6;8,2",
        "image",
        shapes,
        [(1, 3, 4, 6), (1, 3, 8, 2)],
        {"input_shape": "x:1,3,-1,-1"},
    ),
    Case("input_format", "NHWC", "image", shapes, [(1, 4, 6, 3), (1, 8, 2, 3)], IMAGE_GEARS),
    Case(
        "ge.dynamicDims",
        "1,6;2,5",
        "image",
        shapes,
        [(1, 3, 4, 6), (2, 3, 4, 5)],
        {"input_shape": "x:-1,3,4,-1"},
    ),
    Case("ge.outputNodeName", "product:0", "dense", lambda build: build.gear.outputs[0].name, "p"),
    Case("ge.frameworkType", 3, "dense", refusal("not tensorflow")),
    Case("ge.oo.level", "O1", "dense", fused, False),
    Case("ge.fusionSwitchFile", "f", "dense", fused, False, files={"f": "ALL:off"}),
    Case("ge.optimizationSwitch", "ALL:off", "dense", fused, False),
    Case("ge.oo.constantFolding", "false", "constant", computed, {"e", "y"}),
    Case("ge.disableOptimizations", "ConstantFoldingPass", "constant", computed, {"e", "y"}),
    Case("ge.oo.deadCodeElimination", "false", "condition", lambda build: "q" in computed(build)),
    Case(
        "ge.exec.exclude_engines",
        "AiCore",
        "dense",
        lambda build: bool(build.description.functions),
    ),
    Case("ge.enabledLocalFmkop", 0, "dense", refusal("fallback"), others={"pin": "y:framework"}),
    Case(
        "ge.topoSortingMode",
        0,
        "branches",
        lambda build: order(build)[1:3],
        ["a2", "b2"],
        {"max_streams": 1},
    ),
    Case("ge.exec.disableReuseMemory", 1, "branches", shares_memory, False, {"max_streams": 1}),
    Case("ge.exec.memoryOptimizationPolicy", "MemoryPriority", "branches", streams, 1),
    Case("ge.graphMemoryMaxSize", 1000, "branches", refusal("max_memory")),
    Case("ge.enableSingleStream", "true", "branches", streams, 1),
    Case("ge.streamNum", 1, "branches", streams, 1),
    Case("ge.autoMultistreamParallelMode", "MainStream:1", "branches", streams, 1),
    Case("ge.streamMaxParallelNum", "DNN_V100:1", "branches", streams, 1),
    Case("ge.deterministic", 1, "random", refusal("draws random numbers")),
    Case("ge.deterministicLevel", 2, "winograd", fast_arithmetic, False, {"ge.deterministic": 1}),
    Case("ge.opSelectImplmode", "high_precision", "winograd", fast_arithmetic, False),
    Case("ge.optypelistForImplmode", "Relu", "winograd", fast_arithmetic, True, EXACT),
    Case(
        "ge.exec.op_precision_mode",
        "f",
        "winograd",
        fast_arithmetic,
        False,
        files={"f": "Conv2D=high_precision"},
    ),
    Case("ge.host_env_cpu", "aarch64", "constant", target, "aarch64"),
    Case(
        "ge.host_env_os", "macos", "constant", target, "macos-arm64", {"ge.host_env_cpu": "arm64"}
    ),
    Case("ge.externalWeight", 2, "dense", writes("weight/m_weight_combined")),
    Case("ge.externalWeight", 1, "dense", writes(f"weight/weight_{'?' * 64}")),
    Case("ge.saveOriginalModel", "true", "dense", writes("m_original.onnx")),
    Case(
        "ge.originalModelFile",
        "first.onnx",
        "dense",
        writes("first.onnx"),
        others={"ge.saveOriginalModel": "true"},
    ),
    Case("ge.exportCompileStat", 1, "dense", writes("fusion_result.json")),
    Case("ge.graph_compiler_cache_dir", "models", "constant", writes("models/*/objects")),
    Case("ge.op_compiler_cache_dir", "kernels", "constant", writes("kernels/*/objects")),
    Case(
        "ge.op_compiler_cache_mode",
        "force",
        "constant",
        lambda build: "cache" in build.again().out,
        False,
    ),
    Case("aoe_mode", 2, "constant", lambda build: "tuning:" in build.outcome.out),
    Case("ge.op_bank_path", "b", "dense", writes("b/graphkiln/bank/*"), others={"aoe_mode": 2}),
    Case("ge.mdl_bank_path", "b", "dense", writes("b/graphkiln/bank/*"), others={"aoe_mode": 1}),
    Case("ge.display_model_info", 1, "dense", lambda build: "working memory" in build.outcome.out),
    Case("ge.screen_print_mode", "disable", "dense", lambda build: build.outcome.out, ""),
    Case("ge.exec.profilingMode", 1, "dense", profiles, ["m_profile.json"]),
    Case(
        "ge.exec.profilingOptions",
        '{"output": "p"}',
        "dense",
        profiles,
        ["p/m_profile.json"],
        {"profiling_mode": 1},
    ),
    Case(
        "ge.optionNameMap", '{"log": "Volume"}', "dense", refusal("Volume=11"), others={"log": 11}
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.key)
def test_a_key_has_its_effect(case, tmp_path, monkeypatch, bank):
    keys = {**case.others, case.key: case.value}
    assert case.observe(Build(tmp_path / "with", case, keys, monkeypatch)) == case.expected
    assert (
        case.observe(Build(tmp_path / "without", case, case.others, monkeypatch)) != case.expected
    )


def test_no_key_with_an_effect_lacks_a_case():
    assert {case.key for case in CASES} == MEANINGS.keys()


def test_another_spelling_has_the_same_effect(tmp_path):
    for case in CASES:
        for name, content in case.files.items():
            (tmp_path / name).write_text(content)
        spellings = [key.name for key in KEYS.values() if key.canonical == case.key]
        first, *others = [
            translate({}, {**case.others, key: case.value}, tmp_path)[0] for key in spellings
        ]
        assert all(options == first for options in others), spellings
