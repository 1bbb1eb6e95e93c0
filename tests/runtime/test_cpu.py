import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graphkiln.pipeline import export
from graphkiln.runtime.cpu import cgroup_quotas, usable_cores

QUOTA_IN_C = """
#include <stddef.h>
#include <stdint.h>
#define X86_LEVEL 0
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
    assert list(cgroup_quotas(str(tmp_path / "self"), str(tmp_path))) == cores
    assert subprocess.call([quota_in_c, tmp_path / "self", tmp_path]) == min([64, *cores])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_affinity_limits_the_cores():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
