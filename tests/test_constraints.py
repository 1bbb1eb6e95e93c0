import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from graphkiln.pipeline.fingerprint import LIBRARIES

PROJECT = Path(__file__).parents[1]


def test_the_constraints_admit_only_one_compiler():
    lines = (PROJECT / "constraints.txt").read_text().splitlines()
    pins = {one.name: one for one in map(Requirement, (n for n in lines if n[:1].isalpha()))}
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    ranges = {one.name: one.specifier for one in map(Requirement, project["dependencies"])}
    for library in LIBRARIES:
        (pin,) = pins[library].specifier
        assert pin.operator == "==" and "*" not in pin.version, library
        assert pin.version in ranges[library]
