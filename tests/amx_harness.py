"""Compiles kernels and whole models with tests/amx_model.h in place of the tile instructions."""

import ctypes
import hashlib
from dataclasses import replace
from pathlib import Path

import pytest

from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.runtime import cpu
from graphkiln.runtime.features import AMX
from tests.kernel_harness import SIXTEEN_LANES, TARGET

_MODEL = Path(__file__).with_name("amx_model.h")
_DIGEST = hashlib.sha256(_MODEL.read_bytes()).hexdigest()  # Objects are cached by their flags.

needs_x86 = pytest.mark.skipif(TARGET.architecture != "x86_64", reason="models an x86 unit")


def on_tile_model(target):
    """Return a target that may have AMX, as it is on a CPU that does."""
    return replace(target, flags=(*target.flags, "-include", str(_MODEL), f"-DMODEL_{_DIGEST}"))


TILE_MODEL = on_tile_model(SIXTEEN_LANES)
"""x86-64-v4 with AMX, for any x86 CPU."""


def model_variable(library, name):
    """Return the model's `refuses`, `errs`, `requests` or `products`, as a C integer."""
    return ctypes.c_int.in_dll(library, f"amx_model_{name}")


def use_tile_model(monkeypatch, name="x86-64-v4"):
    """Make this process compile the target of this name on the model, and load the result."""
    target = TILE_MODEL if name == "x86-64-v4" else on_tile_model(TARGETS[name])
    features = cpu.cpu_features() | {*AMX}
    if TARGET.architecture != "x86_64" or not features >= {*target.cpu_features}:
        pytest.skip(f"needs the vectors of {name}")
    monkeypatch.setattr(cpu, "cpu_features", lambda: features)
    monkeypatch.setitem(TARGETS, name, replace(target, name=name))
    return name
