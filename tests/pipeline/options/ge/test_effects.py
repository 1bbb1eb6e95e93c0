"""Each key with an effect changes something that a user can see."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

from graphkiln.pipeline.options.ge.catalogue import KEYS
from graphkiln.pipeline.options.ge.translate import translate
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
        """g (float[64,256] x) => (float[64,256] y) {
            a1 = MatMul(x, w)   b1 = MatMul(x, v)
            a2 = MatMul(a1, v)  b2 = MatMul(b1, w)
            a3 = MatMul(a2, w)  b3 = MatMul(b2, v)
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
CASES = [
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
    Case("ge.exec.disableReuseMemory", 1, "branches", shares_memory, False),
    Case("ge.graphMemoryMaxSize", 1000, "branches", refusal("max_memory")),
    Case("ge.deterministic", 1, "random", refusal("draws random numbers")),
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
def test_a_key_has_its_effect(case, tmp_path, monkeypatch):
    keys = {**case.others, case.key: case.value}
    assert case.observe(Build(tmp_path / "with", case, keys, monkeypatch)) == case.expected
    assert (
        case.observe(Build(tmp_path / "without", case, case.others, monkeypatch)) != case.expected
    )


def test_another_spelling_has_the_same_effect(tmp_path):
    for case in CASES:
        for name, content in case.files.items():
            (tmp_path / name).write_text(content)
        spellings = [key.name for key in KEYS.values() if key.canonical == case.key]
        first, *others = [
            translate({}, {**case.others, key: case.value}, tmp_path).options for key in spellings
        ]
        assert all(options == first for options in others), spellings
