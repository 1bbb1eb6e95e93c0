"""GraphEngine's keys: where each is allowed, its ATC flag, its values, and what it does here.

keys.csv has a row for each. Its `kind` is "effect", "=" and the key that it is another spelling
of, or the name of a reason below. Its `values` are choices (a|b), whole numbers (0..9), or blank.
"""

import csv
from dataclasses import dataclass
from pathlib import Path

SCOPES = ("build", "global", "session", "graph")
"""From the weakest to the strongest."""
PER_MODEL = "model"
"""The scope of the keys that only a model's build call takes. They are written under `build`."""

REASONS = {
    "buffers": "inputs are never written, and outputs are always the caller's own arrays",
    "calibration": "its format is not published; calibrate with ge.compressionOptimizeConf",
    "cluster": "it configures a cluster of devices, and a model here runs in one process",
    "constants": "each model holds its own constants, read from the source model's files",
    "debugger": "it serves the debugger of Ascend kernels; indices are always checked here",
    "device": "it configures Ascend hardware",
    "dumps": "graph dumps are written only on request, and then whole",
    "dynamic": "a dimension that is given no size always stays dynamic",
    "embedding": "it configures Ascend's embedding service",
    "encryption": "models are not encrypted",
    "exception": "a failed run always raises an error that names the node",
    "executor": "one compiled driver runs static, dynamic and single-operator graphs alike",
    "hints": "dynamic models are compiled for every size, and need no hints or bounds",
    "internal": "it is internal to GraphEngine",
    "jit": "everything is compiled ahead of time",
    "key": "the cache is keyed by content, so it needs no name and is never stale",
    "log": "there is no log to set a level for; every note and error is shown",
    "parallel": "the farm always compiles models in parallel",
    "print": "nodes that no output needs are always dropped",
    "scopes": "fusion rules match by structure, not by TensorFlow's name scopes",
    "serving": "it configures Ascend's LLM serving",
    "soc": "the build is for a CPU, not for an Ascend chip",
    "timeout": "there is no device to wait for",
    "training": "it concerns training or variables, and models here only infer",
    "tuner": "it serves Ascend's tuner; tune with aoe_mode",
}


@dataclass(frozen=True)
class GeKey:
    name: str
    scopes: tuple[str, ...]
    flag: str
    canonical: str  # The key that this one is a spelling of: most often itself.
    reason: str  # Why it has no effect; empty if it has one.
    values: str

    def allowed_in(self, scope: str) -> bool:
        return scope in self.scopes or (scope == "build" and PER_MODEL in self.scopes)


def _read_keys() -> dict[str, GeKey]:
    with Path(__file__).with_name("keys.csv").open(encoding="utf-8") as file:
        rows = {row["key"]: row for row in csv.DictReader(file)}
    keys = {}
    for name, row in rows.items():
        main = rows[row["kind"][1:]] if row["kind"].startswith("=") else row
        reason = "" if main["kind"] == "effect" else REASONS[main["kind"]]
        scopes = tuple(row["scopes"].split())
        keys[name] = GeKey(name, scopes, row["flag"], main["key"], reason, main["values"])
    return keys


KEYS = _read_keys()
