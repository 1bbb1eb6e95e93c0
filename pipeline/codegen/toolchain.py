"""Clang and lld, from the ziglang wheel."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ziglang

from graphkiln.pipeline.codegen.targets import Target
from graphkiln.runtime.errors import BuildError

KERNELS = Path(__file__).parent / "kernels"

_ZIG = Path(ziglang.__file__).parent / "zig"
_FLAGS = (
    *("-O2", "-fPIC", "-ffreestanding", "-nostdinc", "-fvisibility=hidden", "-fwrapv"),
    *("-fno-math-errno", "-fno-stack-protector", "-fno-strict-aliasing", "-ffp-contract=on"),
    *("-Werror=implicit-function-declaration", "-Wno-pass-failed"),
)


def compile_object(source: str, target: Target) -> bytes:
    """Compile C text, which may include the kernel library's headers."""
    command = ["clang", *target.flags, *target.defines, *_FLAGS, f"-I{KERNELS}"]
    return _run_zig([*command, "-c", "unit.c"], {"unit.c": source.encode()})


def link(objects: Sequence[bytes], target: Target) -> bytes:
    """Link objects into a shared library."""
    files = {f"{number}.o": code for number, code in enumerate(objects)}
    return _run_zig(["ld.lld", "-shared", "-z", "noexecstack", "-s", *files], files)


def _run_zig(arguments: Sequence[str], files: dict[str, bytes]) -> bytes:
    # Names are relative to the folder, so that its path never reaches the output.
    with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        command = [str(_ZIG), *arguments, "-o", "result"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise BuildError(
                f"The C toolchain failed:\n{done.stderr[:2000]}",
                hint="This is a fault in GraphKiln. Please report it, with the model if you can.",
            )
        return Path(folder, "result").read_bytes()
