"""The effects of the keys that steer the compiler's passes, engines, memory and target."""

import platform
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel

from graphkiln.atc.keys.config import Config
from graphkiln.atc.keys.settings import Plain, Refusal, Settings, effect
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.request.faults import Fault
from graphkiln.runtime.description import FRAMEWORK, HOST, NATIVE

_FOLDING_PASS = "ConstantFoldingPass"
_ENGINES = {"AiCore": NATIVE, "AiCpu": FRAMEWORK, "HostCpu": HOST}
_SORT_ORDERS = {"0": "bfs", "1": "dfs", "2": "reverse_dfs", "3": "stable"}
# The ops, in ONNX's names and GraphEngine's, that have a faster and less exact form.
_HAS_FAST_FORM = re.compile("Conv|Gemm|MatMul|FullyConnection|Einsum|Attention", re.IGNORECASE)

_Switches = dict[str, Literal["on", "off"]]


class _Families(BaseModel, extra="forbid"):
    GraphFusion: _Switches = {}
    UBFusion: _Switches = {}


class _SwitchFile(BaseModel, extra="forbid"):
    Switch: _Families = _Families()
    Priority: dict[str, Any] = {}
    ExceptionalPassOfO1Level: list[str] | dict[str, Any] = []  # On, even where others are off.


@effect({"ge.frameworkType": "Sets `source_format`: 5 is ONNX, 3 TensorFlow; 0 and 1 are refused."})
def framework(ge: Settings) -> Plain:
    match ge["ge.frameworkType"]:
        case "0":
            hint = "Convert it to ONNX, for example with caffe2onnx, and give framework 5."
            raise ge.bad("ge.frameworkType", "Caffe models are not read", hint, "E10055")
        case "1":
            hint = "Export ONNX with mindspore.export or torch.onnx.export, and give framework 5."
            raise ge.bad("ge.frameworkType", "MindSpore .air files are not read", hint, "E10055")
    return {"source_format": "onnx" if ge["ge.frameworkType"] == "5" else "tensorflow"}


@effect(
    {
        "ge.oo.level": "O1 switches every fusion rule off, but for those switched on by name.",
        "ge.oo.constantFolding": "Sets `constant_folding`.",
        "ge.fusionSwitchFile": "Sets `fusions` from a file: JSON, or lines of `Name:on`.",
        "ge.optimizationSwitch": "Sets `fusions`, as `a:on;b:off`, over the file.",
        "ge.disableOptimizations": f"Switches off rules, or {_FOLDING_PASS}, over all others.",
    }
)
def passes(ge: Settings) -> Plain:
    switches = {"all": False} if ge["ge.oo.level"] == "O1" else {}
    if "ge.oo.constantFolding" in ge:
        switches[_FOLDING_PASS] = ge.on("ge.oo.constantFolding")
    given = {
        "ge.fusionSwitchFile": _read_switch_file(ge) if "ge.fusionSwitchFile" in ge else {},
        "ge.optimizationSwitch": _read_inline_switches(ge),
        "ge.disableOptimizations": dict.fromkeys(ge.items("ge.disableOptimizations", ",;"), False),
    }
    for key, named in given.items():
        switches |= _known_switches(ge, key, named) if named else {}
    folding = switches.pop(_FOLDING_PASS, True)
    return {"fusions": switches, "constant_folding": folding}


def _known_switches(ge: Settings, key: str, named: dict[str, bool]) -> dict[str, bool]:
    from graphkiln.pipeline.engines.table import FUSION_NAMES  # It loads the whole compiler.

    named = {"all" if name == "ALL" else name: state for name, state in named.items()}
    if unknown := [name for name in named if name not in ("all", _FOLDING_PASS, *FUSION_NAMES)]:
        ge.notes.append(
            f"In {ge.name(key)}, these passes have no effect, as GraphKiln has none of that name: "
            f"{', '.join(unknown)}. Its rules are: {', '.join(FUSION_NAMES)}."
        )
    return {name: state for name, state in named.items() if name not in unknown}


def _read_switch(text: str, bad: Callable[[str], Refusal]) -> tuple[str, bool]:
    name, _, state = (part.strip() for part in text.rpartition(":"))
    if not name or state not in ("on", "off"):
        raise bad(f"{text!r} is not NAME:on or NAME:off")
    return name, state == "on"


def _read_inline_switches(ge: Settings) -> dict[str, bool]:
    key = "ge.optimizationSwitch"
    return dict(_read_switch(item, partial(ge.bad, key)) for item in ge.items(key))


def _read_switch_file(ge: Settings) -> dict[str, bool]:
    file = Config.named_by(ge, "ge.fusionSwitchFile")
    lines = list(file.lines())
    if lines and lines[0][1].startswith(("{", "/*")):
        return _read_json_switches(ge, file)
    return dict(_read_switch(line, partial(file.bad, number)) for number, line in lines)


def _read_json_switches(ge: Settings, file: Config) -> dict[str, bool]:
    content = file.json(_SwitchFile)
    if content.Priority:
        ge.notes.append(f"{file.path}: Priority has no effect, as rules apply in a fixed order.")
    # There is one family of rules here, so a pass is off if either family says so.
    families = content.Switch.GraphFusion, content.Switch.UBFusion
    pairs = sorted((pair for family in families for pair in family.items()), reverse=True)
    exceptions = dict.fromkeys(filter(None, content.ExceptionalPassOfO1Level), True)
    return {name: state == "on" for name, state in pairs} | exceptions


@effect({"ge.oo.deadCodeElimination": "Sets `dead_code_elimination`."})
def dead_code(ge: Settings) -> Plain:
    return {"dead_code_elimination": ge.on("ge.oo.deadCodeElimination")}


@effect(
    {
        "ge.exec.exclude_engines": "Sets `exclude_engines`: AiCore is native, AiCpu is framework.",
        "ge.enabledLocalFmkop": "Sets `fallback`.",
    }
)
def engines(ge: Settings) -> Plain:
    key = "ge.exec.exclude_engines"
    names = ge.items(key, "|,")
    if unknown := [name for name in names if name not in (*_ENGINES, "AiVec")]:
        hint = f"Join any of AiVec, {', '.join(_ENGINES)} with |."
        raise ge.bad(key, f"there is no engine {unknown[0]!r}", hint)
    if "AiVec" in names:
        ge.notes.append(
            f"AiVec in {ge.name(key)} has no effect: a CPU has no separate vector core."
        )
    excluded = [_ENGINES[name] for name in names if name in _ENGINES]
    return {"exclude_engines": excluded, "fallback": ge["ge.enabledLocalFmkop"] != "0"}


@effect({"ge.topoSortingMode": "Sets `sort_order`: 0 bfs, 1 dfs, 2 reverse_dfs, 3 stable."})
def sort_order(ge: Settings) -> Plain:
    return {"sort_order": _SORT_ORDERS[ge["ge.topoSortingMode"]]}


@effect({"ge.exec.disableReuseMemory": "1 switches `reuse_memory` off."})
def memory_reuse(ge: Settings) -> Plain:
    return {"reuse_memory": not ge.on("ge.exec.disableReuseMemory")}


@effect({"ge.exec.memoryOptimizationPolicy": "MemoryPriority sets `memory_priority`."})
def memory_policy(ge: Settings) -> Plain:
    return {"memory_priority": True}


@effect({"ge.graphMemoryMaxSize": "Sets `max_memory`; 0 is no limit."})
def memory_cap(ge: Settings) -> Plain:
    return {"max_memory": int(ge["ge.graphMemoryMaxSize"]) or None}


@effect(
    {
        "ge.enableSingleStream": "true sets `max_streams` to 1.",
        "ge.streamNum": "Sets `max_streams`.",
        "ge.autoMultistreamParallelMode": "LoadBalance:N and MainStream:N set `max_streams`.",
        "ge.streamMaxParallelNum": "The largest count of `engine:count,...` sets `max_streams`.",
    }
)
def streams(ge: Settings) -> Plain:
    automatic, by_engine = "ge.autoMultistreamParallelMode", "ge.streamMaxParallelNum"
    limits = [int(ge["ge.streamNum"])] if "ge.streamNum" in ge else []
    if ge.on("ge.enableSingleStream"):
        ge.exclude("ge.enableSingleStream", automatic, "E10056")
        limits.append(1)
    if ge[automatic] == "cv":
        ge.no_effect(automatic, "a CPU has no separate cube and vector cores")
    elif automatic in ge:
        limits.append(_count(ge, automatic, ge[automatic], "LoadBalance|MainStream"))
    if counts := [_count(ge, by_engine, item, r"\w+") for item in ge.items(by_engine, ",;")]:
        limits.append(max(counts))
    return {"max_streams": min(limits)} if limits else {}


def _count(ge: Settings, key: str, item: str, names: str) -> int:
    match = re.fullmatch(rf"(?:{names}) *: *([0-9]{{1,2}})", item)
    if match is None or not 1 <= int(match[1]) <= 64:
        name = names.replace(r"\w+", "ENGINE").replace("|", ":N or ")
        raise ge.bad(key, f"{item!r} is not {name}:N", "N is from 1 to 64.")
    return int(match[1])


@effect(
    {
        "ge.deterministic": "1 sets `deterministic`.",
        "ge.deterministicLevel": "2 and 3 also set `plain_arithmetic`. Needs ge.deterministic=1.",
    }
)
def determinism(ge: Settings) -> Plain:
    level = int(ge["ge.deterministicLevel"] or 0)
    if level and not ge.on("ge.deterministic"):
        problem = f"it needs {ge.name('ge.deterministic')}=1"
        raise ge.bad("ge.deterministicLevel", problem, "Give that too.", "E10057")
    # Winograd and Strassen round a value differently at different positions of a tensor.
    exact = {"plain_arithmetic": True} if level > 1 else {}
    return {"deterministic": ge.on("ge.deterministic"), **exact}


@effect(
    {
        "ge.opSelectImplmode": "high_precision sets `plain_arithmetic`.",
        "ge.optypelistForImplmode": "ge.opSelectImplmode then applies only if this list has a "
        "convolution or product.",
        "ge.exec.op_precision_mode": "An .ini file: high_precision for a node, a convolution or "
        "a product sets `plain_arithmetic`.",
    }
)
def kernel_variants(ge: Settings) -> Plain:
    exact = ge["ge.opSelectImplmode"].startswith("high_precision")
    if "ge.optypelistForImplmode" in ge:
        ge.require("ge.optypelistForImplmode", "ge.opSelectImplmode", "E10057")
        if ge["ge.opSelectImplmode"] == "high_precision":
            exact = bool(_HAS_FAST_FORM.search(ge["ge.optypelistForImplmode"]))
            if not exact:
                ge.no_effect("ge.optypelistForImplmode", "these ops have one kernel, the exact one")
    if "ge.exec.op_precision_mode" in ge:
        exact |= _asks_for_exact_kernels(ge, "ge.exec.op_precision_mode")
    return {"plain_arithmetic": True} if exact else {}


def _asks_for_exact_kernels(ge: Settings, key: str) -> bool:
    file = Config.named_by(ge, key)
    by_node = exact = False
    for number, line in file.lines():
        name, _, mode = (part.strip() for part in line.rpartition("="))
        if (header := "".join(line.split())) in ("[ByOpType]", "[ByNodeName]"):
            by_node = header == "[ByNodeName]"
        elif line.startswith(";"):
            continue
        elif not name or not re.fullmatch(r"\w+", mode):
            hint = "The sections are [ByOpType] and [ByNodeName]."
            raise file.bad(number, f"{line!r} is not NAME=MODE", hint)
        elif mode == "high_precision" and (by_node or _HAS_FAST_FORM.search(name)):
            exact = True
        elif mode not in ("high_precision", "high_performance"):
            ge.notes.append(f"{file.path}, line {number}: {mode} is for Ascend and has no effect.")
    if not exact:
        ge.no_effect(key, "it asks no convolution or matrix product for high_precision")
    return exact


@effect(
    {
        "ge.host_env_os": "With ge.host_env_cpu, sets `target`.",
        "ge.host_env_cpu": "Sets `target`. x86_64 is `host` on such a machine, else x86-64-v2.",
    }
)
def target(ge: Settings) -> Plain:
    system = (ge["ge.host_env_os"] or sys.platform).replace("macos", "darwin")
    cpu = (ge["ge.host_env_cpu"] or platform.machine()).replace("arm64", "aarch64")
    names = {
        ("linux", "x86_64"): "x86-64-v2",
        ("linux", "aarch64"): "aarch64",
        ("darwin", "aarch64"): "macos-arm64",
    }
    if (system, cpu) not in names:
        message = f"There is no target for {system} on {cpu}."
        hint = f"Give {ge.name('ge.host_env_cpu')}=aarch64, or linux as the system."
        raise Refusal(Fault("ge.host_env_os", message, hint, "E10001"))
    return {"target": "host" if find_target(names[system, cpu]).runs_here else names[system, cpu]}
