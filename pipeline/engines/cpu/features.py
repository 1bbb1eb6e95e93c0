"""Tells clang and the kernels' C which features of runtime/features.py a target has."""

from collections.abc import Iterable, Iterator

from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.runtime.features import FEATURES, NO_AMX_VARIABLE


def feature_flags(target: Target) -> Iterator[str]:
    """Yield the flags that permit its instructions, and the defines that traits.h describes."""
    for name, feature in FEATURES.items():
        is_required, is_trait = target.has(name), name in target.traits
        if is_required and feature.llvm_name:  # The one spelling that all architectures share.
            yield from ("-Xclang", "-target-feature", "-Xclang", f"+{feature.llvm_name}")
        answer = f"!!kiln_traits[{target.traits.index(name)}]" if is_trait else int(is_required)
        yield f"-DHAS_{name.upper()}={answer}"
        yield f"-DMAY_HAVE_{name.upper()}={int(is_required or is_trait)}"
    yield f'-DNO_AMX_VARIABLE="{NO_AMX_VARIABLE}"'
    yield f"-DTRAIT_COUNT={len(target.traits)}"
    yield f"-DTRAIT_PROBES={render_probes(target.traits)}"


def render_probes(names: Iterable[str]) -> str:
    """Return the initialiser of an array of `kiln_probe`. A system or an architecture has none."""
    probes = (FEATURES[name].probe for name in names if name in FEATURES)
    return "{" + ", ".join("{" + ", ".join(map(hex, probe)) + "}" for probe in probes) + "}"
