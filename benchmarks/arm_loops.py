"""The share of peak that the Arm kernels' inner loops reach in llvm-mca's models of Neoverse cores.

    python -m benchmarks.arm_loops [--llvm-mca PROGRAM] [--show] [--write]

It compiles the kernel library's own files as a build does, and takes from each the loops with the
most multiplications. A peak is the rate of that instruction alone, in the same model. The models
know nothing of caches, so these are not timings.
"""

import argparse
import math
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from benchmarks.report import Report
from graphkiln.pipeline.engines.cpu.kernel_files import read_kernel_file
from graphkiln.pipeline.engines.cpu.targets import TARGETS, Target
from graphkiln.pipeline.engines.cpu.toolchain import compile_object

OLDEST_LLVM = 19  # An older one silently takes another core's model for these.
GOAL = 0.85
CORES = {"graviton2": "neoverse-n1", "graviton3": "neoverse-v1", "graviton4": "neoverse-v2"}
_ITERATIONS = 50
_PEAK_SUMS = 24  # Enough independent ones to hide any latency.

Loop = Sequence[str]


@dataclass(frozen=True)
class Kernel:
    label: str
    file: str
    instructions: tuple[str, ...]  # It multiplies with one of these.
    feature: str = "aarch64"  # That it needs.
    has_goal: bool = True
    subtracts: bool = False  # Whether its loop also makes Strassen's differences of weights.


KERNELS = [
    Kernel("fp32 product", "strip.c", ("fmla",)),
    Kernel("fp32 convolution", "convolution.c", ("fmla",)),
    Kernel("fp32 Strassen", "strassen_tiles.c", ("fmla",)),
    Kernel(
        "fp32 Strassen, a band's first tile",
        "strassen_tiles.c",
        ("fmla",),
        has_goal=False,
        subtracts=True,
    ),
    Kernel("fp32 Winograd", "winograd.c", ("fmla",)),
    Kernel("fp32 attention", "attention_block.c", ("fmla",)),
    Kernel("int8 product and convolution", "integer_band.c", ("sdot", "usmmla")),
    Kernel("bf16 product, convolution and attention", "bf16_block.c", ("bfmmla",), "bf16"),
    # Each of its dot products loads a vector of its own, so the load units set its pace.
    Kernel("int8 depthwise", "integer_depthwise.c", ("sdot", "usdot"), has_goal=False),
]


@cache
def assembly(file: str, target: Target) -> str:
    as_text = replace(target, flags=(*target.flags, "-S"))
    return compile_object(read_kernel_file(file), as_text).decode()


def loops_in(text: str) -> Iterator[tuple[range, Loop]]:
    """Yield the places and the instructions from a label to each branch back to it."""
    labels, code = dict[str, int](), list[str]()
    for line in (line.partition("//")[0].strip() for line in text.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif line and not line.startswith("."):
            code.append(" ".join(line.split()))
            start = labels.get(line.split()[-1])
            if start is not None and line.startswith(("b.", "cb", "tb")):
                yield range(start, len(code)), code[start:]


def inner_loops(text: str, kernel: Kernel) -> list[Loop]:
    """Return the loops that multiply, and in which no other loop does."""
    found = [(at, loop) for at, loop in loops_in(text) if multiplications(loop, kernel)]
    return [
        loop
        for at, loop in found
        if not any(other != at and other[-1] in at for other, _ in found)
        and not any(line.startswith(("b ", "ret")) for line in loop)
    ]


def multiplications(loop: Loop, kernel: Kernel) -> list[str]:
    return [line for line in loop if line.split()[0] in kernel.instructions]


def main_loops(kernel: Kernel, target: Target) -> list[Loop]:
    """Return the loops of the full tile, which have the most multiplications."""
    loops = inner_loops(assembly(kernel.file, target), kernel)
    loops = [x for x in loops if any(line.startswith("fsub") for line in x) == kernel.subtracts]
    most = max((len(multiplications(loop, kernel)) for loop in loops), default=0)
    if not most:
        sys.exit(f"{kernel.file} has no loop of {' or '.join(kernel.instructions)}.")
    return [loop for loop in loops if len(multiplications(loop, kernel)) == most]


def cycles(program: str, core: str, loop: Loop) -> float:
    """Return the cycles of one turn, once the pipeline is full."""
    short, long = (_total_cycles(program, core, "\n".join(loop), n * _ITERATIONS) for n in (1, 2))
    return (long - short) / _ITERATIONS


@cache
def _total_cycles(program: str, core: str, text: str, iterations: int) -> int:
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={iterations}"]
    command += ["-all-views=false", "-summary-view"]
    report = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report.stdout)[0])


def share_of_peak(program: str, core: str, loop: Loop, kernel: Kernel) -> float:
    own = multiplications(loop, kernel)
    form = re.sub(r"\bv\d+", "v31", own[0])
    alone = [form.replace("v31", f"v{n}", 1) for n in range(_PEAK_SUMS)]
    return len(own) * cycles(program, core, alone) / _PEAK_SUMS / cycles(program, core, loop)


def check_version(program: str) -> int:
    remedy = f"Install Debian's llvm-{OLDEST_LLVM} or conda-forge's llvm-tools, and use --llvm-mca."
    try:
        text = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"{program} does not run: {error.strerror}. {remedy}")
    found = re.search(r"LLVM version (\d+)", text.stdout)
    if not found or int(found[1]) < OLDEST_LLVM:
        sys.exit(f"{program} is not of LLVM {OLDEST_LLVM} or later, so lacks the models. {remedy}")
    return int(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llvm-mca", default="llvm-mca", metavar="PROGRAM")
    parser.add_argument("--show", action="store_true", help="also print each loop, to stderr")
    parser.add_argument("--write", action="store_true", help="put the table into docs/kernels.md")
    arguments = parser.parse_args()
    program, missed = arguments.llvm_mca, False
    version, report = check_version(program), Report()
    report.table("Inner loop", *CORES.values(), first_width=max(len(k.label) for k in KERNELS))
    for kernel in KERNELS:
        cells = []
        for name, core in CORES.items():
            if not TARGETS[name].has(kernel.feature):
                cells.append("none")
                continue
            loops = main_loops(kernel, TARGETS[name])
            share, loop = min((share_of_peak(program, core, x, kernel), x) for x in loops)
            instruction = multiplications(loop, kernel)[0].split()[0].upper()
            cells.append(f"{math.floor(share * 100)}% of {instruction}")
            missed |= kernel.has_goal and share < GOAL
            if arguments.show:
                print(f"// {kernel.label}, {core}", *loop, sep="\n", file=sys.stderr)
        report.row(kernel.label, *cells)
    report.say(f"By llvm-mca {version}.")
    if arguments.write:
        report.write("arm_loops")
    if missed:
        sys.exit(f"A product's loop is under {GOAL:.0%} of its peak.")


if __name__ == "__main__":
    main()
