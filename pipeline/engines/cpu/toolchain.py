"""Clang and lld, from the ziglang wheel."""

import errno
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ziglang

from graphkiln.pipeline.engines.cpu.features import feature_flags
from graphkiln.pipeline.engines.cpu.kernel_files import KERNEL_FILES
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.fingerprint import library_version
from graphkiln.pipeline.graph.limits import MAX_RANK, MAX_STREAMS
from graphkiln.pipeline.ops.epilogues import Activation
from graphkiln.pipeline.ops.rounded_rows import MIXED_CHANNELS
from graphkiln.runtime.errors import BuildError, UnreachableError
from graphkiln.runtime.native import MAX_THREADS

UNOPTIMISED = "/* -O0 */"
"""A unit with this first line skips the optimiser, whose idle passes are half of clang's time.

`#pragma clang optimize off` would also turn sqrt and floor into calls of the C library.
"""

_INCLUDES = sorted({f"-I{path.parent}" for path in KERNEL_FILES.values()})
_ZIG = Path(ziglang.__file__).parent / "zig"
_ZIG_VERSION = library_version("ziglang")
_FLAGS = (
    *("-O2", "-fPIC", "-ffreestanding", "-nostdinc", "-fvisibility=hidden", "-fwrapv"),
    *("-fno-math-errno", "-fno-stack-protector", "-fno-strict-aliasing", "-ffp-contract=on"),
    *("-ffunction-sections", "-fdata-sections", "-fno-asynchronous-unwind-tables"),
    *("-Werror=implicit-function-declaration", "-Wno-pass-failed", "-Wno-psabi"),
    "-Wno-parentheses",
)


def compiler_identity(target: Target) -> tuple[str, ...]:
    """Return all that decides an object's bytes, apart from the text compiled."""
    return (_ZIG_VERSION, *_clang_flags(target))


def compile_object(source: str, target: Target) -> bytes:
    """Compile C text, which may include the kernel library's headers."""
    flags = [*_clang_flags(target), *(["-O0"] if source.startswith(UNOPTIMISED) else [])]
    command = ["clang", *flags, *_INCLUDES, "-c", "unit.c", "-o", "result"]
    return _run_zig(command, {"unit.c": source.encode()})


def link(objects: Sequence[bytes], target: Target, *, resident_as: str = "") -> bytes:
    """Link objects into a shared library. The system's C library is bound when it is loaded.

    A library that programs link against is given its file name, and can never be unloaded.
    """
    files = {f"{number}.o": code for number, code in enumerate(objects)}
    if target.is_macos:  # The wheel has no Mach-O lld, so this is zig's own linker.
        command = [
            *("build-lib", "-dynamic", "-target", "aarch64-macos.11.0", "-OReleaseFast", "-fstrip"),
            *("-fno-compiler-rt", "-dead_strip", "--cache-dir", "cache"),
            *("--global-cache-dir", "cache", "-femit-bin=result"),
            *("-install_name", f"@rpath/{resident_as or 'model.dylib'}"),
        ]
    else:
        command = ["ld.lld", "-shared", "-z", "noexecstack", "-s", "--gc-sections", "-o", "result"]
        command += ["-soname", resident_as, "-z", "nodelete"] if resident_as else []
    return _run_zig([*command, *files], files)


def link_program(code: bytes, loader: str, libraries: Sequence[Path]) -> bytes:
    """Link an object into a Linux program that begins at its function `start`."""
    command = ["ld.lld", "-pie", "-e", "start", "-z", "noexecstack", "--allow-shlib-undefined"]
    command += ["--dynamic-linker", loader, "-o", "result", "0.o", *map(str, libraries)]
    return _run_zig(command, {"0.o": code})


def _clang_flags(target: Target) -> tuple[str, ...]:
    """C is told the facts of the layers below. Python reads the kernels' own: kernel_files.py."""
    facts = {
        "LANES": target.lanes,
        "TILE_ROWS": target.tile_rows,
        "TILE_VECTORS": target.tile_vectors,
        "KILN_MAX_RANK": MAX_RANK + 1,  # Stacking a loop's outputs adds an axis.
        "KILN_MAX_STREAMS": MAX_STREAMS,
        "KILN_ACTIVATIONS": ",".join(f"KILN_{each.name}={each.value}" for each in Activation),
        "MIXED_CHANNELS": MIXED_CHANNELS,
        "POOL_MAX_THREADS": MAX_THREADS,
    }
    defines = (f"-D{name}={value}" for name, value in facts.items())
    return (*_FLAGS, *defines, *feature_flags(target), *target.flags)


def _run_zig(arguments: Sequence[str], files: dict[str, bytes]) -> bytes:
    # Names are relative to the folder, so that its path never reaches the output.
    try:
        with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            _check(subprocess.run([_ZIG, *arguments], cwd=folder, capture_output=True, check=False))
            return Path(folder, "result").read_bytes()
    except OSError as error:
        raise _cannot_run(str(error)) from None


def _check(done: subprocess.CompletedProcess[bytes]) -> None:
    if done.returncode == 0:
        return
    if done.returncode == -signal.SIGKILL:
        raise _cannot_run("it was killed, as happens when memory runs out")
    if os.strerror(errno.ENOSPC) in (report := done.stderr.decode(errors="replace")):
        raise _cannot_run("there is no room for its temporary files")
    raise BuildError(
        f"The C toolchain failed:\n{report[:2000]}",
        hint="This is a fault in GraphKiln. Please report it, with the model if you can.",
    )


def _cannot_run(reason: str) -> UnreachableError:
    """The machine is at fault and not the model, so a farm tries the job again."""
    return UnreachableError(
        f"The C toolchain could not run: {reason}.",
        hint="Check this machine's free memory, and the room in its temporary folder (TMPDIR).",
    )
