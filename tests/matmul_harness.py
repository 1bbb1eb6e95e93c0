"""Calls the matrix kernels with their arguments given by name, and states what they should give."""

import ctypes
import math
import re
from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np

from graphkiln.pipeline.engines.cpu.kernel_files import KERNEL_FILES
from graphkiln.pipeline.engines.cpu.kernels.gemm import strassen
from graphkiln.pipeline.engines.cpu.kernels.gemm.packing import (
    STORAGES,
    pack_for_strassen,
    pack_plainly,
)
from graphkiln.pipeline.ops.epilogues import Activation
from tests.kernel_harness import SIXTEEN_LANES, TARGET, build, context, guarded

_SCALARS = {"int64_t": ctypes.c_int64, "float": ctypes.c_float}
_BATCH_RANK = 4

UNPAIRED, PAIRED = ({"traits": {"spare_adders": spare}} for spare in (0, 1))
METHODS = {
    "plain": {"plain_arithmetic": True},
    "strassen": UNPAIRED,
    "paired": PAIRED | {"target": SIXTEEN_LANES},
}


@cache
def _bodies():
    text = "".join(path.read_text() for path in KERNEL_FILES.values() if path.suffix == ".h")
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    bodies = {name: body for body, name in re.findall(r"typedef struct {([^}]*)} (\w+);", text)}
    aliases = re.findall(r"typedef (\w+) (\w+);", text)
    return bodies | {alias: bodies[name] for name, alias in aliases if name in bodies}


@cache
def _c_type(name):
    """Read a structure from the kernels' headers, so that the tests cannot drift from them."""
    if name not in _bodies():
        return _SCALARS.get(name, ctypes.c_int32)
    fields = []
    for kind, names in re.findall(r"(?:const )?(\w+) ([^;]+);", _bodies()[name]):
        for star, field, array in re.findall(r"(\*?)(\w+)(\[\w+\])?", names):
            element = ctypes.c_void_p if star else _c_type(kind)
            fields.append((field, element * _BATCH_RANK if array else element))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _fill(structure, fields):
    for path, value in fields.items():
        name, _, member = path.partition(".")
        assert hasattr(structure, name), name
        if member:
            _fill(getattr(structure, name), {member: value})
        elif isinstance(value, dict):
            _fill(getattr(structure, name), value)
        elif value is not None:
            setattr(structure, name, value.ctypes.data if isinstance(value, np.ndarray) else value)


def structure_of(name, fields):
    structure = _c_type(name)()
    _fill(structure, fields)
    return ctypes.byref(structure)


def arguments_of(kernel, fields):
    return structure_of(f"kiln_{kernel}_arguments", fields)


@contextmanager
def _pretending(library, target, traits):
    """Make a library's kernels take the CPU for one with these of the target's traits."""
    answers = (ctypes.c_int32 * len(target.traits)).in_dll(library, "kiln_traits")
    found = list(answers)
    answers[:] = [traits.get(name, real) for name, real in zip(target.traits, found, strict=True)]
    try:
        yield
    finally:
        answers[:] = found


def call(kernel, fields, *, threads=1, target=TARGET, traits=None):
    library = build(kernel, target=target)
    cpu = _pretending(library, target, traits) if traits and target.traits else nullcontext()
    with context(threads) as kiln, cpu:
        assert getattr(library, f"kiln_{kernel}")(kiln, arguments_of(kernel, fields)) == 0


def gemm(a, b, *, epilogue=None, item_rows=None, plain_arithmetic=False, scales=None, **options):
    parts = options.pop("split_parts", 0)
    tuning, target = options.pop("tuning", {}), options.get("target", TARGET)
    fast = strassen.fits(len(b)) and min(b.shape) >= 128 and not plain_arithmetic
    packed = (pack_for_strassen if fast else pack_plainly)(b, scales, target)
    fields = {name: guarded(array) for name, array in packed.items()}
    fields |= {"depth": len(b), "columns": b.shape[1], "storage": int(STORAGES[b.dtype.name])}
    c = guarded(np.full((len(a), b.shape[1]), np.nan, np.float32))
    fields |= {"rows": len(a), "a": guarded(a), "a_stride": a.shape[1], "epilogue": epilogue}
    fields |= {"c": c, "c_stride": c.shape[1], "split_parts": parts}
    fields["item_rows"] = len(a) if item_rows is None else item_rows
    call("gemm", fields | tuning, **options)
    return c


def exact(a, b):
    with np.errstate(invalid="ignore"):
        return a.astype(float) @ b.astype(float)


def strides(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def activate(x, activation, alpha=0.0, beta=0.0):
    erf = np.vectorize(math.erf, otypes=[float])
    return {
        Activation.IDENTITY: lambda: x,
        Activation.RELU: lambda: np.maximum(x, 0),
        Activation.CLIP: lambda: np.clip(x, alpha, beta),
        Activation.LEAKY_RELU: lambda: np.where(x < 0, alpha * x, x),
        Activation.HARD_SIGMOID: lambda: np.clip(alpha * x + beta, 0, 1),
        Activation.HARD_SWISH: lambda: x * np.clip(alpha * x + beta, 0, 1),
        Activation.SIGMOID: lambda: 1 / (1 + np.exp(-x)),
        Activation.SILU: lambda: x / (1 + np.exp(-alpha * x)),
        Activation.TANH: lambda: np.tanh(x),
        Activation.GELU: lambda: x * (1 + erf(x / 2**0.5)) / 2,
        Activation.PRECISE_GELU: lambda: x * (1 + erf(x / 2**0.5)) / 2,
        Activation.GELU_TANH: lambda: (
            x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
        ),
    }[activation]()


def assert_close(actual, expected, tolerance=1e-5):
    """NaN and infinity must be in the same places, and the rest close to scale."""
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
