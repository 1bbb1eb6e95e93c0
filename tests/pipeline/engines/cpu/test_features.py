import re
from dataclasses import replace

import pytest

from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.pipeline.engines.cpu.toolchain import compile_object
from graphkiln.runtime.cpu import cpu_features
from graphkiln.runtime.features import FEATURES
from tests.kernel_harness import TARGET, build

ON_LINUX = {name: target for name, target in TARGETS.items() if not target.is_macos}


def features_of(architecture):
    return tuple(name for name, row in FEATURES.items() if row.architecture == architecture)


def permitted(target):
    """The table's features whose instructions clang may use."""
    as_text = replace(target, flags=(*target.flags, "-S", "-emit-llvm"))
    text = compile_object("void f(void) {}", as_text).decode()
    enabled = re.search('"target-features"="([^"]*)"', text)[1].split(",")
    return {name for name, row in FEATURES.items() if f"+{row.llvm_name}" in enabled}


@pytest.mark.parametrize("target", ON_LINUX.values(), ids=ON_LINUX)
def test_clang_may_use_just_what_the_loader_checks(target):
    with_instructions = {name for name, row in FEATURES.items() if row.llvm_name}
    assert permitted(target) == with_instructions & {*target.cpu_features}
    assert not permitted(target.baseline())


@pytest.mark.parametrize("name", ["x86-64-v2", "aarch64"])
def test_naming_a_feature_permits_its_instructions(name):
    target = TARGETS[name]
    names = {name for name in features_of(target.architecture) if FEATURES[name].llvm_name}
    assert permitted(replace(target, cpu_features=(*target.cpu_features, *names))) == names


def test_kernels_find_the_features_that_the_loader_finds():
    names = features_of(TARGET.architecture)
    answers = ", ".join(f"HAS_{name.upper()}" for name in names)
    source = f'#include "traits.h"\nint has(int n) {{ return (int[]){{{answers}}}[n]; }}'
    library = build(source=source, target=replace(TARGET.baseline(), traits=names))
    assert {name for n, name in enumerate(names) if library.has(n)} == cpu_features() & {*names}
