import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.runtime import cgroups
from graphkiln.runtime.cpu import cpu_features, usable_cores
from graphkiln.runtime.features import FEATURES
from graphkiln.tools import export
from tests.runtime.handmade import adder, write

LOAD = "import sys; from graphkiln.runtime import load; load(sys.argv[1])"

QUOTA_IN_C = """
#include <stddef.h>
#include <stdint.h>
#define MODEL_MAX_RANK 1
#include "tables.h"
#define CODE ""
#include "machine.c"
int main(int count, char **words) { return within_groups(64, words[1], words[2]); }
"""


@pytest.fixture(scope="module")
def quota_in_c(tmp_path_factory):
    """A program that exits with the cores, out of 64, that an exported library would use."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    program = tmp_path_factory.mktemp("quota") / "quota"
    command = ["cc", "-xc", "-", f"-I{Path(export.__file__).parent}", "-o", program, "-ldl"]
    subprocess.run(command, input=QUOTA_IN_C, text=True, check=True)
    return program


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/a/b", {"a/cpu.max": "10000 100000\n", "a/b/cpu.max": "400000 100000\n"}, [1, 4]),
        (
            "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [3],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_quotas_of_both_cgroup_versions_are_read(tmp_path, membership, files, cores, quota_in_c):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroups.cpu_quotas(str(tmp_path / "self"), str(tmp_path))) == cores
    assert subprocess.call([quota_in_c, tmp_path / "self", tmp_path]) == min([64, *cores])


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/a/b", {"a/memory.max": "700\n", "a/b/memory.max": "max\n"}, [700]),
        ("5:memory:/docker/1", {"memory/memory.limit_in_bytes": "300\n"}, [300]),
        (
            "5:memory:/slurm/job\n4:cpu:/other\n0::/",
            {
                "memory/memory.limit_in_bytes": "9223372036854771712\n",
                "memory/slurm/memory.limit_in_bytes": "900\n",
                "memory/slurm/job/memory.limit_in_bytes": "500\n",
                "memory/other/memory.limit_in_bytes": "1\n",
            },
            [9223372036854771712, 900, 500],
        ),
    ],
)
def test_memory_limits_of_both_cgroup_versions_are_read(tmp_path, membership, files, limits):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroups.memory_limits(str(tmp_path / "self"), str(tmp_path))) == limits


def test_every_feature_of_a_target_can_be_found():
    known = {"linux", "darwin", "x86_64", "aarch64", *FEATURES}
    for target in TARGETS.values():
        assert {*target.cpu_features, *target.traits} <= known


@pytest.mark.skipif(not {"linux", "x86_64"} <= cpu_features(), reason="needs Linux on x86")
def test_cpuid_agrees_with_the_kernel():
    flags = Path("/proc/cpuinfo").read_text().partition("flags")[2].partition("\n")[0].split()
    flags += ["spare_adders"] * ("AuthenticAMD" in Path("/proc/cpuinfo").read_text())
    assert cpu_features() - {"linux", "x86_64"} == FEATURES.keys() & flags


@pytest.mark.skipif(
    "avx2" not in cpu_features() or not shutil.which("qemu-x86_64"), reason="needs AVX2 and qemu"
)
def test_the_cpu_that_runs_the_process_decides_and_not_the_kernels(tmp_path):
    model = write(tmp_path / "m.kiln", adder(2), target=TARGETS["x86-64-v3"])
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", LOAD, model]
    env = os.environ | {"OPENBLAS_CORETYPE": "Nehalem"}  # NumPy obeys one that names a newer CPU.
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert "this machine lacks: avx, avx2, fma" in done.stderr


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_affinity_limits_the_cores():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
